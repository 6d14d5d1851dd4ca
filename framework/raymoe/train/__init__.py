"""Training with no Ray: in one process, or under torchrun."""

from typing import Any

from raymoe.config import Config
from raymoe.signals import Interrupted
from raymoe.train.events import Report

__all__ = ["Interrupted", "train"]


def train(config: Config, report: Report | None = None) -> dict[str, Any]:
    """Trains, or resumes, and returns the last logged metrics. `report` gets the events; by default they are printed.

    Under torchrun, or with a process group already made, every process calls this. `cluster.workers` is taken from
    the group.

    In the main thread, Ctrl-C, SIGTERM and their like make it save, and raise Interrupted. It also saves before it
    passes on an error of `report`.
    """
    from raymoe.train.standalone import train_standalone  # the driver imports this package, and must not load torch

    return train_standalone(config, report)
