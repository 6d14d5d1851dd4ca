"""The keys that describe the optimizer and its schedule."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, Unset, auto_key, key, target_key
from raymoe.config.targets import TARGET


@dataclass
class OptimConfig(Section):
    prefix: ClassVar[str] = "optim."
    role: ClassVar[Role] = Role.FREE

    algorithm: str = key(
        "adamw",
        "`muon` orthogonalises each matrix's update, and leaves embeddings, the head and vectors to AdamW.",
        choices=("adamw", "muon"),
        role=Role.WEIGHTS,
    )
    lr: float = auto_key(
        3e-3, "The peak learning rate. `auto` is 3e-3, or 5e-5 for pretrained weights, or 2e-4 for LoRA.", at_least=0
    )
    beta1: float = key(0.9, "Decay of the first moment.", at_least=0, below=1)
    beta2: float = key(0.95, "Decay of the second moment.", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon, and the least norm that Muon divides by.", above=0)
    momentum: float = key(0.95, "Muon's Nesterov momentum.", at_least=0, below=1)
    weight_decay: float = auto_key(
        0.1,
        "Decay of matrices. Norms and biases have none. `auto` is 0.1, or 0 for pretrained weights, LoRA or an"
        " `optim.custom` that is not an AdamW.",
        at_least=0,
    )
    clip: float | None = key(1.0, "Largest global gradient norm. `null` never clips.", above=0)
    schedule: str = key("cosine", "After warm-up: cosine, or stable and then linear decay.", choices=("cosine", "wsd"))
    warmup: int = key(Unset(30), "Steps of linear warm-up.", at_least=0)
    warmup_share: float | None = key(None, "In place of `warmup`: its share of the steps.", at_least=0, below=1)
    decay_share: float = key(0.2, "Share of the steps over which `wsd` decays.", above=0, at_most=1)
    final_lr_ratio: float = key(0.1, "The last step's rate, as a share of `lr`.", at_least=0, at_most=1)
    custom: dict[str, Any] | None = target_key(
        "Another optimizer, such as `torch.optim.SGD`: `_target_` is called with the parameter groups and the further"
        " keys. It follows `lr`, the schedule and `weight_decay`.",
        role=Role.WEIGHTS,
    )

    def defaults_here(self) -> dict[str, Any]:
        may_couple = self.custom and not self.custom[TARGET].endswith("AdamW")  # 0.1 is ruinous as an L2 penalty
        return super().defaults_here() | ({"optim.weight_decay": 0.0} if may_couple else {})

    def check_together(self) -> None:
        if self.algorithm != "muon" and self.momentum != OptimConfig.momentum:
            raise ConfigError("optim.momentum is for optim=muon. AdamW's is optim.beta1.")
        if self.custom is None:
            return
        if self.algorithm != OptimConfig.algorithm:
            raise ConfigError(
                f"optim.algorithm={self.algorithm} and optim.custom both name an optimizer. Leave one out."
            )
        for name in "lr", "weight_decay":
            if name in self.custom:
                raise ConfigError(f"optim.custom.{name} would be overridden. Set optim.{name} in its place.")
        for name in "beta1", "beta2", "eps":
            if getattr(self, name) != getattr(OptimConfig, name):
                raise ConfigError(f"optim.{name} is for the built-in AdamW. Give optim.custom its own arguments.")


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, which counts from 1 to `steps`."""
    if step <= config.warmup:
        return config.lr * step / config.warmup
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - config.warmup) / (steps - config.warmup))) / 2
    else:
        height = min(1.0, (steps - step) / (config.decay_share * steps))
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * height)
