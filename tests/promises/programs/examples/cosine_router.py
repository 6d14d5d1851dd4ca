"""A router of your own: it compares a token's direction with each expert's, in a narrow space.

launch train model.moe.router._target_=examples.cosine_router.CosineRouter model.moe.router.rank=16
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe import Router
from raymoe.config import MoEConfig


class CosineRouter(Router):
    def __init__(self, width: int, config: MoEConfig, rank: int = 8, temperature: float = 0.3) -> None:
        super().__init__(width, config)
        self.project = nn.Linear(width, rank, bias=False)
        self.weight = nn.Parameter(torch.randn(config.experts, rank))  # in place of the [experts, width] one
        self.log_temperature = nn.Parameter(torch.tensor([math.log(temperature)]))

    def logits(self, tokens: Tensor) -> Tensor:
        cosines = F.normalize(self.project(tokens), dim=-1) @ F.normalize(self.weight, dim=-1).T
        return cosines / self.log_temperature.exp()
