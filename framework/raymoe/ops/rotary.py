"""Rotary positions (Su et al., 2021). Feature i pairs with feature i + head_dim / 2, as in Hugging Face weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    cos: Tensor  # [L, 1, head_dim]
    sin: Tensor  # [L, 1, head_dim / 2]


def rotary_tables(length: int, head_dim: int, theta: float, like: Tensor) -> Rotary:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64, device=like.device) / head_dim
    angles = torch.arange(length, dtype=torch.float64, device=like.device)[:, None, None] * theta**-exponents
    return Rotary(angles.cos().to(like.dtype).repeat(1, 1, 2), angles.sin().to(like.dtype))


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """Turns [B, L, heads, head_dim] by each position's angles."""
    return plain_rotate(x, rotary) if torch.compiler.is_compiling() else _Rotate.apply(x, rotary.cos, rotary.sin, 1)


def plain_rotate(x: Tensor, rotary: Rotary) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * rotary.cos + torch.cat([-second * rotary.sin, first * rotary.sin], dim=-1)).to(x.dtype)


class _Rotate(torch.autograd.Function):
    """Three passes and nothing saved of x, since the gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.tables, ctx.direction = (cos, sin), direction
        turned, half = x * cos, sin.shape[-1]
        turned[..., :half].addcmul_(x[..., half:], sin, value=-direction)
        turned[..., half:].addcmul_(x[..., :half], sin, value=direction)
        return turned.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.tables, -ctx.direction), None, None, None
