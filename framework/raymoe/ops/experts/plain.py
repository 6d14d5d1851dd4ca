"""The experts in ordinary differentiable operators: slow, and the source of every kernel's second derivatives."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import backward_through
from raymoe.ops.experts.clamp import Clamp, sides
from raymoe.ops.experts.routes import add_rows_, take_rows


def plain_experts(
    x: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor, token: Tensor, counts: list[int], clamp: Clamp | None = None
) -> Tensor:
    outputs = []
    for rows, gate, up, down in zip(take_rows(x, token).split(counts), gates.split(counts), w_in, w_out, strict=True):
        a, b = sides(F.linear(rows, up), clamp)
        outputs.append(F.linear((F.silu(a) * b * gate[:, None]).to(x.dtype), down))
    return add_rows_(torch.zeros_like(x), token, torch.cat(outputs))


def differentiable_backward(
    x: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    token: Tensor,
    counts: list[int],
    clamp: Clamp | None,
    grad: Tensor,
) -> list[Tensor | None]:
    """The gradients of x, gates, w_in and w_out, with a graph."""
    plain = functools.partial(plain_experts, token=token, counts=counts, clamp=clamp)
    return backward_through(plain, (x, gates, w_in, w_out), grad)
