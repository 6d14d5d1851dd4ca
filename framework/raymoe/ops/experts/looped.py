"""The CPU kernels: one expert at a time, so that its rows stay in the cache from the gather to the sum.

They keep only the input and the up-projection, and never hold a [routes, width] tensor.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from raymoe.ops.experts import native_expert, one_expert
from raymoe.ops.experts.one_expert import Expert, Gradients
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.lanes import deal, keeps_threads_busy, run_lanes


def looped_experts(x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor) -> Tensor:
    return _Looped.apply(x, gates, w_in, w_out, plan, one_expert)


def native_experts(x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor) -> Tensor:
    """For fp32 on a CPU. The C code trusts its pointers, so this checks what PyTorch's operators would."""
    experts, width, hidden = w_out.shape
    shapes = x.shape[1:], w_in.shape, gates.shape, plan.counts.shape
    fitting = shapes == ((width,), (experts, 2 * hidden, width), plan.token.shape, (experts,))
    if not fitting or not all(t.is_cpu and t.dtype == torch.float32 for t in (x, gates, w_in, w_out)):
        raise ValueError(f"The experts need fp32 CPU weights that fit w_out {tuple(w_out.shape)}, not {shapes}.")
    return _Looped.apply(x, gates, w_in, w_out, plan, native_expert)


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor, plan: RoutingPlan, steps: ModuleType
    ) -> Tensor:
        ctx.counts = plan.counts.tolist()
        ctx.lanes = deal(ctx.counts, w_in[0].numel(), x.device)
        ctx.steps = steps if keeps_threads_busy(ctx.lanes) else one_expert
        tensors = plan.token, gates, x, w_in, w_out, x.new_empty(len(gates), w_in.shape[1])
        ctx.save_for_backward(*tensors)
        experts = _by_expert(ctx.counts, *tensors)

        def lane(ids: list[int]) -> Tensor:
            y = x.new_zeros(x.shape, dtype=gates.dtype)
            for expert in ids:
                ctx.steps.forward(experts[expert], y)
            return y

        return functools.reduce(Tensor.add_, run_lanes(lane, ctx.lanes)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        token, gates, x, w_in, w_out, _ = tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_backward(x, gates, w_in, w_out, token, ctx.counts, grad_y), None, None
        needs_x, _, needs_in, needs_out, _, _ = ctx.needs_input_grad
        grad_y, grad_gates = grad_y.resolve_neg().contiguous(), gates.new_empty(gates.shape)
        grad_in = x.new_empty(w_in.shape) if needs_in else None
        grad_out = x.new_empty(w_out.shape) if needs_out else None
        experts, by_gate = _by_expert(ctx.counts, *tensors), grad_gates.split(ctx.counts)

        def lane(ids: list[int]) -> Tensor:
            grad_x = x.new_zeros(x.shape if needs_x else (), dtype=gates.dtype)
            for expert in ids:
                weights = (None if stack is None else stack[expert] for stack in (grad_in, grad_out))
                grads = Gradients(by_gate[expert], grad_x if needs_x else None, *weights)
                ctx.steps.backward(experts[expert], grad_y, grads)
            return grad_x

        with torch.autocast(x.device.type, enabled=False):
            grad_x = functools.reduce(Tensor.add_, run_lanes(lane, ctx.lanes))
        return grad_x if needs_x else None, grad_gates, grad_in, grad_out, None, None


def _by_expert(counts: list[int], *tensors: Tensor) -> list[Expert]:
    token, gates, x, w_in, w_out, up = (tensor.resolve_neg().contiguous() for tensor in tensors)
    parts = token.split(counts), gates.split(counts), [x] * len(counts), w_in, w_out, up.split(counts)
    return [Expert(*part) for part in zip(*parts, strict=True)]
