"""Causal grouped-query attention, from the fused projection to the mixed values. csrc/attention.c is the kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import backward_through, library
from raymoe.ops.norm import rms_norm
from raymoe.ops.rotary import Rotary, rotate
from raymoe.ops.thread_pool import keeps_threads_busy, run_shares, split_jobs

QUERIES = 64  # in a block, as in attention.c


class Heads(NamedTuple):
    queries: int
    shared: int  # of keys, and of values
    width: int
    eps: float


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
    mask: Tensor | None = None,
    past: KeysAndValues | None = None,
) -> Tensor:
    """`plain_attend`, by the C kernel where that can run."""
    per_head = all(len(weight) == heads.width for weight in weights)
    if mask is None and past is None and per_head and (shares := _native_shares(qkv, *rotary, *weights)):
        return _NativeAttention.apply(heads, rotary, shares, qkv, *weights)
    return plain_attend(heads, rotary, qkv, *weights, mask=mask, past=past)


def plain_attend(
    heads: Heads,
    rotary: Rotary,
    qkv: Tensor,
    *weights: Tensor,
    mask: Tensor | None = None,
    past: KeysAndValues | None = None,
) -> Tensor:
    """[B, L, (queries + 2 * shared) * width] to [B, L, queries * width]. Each norm is as wide as its weight."""
    q, k, v = qkv.split([heads.queries * heads.width, heads.shared * heads.width, heads.shared * heads.width], dim=-1)
    if weights:
        q, k = (
            rms_norm(part.unflatten(-1, (-1, len(w))), w, heads.eps) for part, w in zip((q, k), weights, strict=True)
        )
    q, k, v = (part.flatten(2).unflatten(-1, (-1, heads.width)) for part in (q, k, v))  # [B, L, heads, width]
    q, k, v = (part.transpose(1, 2) for part in (rotate(q, rotary), rotate(k, rotary), v))
    causal = mask is None
    if past is not None:
        earlier, (k, v) = past.length, past.extend(k, v)
        causal = earlier == 0  # `is_causal` lines the first query up with the first key
        if earlier and q.shape[2] > 1:
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(earlier)
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=heads.queries != heads.shared)
    return mixed.transpose(1, 2).flatten(2)


def _native_shares(qkv: Tensor, *others: Tensor) -> list[list[int]] | None:
    """Each thread's sequences, or None where the C kernel cannot run or would be the slower one."""
    if torch.compiler.is_compiling() or not all(t.is_cpu and t.dtype == torch.float32 for t in (qkv, *others)):
        return None
    batch, length, features = qkv.shape
    shares = split_jobs([length] * batch, length * features, qkv.device)
    return shares if keeps_threads_busy(shares) and library.available() else None


class _NativeAttention(torch.autograd.Function):
    """Keeps only the projection, the result and each softmax's total. `weights` are the per-head norms', or none."""

    @staticmethod
    def forward(
        ctx: Any, heads: Heads, rotary: Rotary, shares: list[list[int]], qkv: Tensor, *weights: Tensor
    ) -> Tensor:
        batch, length, features = qkv.shape
        assert features == (heads.queries + 2 * heads.shared) * heads.width  # the C code trusts its pointers
        assert rotary.cos.shape == (length, 1, heads.width) and all(w.shape == (heads.width,) for w in weights)
        ctx.heads, ctx.rotary, ctx.shares = heads, rotary, shares
        mixed = qkv.new_empty(batch, length, heads.queries * heads.width)
        log_total = qkv.new_empty(batch, heads.queries, length)
        ctx.save_for_backward(qkv, mixed, log_total, *weights)

        def work(rows: list[int]) -> None:
            call = _caller("attention_forward", ctx, qkv, mixed, log_total, *weights)
            for row in rows:
                call(row)

        run_shares(work, shares)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, _, _, *weights = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain = functools.partial(plain_attend, ctx.heads, ctx.rotary)
            return None, None, None, *backward_through(plain, (qkv, *weights), grad)
        grad, grad_qkv = grad.resolve_neg().contiguous(), qkv.new_empty(qkv.shape)

        def work(rows: list[int]) -> Tensor:
            call = _caller("attention_backward", ctx, *saved)
            grad_weights = qkv.new_zeros(len(rows), 2, ctx.heads.width)
            for row, of_row in zip(rows, grad_weights, strict=True):
                call(row, grad[row], grad_qkv[row], of_row)
            return grad_weights.sum(0)

        grad_weights = functools.reduce(Tensor.add_, run_shares(work, ctx.shares))
        return None, None, None, grad_qkv, *grad_weights[: len(weights)]


def _caller(
    name: str, ctx: Any, qkv: Tensor, mixed: Tensor, log_total: Tensor, *weights: Tensor
) -> Callable[..., None]:
    length, (queries, shared, width, eps) = qkv.shape[1], ctx.heads
    scratch = qkv.new_zeros(length * (4 * width + 2 * QUERIES))
    norms = [weight.contiguous() for weight in weights] if weights else (None, None)
    constants = length, queries, shared, width, float(eps), *ctx.rotary, *norms
    return lambda row, *more: library.call(
        name, *constants, qkv[row].contiguous(), mixed[row], log_total[row], scratch, *more
    )
