"""The routing plan, and what the kernels share to follow it: its routes indexed with no host sync, and rows moved."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.ops import gpu

ALIGNMENT = 16  # bytes: the width of a GPU's fastest loads


@dataclass(frozen=True)
class RoutingPlan:
    """Routes sorted by expert. A token has at most one route to each expert, and may have none at all.

    On a GPU, requests that were dropped may follow as a `tail`, since the host would wait to learn their number.
    No kernel computes those, and their gates' gradients are undefined.
    """

    token: Tensor  # [R] int64: the row of the input that each route carries
    counts: Tensor  # [E] int64: how many routes each expert has
    fan_out: int  # no token has more routes than this
    has_tail: bool = False

    def experts(self) -> Tensor:
        """[R] each route's, or E in the tail."""
        return torch.searchsorted(
            self.counts.cumsum(0), torch.arange(len(self.token), device=self.token.device), right=True
        )


def without_tail(gates: Tensor, plan: RoutingPlan) -> tuple[Tensor, RoutingPlan]:
    """The host waits, if there is one."""
    if not plan.has_tail:
        return gates, plan
    routes = int(plan.counts.sum())
    return gates[:routes], RoutingPlan(plan.token[:routes], plan.counts, plan.fan_out)


def expert_bounds(plan: RoutingPlan) -> Tensor:
    """[E + 1] int32: expert e has the routes from `bounds[e]` up to `bounds[e + 1]`."""
    return F.pad(plan.counts, (1, 0)).cumsum(0, dtype=torch.int32)


def routes_by_token(plan: RoutingPlan, tokens: int) -> tuple[Tensor, Tensor]:
    """Token t has the routes `order[bounds[t] : bounds[t + 1]]`, always in the order of their experts."""
    token = plan.token.masked_fill(plan.experts() == len(plan.counts), tokens) if plan.has_tail else plan.token
    return by_token(token, tokens)


def by_token(token: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    token, order = token.int().sort(stable=True)  # a radix sort of int32 makes half the passes
    return order, torch.searchsorted(token, torch.arange(tokens + 1, dtype=token.dtype, device=token.device))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and at an aligned address, which a view into a flat buffer need not be."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % ALIGNMENT else tensor


def aligned_matrices(stack: Tensor) -> Tensor:
    """As `aligned`, but a stack that is stored transposed stays so."""
    return aligned(stack.mT).mT if stack.mT.is_contiguous() else aligned(stack)


def without_routes(x: Tensor, *others: Tensor) -> Tensor:
    """Zeros like `x` that give every input a zero gradient, so that a worker with no routes still enters backward."""
    return torch.zeros_like(x) + sum(tensor[:0].sum() for tensor in (x, *others))


def refuse_fp64(x: Tensor, kernel: str) -> None:
    if x.dtype == torch.float64:
        raise ConfigError(f"model.moe.kernel={kernel} has no fp64. Use model.moe.kernel=looped, or a lower precision.")


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """The index may repeat. Each device has a different operator whose sums, here in backward, keep a fixed order."""
    return x[index] if x.is_cuda else x.index_select(0, index)


def add_rows_(y: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return y.index_put_((index,), rows, accumulate=True) if y.is_cuda else y.index_add_(0, index, rows)


def take_tokens(x: Tensor, token: Tensor, fan_out: int) -> Tensor:
    """As `take_rows`, where no token comes more than `fan_out` times. A token of T gets any row, and no gradient."""
    return _TakeTokens.apply(x, token, fan_out) if gpu.fuses(x) else take_rows(x, token.clamp(max=len(x) - 1))


def add_tokens(y: Tensor, token: Tensor, rows: Tensor, fan_out: int) -> Tensor:
    """Likewise for `add_rows_`. The row for a token of T must be zeros."""
    if gpu.fuses(y):
        return y + _SumTokens.apply(rows, token, len(y), fan_out)
    return add_rows_(y.clone(), token.clamp(max=len(y) - 1), rows)


class _TakeTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, fan_out: int) -> Tensor:
        ctx.save_for_backward(token)
        ctx.sizes = len(x), fan_out
        return x.index_select(0, token.clamp(max=len(x) - 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _SumTokens.apply(grad, *ctx.saved_tensors, *ctx.sizes), None, None


class _SumTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token: Tensor, tokens: int, fan_out: int) -> Tensor:
        from raymoe.ops.experts.fused import sum_by_token

        ctx.save_for_backward(token)
        ctx.fan_out = fan_out
        return sum_by_token(rows, token, tokens, fan_out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _TakeTokens.apply(grad, *ctx.saved_tensors, ctx.fan_out), None, None, None
