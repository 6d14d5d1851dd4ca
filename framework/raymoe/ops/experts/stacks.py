"""What a kernel is given of the experts: two matrices each, and perhaps a bias and LoRA's factors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raymoe.ops.experts.routes import RoutingPlan


class Projection(NamedTuple):
    """`rows @ (w + b @ a).T`, in which that sum is never built. Of one expert, or stacked."""

    w: Any
    a: Any
    b: Any


class Stacks(NamedTuple):
    """The matrices may be stored transposed, and frozen ones in bf16 whatever the input's type."""

    w_in: Tensor  # [E, 2H, D]
    w_out: Tensor  # [E, D, H]
    bias_in: Tensor | None = None  # [E, 2H]
    a_in: Tensor | None = None  # [E, rank, D]
    b_in: Tensor | None = None  # [E, 2H, rank]
    a_out: Tensor | None = None  # [E, rank, H]
    b_out: Tensor | None = None  # [E, D, rank]

    @property
    def up(self) -> Projection:
        return Projection(self.w_in, self.a_in, self.b_in)

    @property
    def down(self) -> Projection:
        return Projection(self.w_out, self.a_out, self.b_out)

    def by_expert(self) -> list["Stacks"]:
        absent = [None] * len(self.w_in)
        return list(map(Stacks, *(absent if stack is None else stack.unbind() for stack in self)))


def with_output_bias(
    kernel: Callable[..., Tensor], x: Tensor, gates: Tensor, plan: RoutingPlan, bias_out: Tensor, **stacks: Tensor
) -> Tensor:
    """The [E, D] bias takes one thin product, with each token's gates by expert."""
    cell = plan.token * (len(bias_out) + 1) + plan.experts()
    by_expert = x.new_zeros(len(x) * (len(bias_out) + 1)).scatter(0, cell, gates.to(x.dtype))
    return torch.addmm(kernel(x, gates, plan, **stacks), by_expert.view(-1, len(bias_out) + 1)[:, :-1], bias_out)
