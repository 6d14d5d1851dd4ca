"""Dense projections by csrc/product.c where it can run. The plain twins are PyTorch's own `F.linear` and `@`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.ops import library
from raymoe.ops.thread_pool import keeps_threads_busy, run_shares, split_jobs

LEAST_SIDE = 16  # a thinner product is mostly copying


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def compute_type(x: Tensor) -> torch.dtype:
    """The type that autocast would give a matmul of `x`."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def as_operand(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless it is frozen in bf16: the kernels widen that as they go, and keep no copy for backward."""
    return weight if _is_narrow(weight) and dtype.itemsize > 2 else weight.to(dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    widens = _is_narrow(weight) and compute_type(x).itemsize > 2
    if torch.compiler.is_compiling() or not (widens or _suits(x, weight)):
        return F.linear(x, weight.to(x.dtype) if widens else weight, bias)
    y = _Linear.apply(x, weight)
    return y if bias is None else y.add_(bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two matrices. Only PyTorch's records a gradient, so it serves whenever one may be wanted."""
    if torch.is_grad_enabled() or not _suits(a, b) or min(*a.shape, *b.shape) < LEAST_SIDE or a.shape[1] != len(b):
        return a @ (b.to(a.dtype) if _is_narrow(b) else b)
    height = -(-len(a) // torch.get_num_threads())  # of a band of rows
    shares = split_jobs([min(height, len(a) - first) for first in range(0, len(a), height)], b.numel(), a.device)
    if not keeps_threads_busy(shares):
        return a @ b.to(a.dtype)
    a, b = (each.resolve_neg() if 1 in each.stride() else each.contiguous() for each in (a, b))
    c = a.new_empty(len(a), b.shape[1])

    def multiply(bands: list[int]) -> None:
        for rows in (slice(band * height, (band + 1) * height) for band in bands):
            library.call("matmul", *c[rows].shape, len(b), *_operand(a[rows]), *_operand(b), _is_narrow(b), c[rows])

    run_shares(multiply, shares)
    return c


def _is_narrow(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and not weight.requires_grad


def _suits(a: Tensor, b: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    # By exact type, since a fake or sharded tensor has no memory of its own to point at.
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu for t in (a, b))
    return plain and a.dtype == torch.float32 and (b.dtype == a.dtype or _is_narrow(b)) and library.available()


def _operand(matrix: Tensor) -> tuple[Tensor, int, bool]:
    transposed = matrix.stride(1) != 1
    return matrix, matrix.stride(int(transposed)), transposed


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = matmul(x.reshape(-1, x.shape[-1]), weight.T)
        return y.resize_(*x.shape[:-1], len(weight))  # not a view, which could not be changed in place later

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        shape, grad = (*grad.shape[:-1], weight.shape[1]), grad.reshape(-1, len(weight))
        with torch.autocast(grad.device.type, enabled=False):
            grad_x = matmul(grad, weight).view(shape) if needs_x else None
            return grad_x, matmul(grad.T, x.reshape(-1, x.shape[-1])) if needs_weight else None
