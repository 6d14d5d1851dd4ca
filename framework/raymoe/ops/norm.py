"""RMSNorm. On a GPU, one kernel also rotates queries and keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.ops import backward_through, gpu, library
from raymoe.ops.rotary import Rotary
from raymoe.ops.thread_pool import keeps_threads_busy, row_bands, run_shares

WIDEST_FUSED = 2**14  # a row must fit in a program's registers


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
    """The result has `dtype`, or else the type of `x`."""
    fits = x.shape[-1:] == weight.shape
    if fits and gpu.fuses(x) and len(weight) <= WIDEST_FUSED:
        return _FusedRMSNorm.apply(x, weight, eps, dtype or x.dtype)
    if fits and library.reads(x, weight) and keeps_threads_busy(row_bands(x.numel() // len(weight), 16 * len(weight))):
        return _NativeRMSNorm.apply(x, weight, eps).to(dtype or x.dtype)
    return plain_rms_norm(x, weight, eps, dtype)


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
    wide = torch.promote_types(x.dtype, weight.dtype)
    return F.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(dtype or x.dtype)


class _NativeRMSNorm(torch.autograd.Function):
    """PyTorch has no fused one for CPUs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.eps, y = eps, x.new_empty(x.shape)
        ctx.save_for_backward(x, weight)
        _in_bands("norm_forward", weight, eps, x, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *backward_through(lambda x, w: plain_rms_norm(x, w, ctx.eps), (x, weight), grad), None
        grad_x = x.new_empty(x.shape)
        return grad_x, _in_bands("norm_backward", weight, ctx.eps, x, grad, grad_x), None


def _in_bands(name: str, weight: Tensor, eps: float, *tensors: Tensor) -> Tensor:
    """Returns the sum of what the bands add to a vector of zeros."""
    weight, *rows = (each.resolve_neg().contiguous().view(-1, len(weight)) for each in (weight, *tensors))

    def work(band: slice) -> Tensor:
        parts, total = [each[band] for each in rows], weight.new_zeros(weight.shape[1])
        library.call(name, *parts[0].shape, float(eps), weight, *parts, total)
        return total

    first, *others = run_shares(work, row_bands(len(rows[0]), 16 * weight.shape[1]))
    return sum(others, first)


class _FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.eps, y = eps, x.new_empty(x.shape, dtype=dtype)
        ctx.save_for_backward(x, weight)
        fused_norm(x.contiguous().view(-1, 1, len(weight)), weight, None, eps, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = backward_through(lambda x, w: plain_rms_norm(x, w, ctx.eps, grad.dtype), (x, weight), grad)
            return *grads, None, None
        grad_x, rows = x.new_empty(x.shape), x.contiguous().view(-1, 1, len(weight))
        return grad_x, fused_norm_backward(rows, weight, None, ctx.eps, grad, grad_x), None, None


def fused_norm(x: Tensor, weight: Tensor | None, rotary: Rotary | None, eps: float, out: Tensor) -> None:
    """Norms and rotates [T, heads, width], whose rows may lie apart. A `weight` covers one head or all."""
    from raymoe.ops.triton_rows import norm_kernel

    _launch(norm_kernel, 1, x, weight, rotary, eps, out)


def fused_norm_backward(
    x: Tensor, weight: Tensor | None, rotary: Rotary | None, eps: float, grad: Tensor, grad_x: Tensor
) -> Tensor | None:
    """Fills `grad_x`, which lies as `x` does, and returns the weight's gradient."""
    from raymoe.ops.triton_rows import norm_gradient_kernel

    rows = max(16, 2**14 // x.shape[1:].numel())  # for a program, which sums their part of that
    parts = None if weight is None else x.new_empty(-(-len(x) // rows), *x.shape[1:], dtype=torch.float32)
    _launch(norm_gradient_kernel, rows, x, weight, rotary, eps, grad.contiguous(), grad_x, parts)
    return None if parts is None or weight is None else parts.view(-1, len(weight)).sum(0)


def _launch(
    kernel: Any, rows: int, x: Tensor, weight: Tensor | None, rotary: Rotary | None, eps: float, *more: Tensor | None
) -> None:
    (tokens, heads, width), tables = x.shape, rotary or (None, None)
    down, across = (1 << (size - 1).bit_length() for size in (heads, width))
    per_head, weight = weight is None or len(weight) == width, None if weight is None else weight.contiguous()
    sizes = tokens, len(rotary.cos) if rotary else 1, eps, x.stride(0), heads, width, per_head, down, across, rows
    warps = min(max(down * across // 256, 1), 16)
    gpu.launch(kernel, -(-tokens // rows), x, weight, *tables, *more, *sizes, num_warps=warps)
