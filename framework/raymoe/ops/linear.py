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
        return linear(x, self.weight)


def compute_type(x: Tensor) -> torch.dtype:
    """The type that autocast would give a matmul of `x`."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(x, weight) if _suits(x, weight) else F.linear(x, weight)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two matrices. Only PyTorch's records a gradient, so it serves whenever one may be wanted."""
    if torch.is_grad_enabled() or not _suits(a, b) or min(*a.shape, *b.shape) < LEAST_SIDE or a.shape[1] != len(b):
        return a @ b
    height = -(-len(a) // torch.get_num_threads())  # of a band of rows
    shares = split_jobs([min(height, len(a) - first) for first in range(0, len(a), height)], b.numel(), a.device)
    if not keeps_threads_busy(shares):
        return a @ b
    a, b = (each.resolve_neg() if 1 in each.stride() else each.contiguous() for each in (a, b))
    c = a.new_empty(len(a), b.shape[1])

    def multiply(bands: list[int]) -> None:
        for rows in (slice(band * height, (band + 1) * height) for band in bands):
            library.call("matmul", *c[rows].shape, len(b), *_operand(a[rows]), *_operand(b), c[rows])

    run_shares(multiply, shares)
    return c


def _suits(*tensors: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    # By exact type, since a fake or sharded tensor has no memory of its own to point at.
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
    return plain and library.available()


def _operand(matrix: Tensor) -> tuple[Tensor, int, bool]:
    transposed = matrix.stride(1) != 1
    return matrix, matrix.stride(int(transposed)), transposed


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = matmul(x.reshape(-1, x.shape[-1]), weight.T)
        return y.resize_(*x.shape[:-1], len(weight))  # not a view, which could not be changed in place later

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.reshape(-1, len(weight))
        with torch.autocast("cpu", enabled=False):
            grad_x = matmul(grad, weight).view(x.shape) if needs_x else None
            return grad_x, matmul(grad.T, x.reshape(-1, x.shape[-1])) if needs_weight else None
