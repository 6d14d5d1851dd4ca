"""The CPU kernels: one expert at a time, so that its rows stay in the cache from the gather to the sum.

They keep only the input and the up-projection, and never hold a [routes, width] tensor. Gates are applied before
the down-projection, so their gradient needs no saved output. One expert is computed in PyTorch operators, for any
device and type, or by csrc/experts.c.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import library
from raymoe.ops.experts.clamp import Clamp, sides, sides_backward_
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.thread_pool import keeps_threads_busy, run_shares, split_jobs


def looped_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None
) -> Tensor:
    return _Looped.apply(x, gates, w_in, w_out, plan, clamp, False)


def native_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None
) -> Tensor:
    """For fp32 on a CPU. The C code trusts its pointers, so this checks what PyTorch's operators would."""
    experts, width, hidden = w_out.shape
    shapes = x.shape[1:], w_in.shape, gates.shape, plan.counts.shape
    fitting = shapes == ((width,), (experts, 2 * hidden, width), plan.token.shape, (experts,))
    if not fitting or not all(t.is_cpu and t.dtype == torch.float32 for t in (x, gates, w_in, w_out)):
        raise ValueError(f"The experts need fp32 CPU weights that fit w_out {tuple(w_out.shape)}, not {shapes}.")
    return _Looped.apply(x, gates, w_in, w_out, plan, clamp, True)


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gates: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        plan: RoutingPlan,
        clamp: Clamp | None,
        native: bool,
    ) -> Tensor:
        ctx.counts, ctx.clamp = plan.counts.tolist(), clamp
        ctx.shares = split_jobs(ctx.counts, w_in[0].numel(), x.device)
        native = native and keeps_threads_busy(ctx.shares)
        forward, ctx.backward_of_one = (_native_forward, _native_backward) if native else (_forward, _backward)
        tensors = plan.token, gates, x, w_in, w_out, x.new_empty(len(gates), w_in.shape[1])
        ctx.save_for_backward(*tensors)
        experts = _by_expert(ctx.counts, *tensors)

        def work(ids: list[int]) -> Tensor:
            y = x.new_zeros(x.shape, dtype=gates.dtype)
            for expert in ids:
                forward(experts[expert], clamp, y)
            return y

        return functools.reduce(Tensor.add_, run_shares(work, ctx.shares)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        token, gates, x, w_in, w_out, _ = tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return (
                *differentiable_backward(x, gates, w_in, w_out, token, ctx.counts, ctx.clamp, grad_y),
                None,
                None,
                None,
            )
        needs_x, _, needs_in, needs_out, *_ = ctx.needs_input_grad
        grad_y, grad_gates = grad_y.resolve_neg().contiguous(), gates.new_empty(gates.shape)
        grad_in = x.new_empty(w_in.shape) if needs_in else None
        grad_out = x.new_empty(w_out.shape) if needs_out else None
        experts, by_gate = _by_expert(ctx.counts, *tensors), grad_gates.split(ctx.counts)

        def work(ids: list[int]) -> Tensor:
            grad_x = x.new_zeros(x.shape if needs_x else (), dtype=gates.dtype)
            for expert in ids:
                weights = (None if stack is None else stack[expert] for stack in (grad_in, grad_out))
                grads = _Gradients(by_gate[expert], grad_x if needs_x else None, *weights)
                ctx.backward_of_one(experts[expert], ctx.clamp, grad_y, grads)
            return grad_x

        with torch.autocast(x.device.type, enabled=False):
            grad_x = functools.reduce(Tensor.add_, run_shares(work, ctx.shares))
        return grad_x if needs_x else None, grad_gates, grad_in, grad_out, None, None, None


class _Expert(NamedTuple):
    """One expert's part of a call, with M routes. All are contiguous."""

    token: Tensor  # [M]
    gate: Tensor  # [M]
    x: Tensor  # [T, D]
    w_in: Tensor  # [2H, D]
    w_out: Tensor  # [D, H]
    up: Tensor  # [M, 2H], which forward fills and backward reads


class _Gradients(NamedTuple):
    """Where backward writes, or None for one that is not wanted. It adds to `x`, and fills the others."""

    gate: Tensor
    x: Tensor | None
    w_in: Tensor | None
    w_out: Tensor | None


def _by_expert(counts: list[int], *tensors: Tensor) -> list[_Expert]:
    token, gates, x, w_in, w_out, up = (tensor.resolve_neg().contiguous() for tensor in tensors)
    parts = token.split(counts), gates.split(counts), [x] * len(counts), w_in, w_out, up.split(counts)
    return [_Expert(*part) for part in zip(*parts, strict=True)]


def _forward(expert: _Expert, clamp: Clamp | None, y: Tensor) -> None:
    token, gate, x, w_in, w_out, up = expert
    a, b = sides(torch.mm(x.index_select(0, token), w_in.T, out=up), clamp)
    hidden = F.silu(a).mul_(b).mul_(gate[:, None])
    y.index_add_(0, token, torch.mm(hidden, w_out.T).to(y.dtype))


def _backward(expert: _Expert, clamp: Clamp | None, grad_y: Tensor, grads: _Gradients) -> None:
    token, gate, x, w_in, w_out, up = expert
    a, b = sides(up, clamp)
    grad_rows = grad_y.index_select(0, token)
    grad_hidden = torch.mm(grad_rows, w_out)
    activated = F.silu(a)
    hidden = activated * b
    torch.sum(grad_hidden * hidden, dim=1, dtype=gate.dtype, out=grads.gate)
    if grads.w_out is not None:
        torch.mm(grad_rows.T, hidden.mul_(gate[:, None]), out=grads.w_out)
    grad_hidden.mul_(gate[:, None])
    grad_up = torch.empty_like(up)
    grad_a, grad_b = grad_up.chunk(2, dim=1)
    torch.mul(grad_hidden, activated, out=grad_b)
    torch.ops.aten.silu_backward.grad_input(grad_hidden.mul_(b), a, grad_input=grad_a)
    sides_backward_(grad_up, up, clamp)
    if grads.w_in is not None:
        torch.mm(grad_up.T, x.index_select(0, token), out=grads.w_in)
    if grads.x is not None:
        grads.x.index_add_(0, token, torch.mm(grad_up, w_in).to(grads.x.dtype))


def _native_forward(expert: _Expert, clamp: Clamp | None, y: Tensor) -> None:
    library.call("expert_forward", *_constants(expert, clamp), *expert, _scratch(expert, 1), y)


def _native_backward(expert: _Expert, clamp: Clamp | None, grad_y: Tensor, grads: _Gradients) -> None:
    scratch = _scratch(expert, 1), _scratch(expert, 2)
    library.call("expert_backward", *_constants(expert, clamp), *expert, *scratch, grad_y, *grads)


def _constants(expert: _Expert, clamp: Clamp | None) -> tuple[float, ...]:
    return len(expert.token), *expert.w_out.shape, *map(float, clamp or Clamp(limit=0))


def _scratch(expert: _Expert, hiddens: int) -> Tensor:
    return expert.x.new_empty(len(expert.token), hiddens * expert.w_out.shape[1])
