"""SwiGLU experts on PyTorch's grouped matmul. Backward keeps only the input and the up-projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.ops.experts.clamp import Clamp, sides, swiglu_backward
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import (
    ALIGNMENT,
    RoutingPlan,
    aligned_matrices,
    refuse_fp64,
    routes_by_token,
    without_routes,
)
from raymoe.ops.experts.stacks import Projection, Stacks

MAX_CUDA_EXPERTS = 1023  # PyTorch lays the groups out in a single block of threads


def grouped_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None, **more: Tensor
) -> Tensor:
    refuse_fp64(x, "grouped")
    experts, width, _ = w_out.shape
    if x.is_cuda and experts > MAX_CUDA_EXPERTS:
        raise ConfigError(
            f"model.moe.kernel=grouped takes at most {MAX_CUDA_EXPERTS} experts on one GPU, not {experts}."
            " Raise parallel.expert, or use model.moe.kernel=triton."
        )
    if not len(gates):
        return without_routes(x, gates, w_in, w_out, *more.values())
    multiple = ALIGNMENT // x.element_size()
    stacks = _padded(Stacks(w_in, w_out, **more), multiple, bool(clamp and clamp.interleaved))
    if width % multiple == 0:
        return _GroupedExperts.apply(plan, clamp, x, gates, *stacks)
    return _GroupedExperts.apply(plan, clamp, F.pad(x, (0, -width % multiple)), gates, *stacks)[:, :width].contiguous()


def _padded(stacks: Stacks, multiple: int, interleaved: bool) -> Stacks:
    """Every row must be aligned. Zero columns add nothing to a product, and SwiGLU of zeros is zero."""

    def pad(name: str, stack: Tensor) -> Tensor:
        both_sides = name in ("w_in", "bias_in", "b_in")
        parts = stack.unflatten(1, (-1, 2) if interleaved else (2, -1)) if both_sides else stack
        fixed = (0, 1 + interleaved) if both_sides else (0,)
        more = [0 if axis in fixed else -size % multiple for axis, size in enumerate(parts.shape)]
        if not any(more):
            return stack
        parts = F.pad(parts, [each for count in reversed(more) for each in (0, count)])
        return parts.flatten(1, 2) if both_sides else parts

    return Stacks(**{name: pad(name, stack) for name, stack in stacks._asdict().items() if stack is not None})


class _GroupedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: RoutingPlan, clamp: Clamp | None, x: Tensor, gates: Tensor, *given: Tensor) -> Tensor:
        stacks, groups = Stacks(*given), Groups(plan.counts)
        order, token_bounds = routes_by_token(plan, len(x))
        up = groups.project(x.index_select(0, plan.token), stacks.up)  # [R, 2H]
        if stacks.bias_in is not None:
            up += stacks.bias_in.index_select(0, plan.experts().clamp_(max=len(plan.counts) - 1))
        a, b = sides(up, clamp)
        ctx.clamp = clamp
        hidden = F.silu(a).mul_(b).mul_(gates[:, None])
        ctx.save_for_backward(x, gates, up, plan.token, plan.counts, order, token_bounds, *stacks)
        return _combine(groups.project(hidden, stacks.down), order, token_bounds).detach()  # not as a view

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, up, token, counts, order, token_bounds, *given = ctx.saved_tensors
        stacks, groups = Stacks(*given), Groups(counts)
        if torch.is_grad_enabled():
            return None, None, *differentiable_backward(x, gates, stacks, token, counts.tolist(), ctx.clamp, d_y)
        (needs_x, needs_gates), needs = ctx.needs_input_grad[2:4], Stacks(*ctx.needs_input_grad[4:])
        a, b = sides(up, ctx.clamp)
        silu = F.silu(a)
        hidden = silu * b

        d_routes = d_y.index_select(0, token)  # [R, D]
        d_hidden = groups.project_back(d_routes, stacks.down)
        d_gates = (d_hidden * hidden).sum(1, dtype=gates.dtype) if needs_gates else None
        d_out = groups.gradients(d_routes, hidden.mul_(gates[:, None]), stacks.down, needs.down)
        del d_routes, hidden  # no two [R, D] tensors are alive together

        d_up = swiglu_backward(d_hidden.mul_(gates[:, None]), up, a, b, silu, ctx.clamp)
        del d_hidden, silu

        d_in = groups.gradients(d_up, x.index_select(0, token), stacks.up, needs.up)
        d_bias = groups.sums(d_up) if needs.bias_in else None
        d_x = _combine(groups.project_back(d_up, stacks.up), order, token_bounds) if needs_x else None
        return None, None, d_x, d_gates, d_in.w, d_out.w, d_bias, d_in.a, d_in.b, d_out.a, d_out.b


class Groups:
    """Products of rows that are sorted by expert. They leave those of the plan's tail uninitialised."""

    def __init__(self, counts: Tensor) -> None:
        self._counts, self._ends = counts, counts.cumsum(0, dtype=torch.int32)

    def project(self, rows: Tensor, by: Projection) -> Tensor:
        result = self._times(rows, by.w.mT)
        return result if by.a is None else result.add_(self._times(self._times(rows, by.a.mT), by.b.mT))

    def project_back(self, grad: Tensor, by: Projection) -> Tensor:
        result = self._times(grad, by.w)
        return result if by.a is None else result.add_(self._times(self._times(grad, by.b), by.a))

    def gradients(self, grad: Tensor, rows: Tensor, of: Projection, needs: Projection) -> Projection:
        return Projection(
            self._outer(grad, rows) if needs.w else None,
            self._outer(self._times(grad, of.b), rows) if needs.a else None,
            self._outer(grad, self._times(rows, of.a.mT)) if needs.b else None,
        )

    def sums(self, rows: Tensor) -> Tensor:
        return self._outer(rows, rows.new_ones(len(rows), ALIGNMENT))[..., 0]

    def _times(self, rows: Tensor, stack: Tensor) -> Tensor:
        return F.grouped_mm(rows, aligned_matrices(stack.to(rows.dtype)), offs=self._ends)

    def _outer(self, d_outputs: Tensor, inputs: Tensor) -> Tensor:
        """[R, M], [R, N] -> [E, M, N]. Only with both stored by rows may a group have any size on CUDA."""
        gradient = F.grouped_mm(d_outputs.T, inputs, offs=self._ends)
        return gradient.masked_fill_((self._counts == 0)[:, None, None], 0)  # some GPUs leave garbage for an empty one


def _combine(routes: Tensor, order: Tensor, token_bounds: Tensor) -> Tensor:
    """[R, D] -> [T, D]. A bag is gathered and summed in order in fp32, where `index_add_` would use atomics."""
    return F.embedding_bag(order, routes, token_bounds, mode="sum")[:-1]  # the last bag is the plan's tail
