"""The routing plan, and what the kernels share to follow it: its routes indexed with no host sync, and rows moved."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config import ConfigError

ALIGNMENT = 16  # bytes: the width of a GPU's fastest loads


@dataclass(frozen=True)
class RoutingPlan:
    """Routes sorted by expert. A token has at most one route to each expert, and may have none at all."""

    token: Tensor  # [R] int64: the row of the input that each route carries
    counts: Tensor  # [E] int64: how many routes each expert has
    fan_out: int  # no token has more routes than this


def expert_bounds(plan: RoutingPlan) -> Tensor:
    """[E + 1] int32: expert e has the routes from `bounds[e]` up to `bounds[e + 1]`."""
    return F.pad(plan.counts, (1, 0)).cumsum(0, dtype=torch.int32)


def routes_by_token(plan: RoutingPlan, tokens: int) -> tuple[Tensor, Tensor]:
    """Token t has the routes `order[bounds[t] : bounds[t + 1]]`, always in the order of their experts."""
    token, order = plan.token.int().sort(stable=True)  # a radix sort of int32 makes half the passes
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
