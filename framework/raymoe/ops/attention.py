"""Our decoder's attention, from the fused projection to the mixed values: QK-norm, rotary positions, and mixing."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import backward_through, gpu
from raymoe.ops.mixing import Documents, Native, NativeMixing, mix, native_shares, plain_mix
from raymoe.ops.norm import WIDEST_FUSED, fused_norm, fused_norm_backward, rms_norm
from raymoe.ops.rotary import Rotary, rotate


class Heads(NamedTuple):
    queries: int
    shared: int  # of keys, and of values
    width: int
    eps: float

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """[B, L, (queries + 2 * shared) * width] to three views of [B, L, heads, width]."""
        return qkv.unflatten(-1, (-1, self.width)).split([self.queries, self.shared, self.shared], dim=-2)


@dataclass
class KeysAndValues:
    """One layer's, in room that is made once for all `model.seq_len` positions."""

    positions: int
    length: int = 0
    room: Tensor | None = None  # [2, B, kv_heads, positions, head_dim], in the type that autocast gives values

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [B, kv_heads, L, head_dim] more, and returns views of all so far."""
        if self.room is None:
            self.room = values.new_empty(2, *values.shape[:2], self.positions, values.shape[3])
        start, self.length = self.length, self.length + keys.shape[2]
        self.room[0, :, :, start : self.length] = keys
        self.room[1, :, :, start : self.length] = values
        return self.room[0, :, :, : self.length], self.room[1, :, :, : self.length]


def attend(
    heads: Heads,
    rotary: Rotary,
    qkv: Tensor,
    *weights: Tensor,
    documents: Documents | None = None,
    past: KeysAndValues | None = None,
) -> Tensor:
    """To [B, L, queries * width]. Each norm is as wide as its weight."""
    if past is not None:
        return _after(past, *prepare(heads, rotary, qkv, *weights)).flatten(2)
    if all(len(weight) == heads.width for weight in weights) and (shares := native_shares(qkv, *rotary, *weights)):
        plain, eps = functools.partial(plain_attend, heads, rotary, documents=documents), heads.eps if weights else None
        call = Native(heads.split, plain, shares, documents, rotary=rotary, eps=eps)
        return NativeMixing.apply(call, qkv, *weights).flatten(2)
    # The documents differ with each batch, and would be compiled anew.
    mixing = torch.compiler.disable(mix) if documents and torch.compiler.is_compiling() else mix
    return mixing(*prepare(heads, rotary, qkv, *weights), documents).flatten(2)


def plain_attend(
    heads: Heads, rotary: Rotary, qkv: Tensor, *weights: Tensor, documents: Documents | None = None
) -> Tensor:
    return plain_mix(*plain_prepare(heads, rotary, qkv, *weights), documents).flatten(2)


def prepare(heads: Heads, rotary: Rotary, qkv: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The normed and rotated queries and keys, and the values."""
    if gpu.fuses(qkv) and heads.queries * heads.width <= WIDEST_FUSED:
        return _FusedPreparation.apply(heads, rotary, qkv.contiguous(), *weights)
    return plain_prepare(heads, rotary, qkv, *weights)


def plain_prepare(heads: Heads, rotary: Rotary, qkv: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = heads.split(qkv)
    if weights:
        q, k = (
            rms_norm(part.flatten(2).unflatten(-1, (-1, len(w))), w, heads.eps).view(part.shape)
            for part, w in zip((q, k), weights, strict=True)
        )
    return rotate(q, rotary), rotate(k, rotary), v


def _after(past: KeysAndValues, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    earlier, (k, v), mask = past.length, past.extend(k.transpose(1, 2), v.transpose(1, 2)), None
    if earlier and q.shape[1] > 1:  # `is_causal` lines the first query up with the first key
        mask = torch.ones(q.shape[1], k.shape[2], dtype=torch.bool, device=q.device).tril(earlier)
    options = {"is_causal": earlier == 0, "enable_gqa": q.shape[2] != k.shape[1]}
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, **options).transpose(1, 2)


class _FusedPreparation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Heads, rotary: Rotary, qkv: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.heads, ctx.rotary = heads, rotary
        ctx.save_for_backward(qkv, *weights)
        *raw, v = heads.split(qkv)
        results = [part.new_empty(part.shape) for part in raw]
        for part, weight, out in zip(raw, weights or (None, None), results, strict=True):
            fused_norm(part.flatten(0, 1), weight, rotary, heads.eps, out)
        return *results, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        heads, (qkv, *weights) = ctx.heads, ctx.saved_tensors
        if torch.is_grad_enabled():

            def joined(*given: Tensor) -> Tensor:
                return torch.cat(plain_prepare(heads, ctx.rotary, *given), dim=2)

            return None, None, *backward_through(joined, (qkv, *weights), torch.cat(grads, dim=2))
        grad_qkv = torch.empty_like(qkv)
        raw, into = (heads.split(each.flatten(0, 1)) for each in (qkv, grad_qkv))
        into[2].copy_(grads[2].flatten(0, 1))
        grad_weights = [
            fused_norm_backward(raw[at], weight, ctx.rotary, heads.eps, grads[at], into[at])
            for at, weight in enumerate(weights or (None, None))
        ]
        return None, None, grad_qkv, *grad_weights[: len(weights)]
