"""An optimizer of your own: Lion (Chen et al., 2023). Those of `torch.optim` are named in the same way.

launch train optim.custom._target_=examples.own_optimizer.Lion optim.lr=3e-4 optim.weight_decay=1
launch train optim.custom._target_=torch.optim.SGD optim.custom.momentum=0.9 optim.lr=0.3
"""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], beta1: float = 0.9, beta2: float = 0.99) -> None:
        super().__init__(groups, {"lr": 1e-4, "weight_decay": 0.0, "beta1": beta1, "beta2": beta2})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = momentum.lerp(weight.grad, 1 - group["beta1"]).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - group["beta2"])
