"""The experts in ordinary differentiable operators: slow, and the source of every kernel's second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import backward_through
from raymoe.ops.experts.clamp import Clamp, sides
from raymoe.ops.experts.routes import add_rows_, take_rows
from raymoe.ops.experts.stacks import Projection, Stacks
from raymoe.ops.linear import linear


def plain_experts(
    x: Tensor, gates: Tensor, stacks: Stacks, token: Tensor, counts: list[int], clamp: Clamp | None = None
) -> Tensor:
    outputs, token, gates = [], token[: sum(counts)], gates[: sum(counts)]
    for rows, gate, one in zip(take_rows(x, token).split(counts), gates.split(counts), stacks.by_expert(), strict=True):
        a, b = sides(project(rows, one.up, one.bias_in), clamp)
        outputs.append(project((F.silu(a) * b * gate[:, None]).to(x.dtype), one.down))
    return add_rows_(torch.zeros_like(x), token, torch.cat(outputs))


def project(rows: Tensor, by: Projection, bias: Tensor | None = None) -> Tensor:
    result = linear(rows, by.w, bias)
    return result if by.a is None else torch.addmm(result, rows @ by.a.T, by.b.T)


def differentiable_backward(
    x: Tensor, gates: Tensor, stacks: Stacks, token: Tensor, counts: list[int], clamp: Clamp | None, grad: Tensor
) -> list[Tensor | None]:
    """The gradients of x, the gates and each stack, with a graph."""

    def plain(x: Tensor, gates: Tensor, *given: Tensor) -> Tensor:
        return plain_experts(x, gates, Stacks(*given), token, counts, clamp)

    return backward_through(plain, (x, gates, *stacks), grad)
