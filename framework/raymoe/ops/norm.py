"""RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.ops import backward_through


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling():
        return plain_rms_norm(x, weight, eps)
    return _CpuRMSNorm.apply(x.to(torch.promote_types(x.dtype, weight.dtype)), weight, eps).to(x.dtype)


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(torch.promote_types(x.dtype, weight.dtype)), weight.shape, weight, eps).to(x.dtype)


class _CpuRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMSNorm for CPUs. LayerNorm's backward serves, once its mean term is put back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.eps = eps
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *backward_through(lambda x, w: plain_rms_norm(x, w, ctx.eps), (x, weight), grad), None
        grad, scale = grad.contiguous(), scale.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        mean_term = torch.mv(grad.view(-1, len(weight)), weight).view_as(scale).mul_(scale).div_(len(weight))
        return grad_x.add_(mean_term), grad_weight, None
