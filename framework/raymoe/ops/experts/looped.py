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
from raymoe.ops.experts.clamp import Clamp, sides, swiglu_backward
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import RoutingPlan, without_tail
from raymoe.ops.experts.stacks import Projection, Stacks
from raymoe.ops.thread_pool import keeps_threads_busy, run_shares, split_jobs


def looped_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None, **more: Tensor
) -> Tensor:
    gates, plan = without_tail(gates, plan)
    return _Looped.apply(plan, clamp, None, x, gates, *Stacks(w_in, w_out, **more))


def native_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None, **more: Tensor
) -> Tensor:
    """For a CPU. Given x in bf16, it rounds the operands of its products.

    The C code trusts its pointers, so this checks what PyTorch's operators would.
    """
    in_bf16, given = x.dtype == torch.bfloat16, x.dtype
    if in_bf16:
        x, more = x.float(), {name: each.float() for name, each in more.items()}
    (E, D, H), stacks = w_out.shape, Stacks(w_in, w_out, **more)
    r, s = (0 if a is None else a.shape[1] for a in (stacks.a_in, stacks.a_out))
    wanted = (E, 2 * H, D), (E, D, H), (E, 2 * H), (E, r, D), (E, 2 * H, r), (E, s, H), (E, D, s)
    fitting = (x.shape[1:], gates.shape, plan.counts.shape) == ((D,), plan.token.shape, (E,))
    fitting &= all(stack is None or stack.shape == shape for stack, shape in zip(stacks, wanted, strict=True))
    fitting &= all(t.is_cpu and t.dtype == torch.float32 for t in (x, gates, *more.values()))
    if not (fitting and all(w.is_cpu and w.dtype in (torch.float32, torch.bfloat16) for w in (w_in, w_out))):
        raise ValueError(f"The experts need fp32 CPU inputs and weights that fit w_out {(E, D, H)}.")
    return _Looped.apply(plan, clamp, in_bf16, x, gates, *stacks).to(given)


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: RoutingPlan,
        clamp: Clamp | None,
        in_bf16: bool | None,
        x: Tensor,
        gates: Tensor,
        *stacks: Tensor,
    ) -> Tensor:
        """With an `in_bf16` of None, it uses PyTorch's operators."""
        ctx.counts, ctx.clamp = plan.counts.tolist(), clamp
        ctx.shares = split_jobs(ctx.counts, stacks[0][0].numel(), x.device)
        forward, ctx.backward_of_one = _forward, _backward
        if in_bf16 is not None and keeps_threads_busy(ctx.shares):
            forward, ctx.backward_of_one = (
                functools.partial(each, in_bf16) for each in (_native_forward, _native_backward)
            )
        tensors = plan.token, gates, x, x.new_empty(len(gates), stacks[0].shape[1]), *stacks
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
        token, gates, x, _, *stacks = tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            slowly = differentiable_backward(x, gates, Stacks(*stacks), token, ctx.counts, ctx.clamp, grad_y)
            return None, None, None, *slowly
        needs_x, _, *needs = ctx.needs_input_grad[3:]
        grad_y, grad_gates = grad_y.resolve_neg().contiguous(), gates.new_empty(gates.shape)
        grads = [x.new_empty(stack.shape) if needed else None for stack, needed in zip(stacks, needs, strict=True)]
        experts, by_gate = _by_expert(ctx.counts, *tensors), grad_gates.split(ctx.counts)

        def work(ids: list[int]) -> Tensor:
            grad_x = x.new_zeros(x.shape if needs_x else (), dtype=gates.dtype)
            for expert in ids:
                own = Stacks(*(None if grad is None else grad[expert] for grad in grads))  # type: ignore[arg-type]
                wanted = _Gradients(by_gate[expert], grad_x if needs_x else None, own)
                ctx.backward_of_one(experts[expert], ctx.clamp, grad_y, wanted)
            return grad_x

        with torch.autocast(x.device.type, enabled=False):
            grad_x = functools.reduce(Tensor.add_, run_shares(work, ctx.shares))
        return None, None, None, grad_x if needs_x else None, grad_gates, *grads


class _Expert(NamedTuple):
    """One expert's part of a call, with M routes. All are contiguous, but that its two matrices may be transposed."""

    token: Tensor  # [M]
    gate: Tensor  # [M]
    x: Tensor  # [T, D]
    up: Tensor  # [M, 2H], which forward fills and backward reads
    own: Stacks


