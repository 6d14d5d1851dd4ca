"""The experts that every token goes through."""

import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.config.seeds import derive_seed
from raymoe.moe.weights import draw_
from raymoe.ops.linear import Linear, compute_type, linear


class _Projection(Linear):
    """Computes in the type of its input, as the routed experts do."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.to(compute_type(x)))


class SharedExperts(nn.Module):
    """Ungated experts add up to one wider SwiGLU. Its weights are dense ones: no expert group splits them."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = _Projection(width, 2 * hidden)  # the gate's rows, then the up's
        self.out = _Projection(hidden, width)

    def initialize(self, seed: int, output_gain: float) -> None:
        draw_(self.up.weight, derive_seed(seed, "up"))
        draw_(self.out.weight, derive_seed(seed, "out"), output_gain)

    def forward(self, tokens: Tensor) -> Tensor:
        a, b = self.up(tokens).chunk(2, dim=-1)
        return self.out(F.silu(a) * b)
