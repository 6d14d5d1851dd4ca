"""Causal softmax attention over packed documents, in which no kernel builds a mask across them.

Tensors are [B, L, heads, width], and keys and values may have fewer heads. csrc/attention.c is the CPU's kernel.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.ops import backward_through, gpu, library
from raymoe.ops.linear import compute_type
from raymoe.ops.rotary import Rotary
from raymoe.ops.thread_pool import keeps_threads_busy, run_shares, split_jobs

QUERIES = 64  # in a block, as in attention.c


class Documents:
    """The runs of equal numbers in the rows of [B, L]. They are known on the host, so no GPU is asked for them."""

    def __init__(self, numbers: Tensor) -> None:
        numbers, places = gpu.on_host(numbers), torch.arange(numbers.shape[1], device="cpu")
        starts = (numbers != numbers.roll(1, dims=1)) | (places == 0)
        self.first = torch.where(starts, places, 0).cummax(1).values  # [B, L]: where each token's document starts
        self._bounds = F.pad(starts.flatten(), (0, 1), value=True).nonzero().squeeze(1).int()
        self.lengths: list[int] = self._bounds.diff().tolist()
        self._moved: dict[torch.device, Tensor] = {}

    def bounds(self, device: torch.device) -> Tensor:
        if device not in self._moved:
            self._moved[device] = gpu.to_device(self._bounds, device)
        return self._moved[device]


class Rules(NamedTuple):
    """How published models vary it."""

    scale: float | None = None  # of the scores, in place of one over the root of the width
    window: int | None = None  # a query sees this many keys, its own included
    sinks: Tensor | None = None  # [heads]: a score that takes its share of each softmax, and adds no value
    softcap: float | None = None
    dropout: float = 0.0


PLAIN = Rules()


def mix(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None = None, rules: Rules = PLAIN) -> Tensor:
    """`plain_mix`, by a faster kernel where one can run."""
    (width, kept), dtype = (q.shape[3], v.shape[3]), compute_type(q)
    rules = rules._replace(window=None) if rules.window and rules.window >= q.shape[1] else rules
    if rules.sinks is None and not (rules.softcap or rules.dropout or kept > width):
        flash = gpu.generation(q.device) >= 8 and dtype.itemsize == 2 and width % 8 == 0 and width <= 256
        if (flash and (documents or rules.window)) or (shares := native_shares(q, k, v)):
            v = v if kept == width else F.pad(v, (0, width - kept))
            if flash:
                mixed = _variable_length(q.to(dtype), k.to(dtype), v.to(dtype), documents, rules)
            else:
                plain = functools.partial(plain_mix, documents=documents, rules=rules)
                mixed = NativeMixing.apply(
                    Native(lambda *all_three: all_three, plain, shares, documents, rules), q, k, v
                )
            return mixed if kept == width else mixed[..., :kept]
    return plain_mix(q, k, v, documents, rules)


def plain_mix(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None = None, rules: Rules = PLAIN) -> Tensor:
    """One document at a time."""
    if documents is not None and len(documents.lengths) > len(q):
        parts = zip(*(each.flatten(0, 1)[None].split(documents.lengths, dim=1) for each in (q, k, v)), strict=True)
        return torch.cat([plain_mix(q, k, v, None, rules) for q, k, v in parts], dim=1).view(*q.shape[:3], -1)
    length, window = q.shape[1], rules.window or q.shape[1]
    first = _softmax_mix(q[:, :window], k[:, :window], v[:, :window], None, rules)
    if length <= window:
        return first
    # Each further run of `window` queries sees only its own keys and those of the run before.
    q, k, v = (F.pad(each, (0, 0, 0, 0, 0, -length % window)).unflatten(1, (-1, window)) for each in (q, k, v))
    k, v = (torch.cat([each[:, :-1], each[:, 1:]], dim=2).flatten(0, 1) for each in (k, v))
    seen = torch.ones(window, 2 * window, dtype=torch.bool, device=q.device).tril(window).triu(1)
    rest = _softmax_mix(q[:, 1:].flatten(0, 1), k, v, seen, rules).unflatten(0, (len(q), -1)).flatten(1, 2)
    return torch.cat([first, rest[:, : length - window]], dim=1)


def _softmax_mix(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, rules: Rules) -> Tensor:
    """Causal, or as `seen` [queries, keys] says. Only a soft cap makes it hold the scores."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    (batch, heads, length, width), kept = q.shape, v.shape[3]
    scale = rules.scale or width**-0.5
    # On a GPU, only the flash kernel takes fewer keys than queries, and the others would give way to the slowest.
    if heads != k.shape[1] and (seen is not None or rules.softcap or (q.is_cuda and compute_type(q).itemsize > 2)):
        k, v = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (k, v))
    sinks = None if rules.sinks is None else rules.sinks.view(1, -1, 1, 1).expand(batch, -1, length, 1)
    if rules.softcap:
        seen = torch.ones(length, length, dtype=torch.bool, device=q.device).tril() if seen is None else seen
        scores = (rules.softcap * (q @ k.mT * (scale / rules.softcap)).tanh()).masked_fill(~seen, -torch.inf)
        scores = scores if sinks is None else torch.cat([scores, sinks], dim=-1)
        shares = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : k.shape[2]]
        return (F.dropout(shares, rules.dropout).to(v.dtype) @ v).transpose(1, 2)
    if sinks is not None:  # a first key with no value, which meets only a further feature. Kernels want them in eights
        q = F.pad(torch.cat([q, (sinks / scale).to(q.dtype)], dim=3), (0, 7, int(seen is None), 0))
        k, v = (F.pad(each, (0, 8, 1, 0)) for each in (k, v))
        k[:, :, 0, width] = 1
        seen = None if seen is None else F.pad(seen, (1, 0), value=True)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": heads != k.shape[1]}
    mixed = F.scaled_dot_product_attention(q, k, v, seen, rules.dropout, seen is None, **options)
    return (mixed if sinks is None else mixed[:, :, -length:, :kept]).transpose(1, 2)


