"""Runs a function, or a training, on a group of Ray actors. Importing this loads neither Ray nor torch."""

from raymoe.cluster.cluster import Cluster, train_on_ray
from raymoe.signals import Interrupted

__all__ = ["Cluster", "Interrupted", "train_on_ray"]
