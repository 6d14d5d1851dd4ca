"""Dense projections by csrc/product.c where it can run. The plain twins are PyTorch's own `F.linear` and `@`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.ops import library
from raymoe.ops.thread_pool import keeps_threads_busy, row_bands, run_shares

LEAST_SIDE = 16  # a thinner product is mostly copying
WIDE_OR_NARROW = (torch.float32, torch.bfloat16)


class Linear(nn.Linear):
    def __init__(self, inputs: int, *outputs: int) -> None:
        """Several `outputs` are projections of their own, whose rows follow one another."""
        super().__init__(inputs, sum(outputs), bias=False)
        self.parts = list(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def compute_type(x: Tensor) -> torch.dtype:
    """The type that autocast would give a matmul of `x`."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def rounds(x: Tensor) -> bool:
    """Whether autocast's bf16 falls to the C kernels, which round their operands and keep all else in fp32."""
    return x.is_cpu and compute_type(x) == torch.bfloat16 != x.dtype and library.reads(x)


def input_type(x: Tensor) -> torch.dtype:
    """That in which `linear` would take `x` with no cast."""
    return x.dtype if rounds(x) else compute_type(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype, in_bf16 = input_type(x), rounds(x) and library.reads(weight, types=WIDE_OR_NARROW)
    if torch.compiler.is_compiling():
        return F.linear(x, weight.to(dtype) if _is_narrow(weight) else weight, bias)
    if in_bf16 or (_is_narrow(weight) and dtype.itemsize > 2) or (dtype == x.dtype and library.reads(x, weight)):
        y = _Linear.apply(x, weight, in_bf16)
        return y if bias is None else y.add_(bias)
    return F.linear(x, as_operand(weight, dtype) if "step_cast" in vars(weight) else weight, bias)


def matmul(a: Tensor, b: Tensor, *, in_bf16: bool = False, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` of two matrices, of which `b` may be in bf16. Only PyTorch's records a gradient."""
    native = not torch.is_grad_enabled() and min(*a.shape, *b.shape) >= LEAST_SIDE and a.shape[1] == len(b)
    native = native and library.reads(a) and library.reads(b, types=WIDE_OR_NARROW)
    native = native and (in_bf16 or b.dtype != a.dtype or not library.blas_is_faster())
    if not (native and keeps_threads_busy(bands := row_bands(len(a), b.numel()))):
        b = (b.bfloat16() if in_bf16 else b).to(a.dtype) if b.dtype == torch.bfloat16 or in_bf16 else b
        return a @ b if add_to is None else add_to.addmm_(a, b)
    a, b = (each.resolve_neg() if 1 in each.stride() else each.contiguous() for each in (a, b))
    c = a.new_empty(len(a), b.shape[1]) if add_to is None else add_to

    def multiply(rows: slice) -> None:
        operands = *_operand(a[rows]), *_operand(b), b.itemsize == 2
        library.call("matmul", *c[rows].shape, len(b), *operands, c[rows], add_to is not None, in_bf16)

    run_shares(multiply, bands)
    return c


def as_operand(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless it is frozen in bf16: the kernels widen that as they go, and keep no copy for backward."""
    if weight.dtype == dtype or (_is_narrow(weight) and dtype.itemsize > 2):
        return weight
    casts = None if torch.compiler.is_compiling() else vars(weight).get("step_cast")
    return weight.to(dtype) if casts is None else _CastOnce.apply(weight, dtype, casts)


class StepCasts:
    """The weights' casts, which serve all passes of a step. While `accumulating`, no hook hears of their gradients."""

    def __init__(self) -> None:
        self.copies: dict[tuple[Tensor, torch.dtype], Tensor] = {}
        self.accumulating = False


@contextlib.contextmanager
def casting_once(weights: Iterable[Tensor]) -> Iterator[StepCasts]:
    """They must not change within the block."""
    casts, weights = StepCasts(), list(weights)
    for weight in weights:
        vars(weight)["step_cast"] = casts
    try:
        yield casts
    finally:
        casts.copies.clear()
        for weight in weights:
            del vars(weight)["step_cast"]


class _CastOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, casts: StepCasts) -> Tensor:
        if (weight, dtype) not in casts.copies:
            casts.copies[weight, dtype] = weight.to(dtype)
        ctx.weight, ctx.casts = weight, casts
        return casts.copies[weight, dtype].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.casts.accumulating and ctx.weight.grad is not None:  # in one pass, where autograd would widen it first
            ctx.weight.grad.add_(grad)
            return None, None, None
        return grad, None, None


def _is_narrow(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and not weight.requires_grad


def _operand(matrix: Tensor) -> tuple[Tensor, int, bool]:
    transposed = matrix.stride(1) != 1
    return matrix, matrix.stride(int(transposed)), transposed


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, in_bf16: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.in_bf16 = in_bf16
        with torch.autocast(x.device.type, enabled=False):
            y = matmul(x.reshape(-1, x.shape[-1]), weight.T, in_bf16=in_bf16)
        return y.resize_(*x.shape[:-1], len(weight))  # not a view, which could not be changed in place later

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        shape, grad = (*grad.shape[:-1], weight.shape[1]), grad.reshape(-1, len(weight))
        with torch.autocast(grad.device.type, enabled=False):
            grad_x = matmul(grad, weight, in_bf16=ctx.in_bf16).view(shape) if needs_x else None
            grad_w = matmul(grad.T, x.reshape(-1, x.shape[-1]), in_bf16=ctx.in_bf16) if needs_weight else None
        return grad_x, grad_w, None