def _variable_length(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, rules: Rules) -> Tensor:
    from torch.nn.attention import varlen

    documents = documents or Documents(torch.zeros(q.shape[:2], device="cpu"))
    bounds, longest = documents.bounds(q.device), max(documents.lengths)
    options: dict[str, Any] = {"scale": rules.scale, "window_size": ((rules.window or 0) - 1, 0)}
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:  # torch 2.11 does it unasked
        options["enable_gqa"] = True
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return varlen.varlen_attn(*packed, bounds, bounds, longest, longest, **options).view(q.shape)  # type: ignore[union-attr]


def native_shares(first: Tensor, *others: Tensor) -> list[list[int]]:
    """Each thread's sequences, or none where the C kernel cannot run or would be the slower one."""
    if not library.reads(first, *others):
        return []
    shares = split_jobs([first.shape[1]] * len(first), first.shape[1:].numel(), first.device)
    return shares if keeps_threads_busy(shares) else []


class Native(NamedTuple):
    """A call of the C kernel. Its tensors are those that `split` makes q, k and v of, and then any norms' weights."""

    split: Callable[..., Sequence[Tensor]]
    plain: Callable[..., Tensor]
    shares: list[list[int]]
    documents: Documents | None
    rules: Rules = PLAIN
    rotary: Rotary | None = None
    eps: float | None = None  # if there are norms


class NativeMixing(torch.autograd.Function):
    """Keeps only its inputs, the result and each softmax's total."""

    @staticmethod
    def forward(ctx: Any, call: Native, *tensors: Tensor) -> Tensor:
        batch, length, heads, width = call.split(*tensors[: -2 if call.eps else None])[0].shape
        mixed, log_total = tensors[0].new_empty(batch, length, heads, width), tensors[0].new_empty(batch, heads, length)
        ctx.call = call
        ctx.save_for_backward(mixed, log_total, *tensors)

        def work(rows: list[int]) -> None:
            run = _runner("attention_forward", call, mixed, log_total, *tensors)
            for row in rows:
                run(row)

        run_shares(work, call.shares)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, (mixed, _, *tensors) = ctx.call, (saved := ctx.saved_tensors)
        if torch.is_grad_enabled():
            return None, *backward_through(lambda *given: call.plain(*given).reshape(grad.shape), tensors, grad)
        grad = grad.resolve_neg().contiguous()
        grads = [each.new_empty(each.shape) for each in tensors[: -2 if call.eps else None]]
        parts = call.split(*grads)

        def work(rows: list[int]) -> Tensor:
            run = _runner("attention_backward", call, *saved)
            grad_weights = grad.new_zeros(len(rows), 2, mixed.shape[3])
            for row, of_row in zip(rows, grad_weights, strict=True):
                run(row, grad[row], *_strided(parts, row), of_row)
            return grad_weights.sum(0)

        grad_weights = functools.reduce(Tensor.add_, run_shares(work, call.shares))
        return None, *grads, *(grad_weights if call.eps else ())


def _runner(name: str, call: Native, mixed: Tensor, log_total: Tensor, *tensors: Tensor) -> Callable[..., None]:
    tensors = tuple(each.resolve_neg() if each.stride(-1) == 1 else each.contiguous() for each in tensors)
    (batch, length, heads, width), norms = mixed.shape, tensors[-2:] if call.eps else (None, None)
    _, k, v = parts = call.split(*tensors[: -2 if call.eps else None])
    earliest = call.documents.first if call.documents else None
    if call.rules.window:
        sliding = torch.arange(1 - call.rules.window, length + 1 - call.rules.window, device="cpu").clamp(min=0)
        earliest = sliding.expand(batch, -1) if earliest is None else torch.maximum(earliest, sliding)
    # The C code trusts its pointers.
    assert k.shape == v.shape == (batch, length, k.shape[2], width) and heads % k.shape[2] == 0
    assert earliest is None or earliest.shape == (batch, length)
    assert call.rotary is None or call.rotary.cos.shape == (length, 1, width)
    sizes = length, heads, k.shape[2], width, float(call.rules.scale or width**-0.5), float(call.eps or 0)
    constants = *sizes, *(call.rotary or (None, None)), *norms
    scratch = mixed.new_zeros(length * (4 * width + 2 * QUERIES))

    def run(row: int, *more: Any) -> None:
        own = None if earliest is None else earliest[row], *_strided(parts, row), mixed[row], log_total[row]
        library.call(name, *constants, *own, scratch, *more)

    return run


def _strided(parts: Sequence[Tensor], row: int) -> list[Any]:
    return [each for part in parts for each in (part[row], *part.stride()[1:3])]
