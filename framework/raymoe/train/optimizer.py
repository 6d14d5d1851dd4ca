"""Fused AdamW on each worker's own parts of the parameters, and the learning-rate schedules."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from raymoe.config import OptimConfig
from raymoe.parallel.mesh import local_part


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, which counts from 1 to `steps`."""
    if step <= config.warmup:
        return config.lr * step / config.warmup
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - config.warmup) / (steps - config.warmup))) / 2
    else:
        height = min(1.0, (steps - step) / (config.decay_share * steps))
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * height)


class AdamW:
    """The moments exist from the start and are sharded like their parameters, so they save and load alike.

    `torch.optim.AdamW` cannot fuse a mix of plain tensors and DTensors of two meshes. Its kernel is used here.
    """

    def __init__(self, model: nn.Module, config: OptimConfig) -> None:
        self.config = config
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.first = {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
        self.second = {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def update(self, lr: float, updates_done: int) -> None:
        config = self.config
        for is_matrix in (True, False):
            names = [name for name, parameter in self.parameters.items() if (parameter.dim() > 1) == is_matrix]
            grads = {name: grad for name in names if (grad := self.parameters[name].grad) is not None}
            parameters, grad_parts, first, second = (
                [local_part(tensors[name]) for name in grads]
                for tensors in (self.parameters, grads, self.first, self.second)
            )
            counts = torch.full((len(grads),), updates_done, dtype=torch.float32, device=parameters[0].device)
            adamw(
                parameters,
                grad_parts,
                first,
                second,
                [],
                list(counts.unbind()),
                fused=True,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=config.weight_decay if is_matrix else 0.0,
                eps=config.eps,
                maximize=False,
            )