class _Gradients(NamedTuple):
    """Where backward writes, or None for one that is not wanted. It adds to `x`, and fills the others."""

    gate: Tensor
    x: Tensor | None
    own: Stacks


def _by_expert(counts: list[int], *tensors: Any) -> list[_Expert]:
    plain: list[Any] = [t if t is None else t.resolve_neg().contiguous() for t in tensors[:4] + tensors[6:]]
    token, gates, x, up, *more = plain
    w_in, w_out = ((w if w.mT.is_contiguous() else w.contiguous()).resolve_neg() for w in tensors[4:6])
    own = Stacks(w_in, w_out, *more).by_expert()
    return list(map(_Expert, token.split(counts), gates.split(counts), [x] * len(counts), up.split(counts), own))


def _forward(expert: _Expert, clamp: Clamp | None, y: Tensor) -> None:
    token, gate, x, up, own = expert
    _project(x.index_select(0, token), own.up, out=up)
    a, b = sides(up if own.bias_in is None else up.add_(own.bias_in), clamp)
    hidden = F.silu(a).mul_(b).mul_(gate[:, None])
    y.index_add_(0, token, _project(hidden, own.down).to(y.dtype))


def _backward(expert: _Expert, clamp: Clamp | None, grad_y: Tensor, grads: _Gradients) -> None:
    token, gate, x, up, own = expert
    a, b = sides(up, clamp)
    grad_rows = grad_y.index_select(0, token)
    grad_hidden = _project_back(grad_rows, own.down)
    activated = F.silu(a)
    hidden = activated * b
    torch.sum(grad_hidden * hidden, dim=1, dtype=gate.dtype, out=grads.gate)
    _weight_gradients(grad_rows, hidden.mul_(gate[:, None]), own.down, grads.own.down)
    grad_up = swiglu_backward(grad_hidden.mul_(gate[:, None]), up, a, b, activated, clamp)
    _weight_gradients(grad_up, x.index_select(0, token), own.up, grads.own.up)
    if grads.own.bias_in is not None:
        torch.sum(grad_up, dim=0, out=grads.own.bias_in)
    if grads.x is not None:
        grads.x.index_add_(0, token, _project_back(grad_up, own.up).to(grads.x.dtype))


def _project(rows: Tensor, by: Projection, out: Tensor | None = None) -> Tensor:
    result = torch.mm(rows, by.w.to(rows.dtype).T, out=out)
    return result if by.a is None else result.addmm_(rows @ by.a.T, by.b.T)


def _project_back(grad: Tensor, by: Projection) -> Tensor:
    result = grad @ by.w.to(grad.dtype)
    return result if by.a is None else result.addmm_(grad @ by.b, by.a)


def _weight_gradients(grad: Tensor, rows: Tensor, by: Projection, out: Projection) -> None:
    if out.w is not None:
        torch.mm(grad.T, rows, out=out.w)
    if out.a is not None:
        torch.mm((grad @ by.b).T, rows, out=out.a)
    if out.b is not None:
        torch.mm(grad.T, rows @ by.a.T, out=out.b)


def _native_forward(in_bf16: bool, expert: _Expert, clamp: Clamp | None, y: Tensor) -> None:
    library.call("expert_forward", *_arguments(expert, clamp, in_bf16, 1), y)


def _native_backward(in_bf16: bool, expert: _Expert, clamp: Clamp | None, grad_y: Tensor, grads: _Gradients) -> None:
    wanted = grads.gate, grads.x, grads.own.bias_in, *grads.own.up, *grads.own.down
    library.call("expert_backward", *_arguments(expert, clamp, in_bf16, 3), grad_y, *wanted)


def _arguments(expert: _Expert, clamp: Clamp | None, in_bf16: bool, hiddens: int) -> list[Any]:
    """As `EXPERT` in experts.c."""
    token, gate, x, up, own = expert
    (limit, alpha, offset, interleaved), (width, hidden) = clamp or Clamp(limit=0), own.w_out.shape
    maps = [(w, w.stride(1) != 1, w.itemsize == 2, a, b, 0 if a is None else len(a)) for w, a, b in (own.up, own.down)]
    scratch = x.new_empty(len(token) * (hiddens * hidden + max(maps[0][-1], maps[1][-1])))
    constants = len(token), width, hidden, float(limit), float(alpha), float(offset), interleaved, in_bf16
    return [*constants, token, gate, x, up, own.bias_in, *maps[0], *maps[1], scratch]
