"""gpt-oss's variant of SwiGLU, in terms of the plain one that the kernels compute."""

from typing import NamedTuple

import torch
from torch import Tensor


class Clamp(NamedTuple):
    """`a * sigmoid(alpha * a) * (b + offset)`, with `a` at most `limit`, and `b` within `limit` of zero."""

    limit: float
    alpha: float = 1.0
    offset: float = 0.0
    interleaved: bool = False  # whether a's and b's columns take turns


def halves(up: Tensor, clamp: Clamp | None) -> tuple[Tensor, ...]:
    """Views of the a and the b in [R, 2H]."""
    return (up[:, ::2], up[:, 1::2]) if clamp and clamp.interleaved else up.chunk(2, dim=1)


def sides(up: Tensor, clamp: Clamp | None) -> tuple[Tensor, Tensor]:
    """From [R, 2H], the a and b whose `silu(a) * b` is the hidden row."""
    a, b = halves(up, clamp)
    if clamp is None:
        return a, b
    return a.clamp(max=clamp.limit) * clamp.alpha, (b.clamp(-clamp.limit, clamp.limit) + clamp.offset) / clamp.alpha


def swiglu_backward(grad: Tensor, up: Tensor, a: Tensor, b: Tensor, silu: Tensor, clamp: Clamp | None) -> Tensor:
    """The gradient of `up` from that of the hidden rows, which it overwrites. `silu` is that of the side `a`."""
    grad_up = torch.empty_like(up)
    grad_a, grad_b = halves(grad_up, clamp)
    torch.mul(grad, silu, out=grad_b)
    torch.ops.aten.silu_backward.grad_input(grad.mul_(b), a, grad_input=grad_a)
    if clamp is not None:
        a, b = halves(up, clamp)
        grad_a.mul_(clamp.alpha).masked_fill_(a > clamp.limit, 0)
        grad_b.div_(clamp.alpha).masked_fill_(b.abs() > clamp.limit, 0)
    return grad_up
