"""gpt-oss's variant of SwiGLU, and its biases, in terms of the plain one that the kernels compute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops.experts.routes import RoutingPlan

BIAS_COLUMNS = 16  # one for the bias, and the rest to keep rows aligned


class Clamp(NamedTuple):
    """`a * sigmoid(alpha * a) * (b + offset)`, with `a` at most `limit`, and `b` within `limit` of zero."""

    limit: float
    alpha: float = 1.0
    offset: float = 0.0


def sides(up: Tensor, clamp: Clamp | None) -> tuple[Tensor, Tensor]:
    """From [R, 2H], the a and b whose `silu(a) * b` is the hidden row."""
    a, b = up.chunk(2, dim=1)
    if clamp is None:
        return a, b
    return a.clamp(max=clamp.limit) * clamp.alpha, (b.clamp(-clamp.limit, clamp.limit) + clamp.offset) / clamp.alpha


def sides_backward_(grad: Tensor, up: Tensor, clamp: Clamp | None) -> None:
    """Turns the [R, 2H] gradient of `sides` into that of `up`."""
    if clamp is not None:
        (a, b), (grad_a, grad_b) = up.chunk(2, dim=1), grad.chunk(2, dim=1)
        grad_a.mul_(clamp.alpha).masked_fill_(a > clamp.limit, 0)
        grad_b.div_(clamp.alpha).masked_fill_(b.abs() > clamp.limit, 0)


def fold_bias(w_in: Tensor, b_in: Tensor, w_out: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the [..., D] rows of `w_in` wider by their bias, for `with_biases`. Both results are fresh copies."""
    zeros = w_in.new_zeros(*b_in.shape, BIAS_COLUMNS - 1)
    return torch.cat([w_in, b_in[..., None], zeros], dim=-1), F.pad(w_out, (0, 0, 0, BIAS_COLUMNS))


def with_biases(
    kernel: Callable[..., Tensor],
    x: Tensor,
    gates: Tensor,
    plan: RoutingPlan,
    w_in: Tensor,
    w_out: Tensor,
    b_out: Tensor,
) -> Tensor:
    """The first bias meets a column of ones. The second is one thin product, of each token's gates by expert."""
    y = kernel(F.pad(x, (0, BIAS_COLUMNS), value=1.0), gates, plan, w_in, w_out)[:, :-BIAS_COLUMNS]
    expert = torch.repeat_interleave(plan.counts, output_size=len(gates))
    by_expert = x.new_zeros(len(x), len(b_out)).index_put((plan.token, expert), gates.to(x.dtype))
    return torch.addmm(y, by_expert, b_out)
