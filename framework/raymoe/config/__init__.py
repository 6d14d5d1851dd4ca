"""Plain dataclasses that validate themselves. Their fields are the config keys."""

from raymoe.config.cluster import ClusterConfig
from raymoe.config.data import DataConfig
from raymoe.config.errors import ConfigError, RaymoeError, TrainingError
from raymoe.config.lora import LoraConfig
from raymoe.config.model import DepthConfig, ModelConfig
from raymoe.config.moe import MoEConfig
from raymoe.config.optim import OptimConfig
from raymoe.config.parallel import ParallelConfig
from raymoe.config.run import Config, EvalConfig, TrainConfig, WandbConfig
from raymoe.config.saving import CheckpointConfig, RunConfig

__all__ = [
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "DataConfig",
    "DepthConfig",
    "EvalConfig",
    "LoraConfig",
    "MoEConfig",
    "ModelConfig",
    "OptimConfig",
    "ParallelConfig",
    "RaymoeError",
    "RunConfig",
    "TrainConfig",
    "TrainingError",
    "WandbConfig",
]
