"""SwiGLU experts on PyTorch's grouped matmul. Backward keeps only the input and the up-projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.ops.experts.clamp import Clamp, sides, sides_backward_
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import ALIGNMENT, RoutingPlan, aligned, refuse_fp64, routes_by_token, without_routes

MAX_CUDA_EXPERTS = 1023  # PyTorch lays the groups out in a single block of threads


def grouped_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None
) -> Tensor:
    """x [T, D], gates [R], w_in [E, 2H, D], w_out [E, D, H] -> each token's gated sum over its experts, [T, D]."""
    refuse_fp64(x, "grouped")
    experts, width, hidden = w_out.shape
    if x.is_cuda and experts > MAX_CUDA_EXPERTS:
        raise ConfigError(
            f"model.moe.kernel=grouped takes at most {MAX_CUDA_EXPERTS} experts on one GPU, not {experts}."
            " Raise parallel.expert, or use model.moe.kernel=triton."
        )
    if not len(gates):
        return without_routes(x, gates, w_in, w_out)
    more_width, more_hidden = (-size % (ALIGNMENT // x.element_size()) for size in (width, hidden))
    if not more_width and not more_hidden:
        return _GroupedExperts.apply(x, gates, w_in, w_out, plan, clamp)
    # Every row must be aligned. Zero columns add nothing to a product, and SwiGLU of zeros is zero.
    x = F.pad(x, (0, more_width))
    w_in = F.pad(w_in.unflatten(1, (2, hidden)), (0, more_width, 0, more_hidden)).flatten(1, 2)
    w_out = F.pad(w_out, (0, more_hidden, 0, more_width))
    return _GroupedExperts.apply(x, gates, w_in, w_out, plan, clamp)[:, :width].contiguous()


class _GroupedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor, plan: RoutingPlan, clamp: Clamp | None
    ) -> Tensor:
        # The last group ends at R, so the matmuls leave no row uninitialised.
        ends = plan.counts.cumsum(0, dtype=torch.int32)
        order, token_bounds = routes_by_token(plan, len(x))
        up = F.grouped_mm(x.index_select(0, plan.token), aligned(w_in).mT, offs=ends)  # [R, 2H]
        a, b = sides(up, clamp)
        ctx.clamp = clamp
        hidden = F.silu(a).mul_(b).mul_(gates[:, None])
        ctx.save_for_backward(x, gates, w_in, w_out, up, plan.token, plan.counts, order, token_bounds)
        return _combine(F.grouped_mm(hidden, aligned(w_out).mT, offs=ends), order, token_bounds)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, w_in, w_out, up, token, counts, order, token_bounds = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_backward(x, gates, w_in, w_out, token, counts.tolist(), ctx.clamp, d_y), None, None
        needs_x, needs_gates, needs_w_in, needs_w_out, *_ = ctx.needs_input_grad
        ends = counts.cumsum(0, dtype=torch.int32)
        a, b = sides(up, ctx.clamp)
        silu = F.silu(a)
        hidden = silu * b

        d_routes = d_y.index_select(0, token)  # [R, D]
        d_hidden = F.grouped_mm(d_routes, aligned(w_out), offs=ends)
        d_gates = (d_hidden * hidden).sum(1, dtype=gates.dtype) if needs_gates else None
        d_w_out = _weight_gradient(d_routes, hidden.mul_(gates[:, None]), ends, counts) if needs_w_out else None
        del d_routes, hidden  # no two [R, D] tensors are alive together

        d_hidden.mul_(gates[:, None])
        d_up = torch.empty_like(up)
        d_a, d_b = d_up.chunk(2, dim=1)
        torch.mul(d_hidden, silu, out=d_b)
        torch.ops.aten.silu_backward.grad_input(d_hidden.mul_(b), a, grad_input=d_a)
        sides_backward_(d_up, up, ctx.clamp)
        del d_hidden, silu

        d_w_in = _weight_gradient(d_up, x.index_select(0, token), ends, counts) if needs_w_in else None
        d_x = _combine(F.grouped_mm(d_up, aligned(w_in), offs=ends), order, token_bounds) if needs_x else None
        return d_x, d_gates, d_w_in, d_w_out, None, None


def _combine(routes: Tensor, order: Tensor, token_bounds: Tensor) -> Tensor:
    """[R, D] -> [T, D]. A bag is gathered and summed in order in fp32, where `index_add_` would use atomics."""
    return F.embedding_bag(order, routes, token_bounds[:-1], mode="sum")


def _weight_gradient(d_outputs: Tensor, inputs: Tensor, ends: Tensor, counts: Tensor) -> Tensor:
    """[R, M], [R, N] -> [E, M, N]. Only with both stored by rows may a group have any size on CUDA."""
    gradient = F.grouped_mm(d_outputs.T, inputs, offs=ends)
    return gradient.masked_fill_((counts == 0)[:, None, None], 0)  # some GPUs leave garbage for an empty group
