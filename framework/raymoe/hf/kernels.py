"""Our attention and our norm in a family's code, wherever a probe finds that they compute the same."""

import functools
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from raymoe.config import ConfigError
from raymoe.ops.linear import input_type
from raymoe.ops.mixing import Documents, Rules, mix
from raymoe.ops.norm import plain_rms_norm, rms_norm
from raymoe.parallel.context import ContextSplit

ATTENTION = "raymoe"  # `transformers` builds no mask for a name that it has no mask function for
_HARMLESS = ("position_ids", "cache_position")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    raymoe_documents: Documents | None = None,
    raymoe_context: ContextSplit | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, each in others.items() if isinstance(each, Tensor) and name not in _HARMLESS]
    if attention_mask is not None or unknown or query.shape[2] != key.shape[2]:
        raise ConfigError(f"{type(module).__name__} gives its attention {[*unknown, 'a mask'][0]}, which ours lacks.")
    rules = Rules(scaling, sliding_window, s_aux, softcap, dropout)
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    if raymoe_context is None:
        return mix(q, k, v, raymoe_documents, rules).contiguous(), None
    return _mix_own_heads(raymoe_context, q, k, v, raymoe_documents, rules), None


def _mix_own_heads(
    context: ContextSplit, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, rules: Rules
) -> Tensor:
    shared, widths = context.key_heads(q.shape[2], k.shape[2]), [each.shape[3] for each in (q, k, v)]
    sizes = [heads * width for heads, width in zip((q.shape[2] // context.size, shared, shared), widths, strict=True)]
    parts = context.to_heads(*(each.to(input_type(v)) for each in (q, k, v))).split(sizes, dim=2)
    q, k, v = (part.unflatten(2, (-1, width)) for part, width in zip(parts, widths, strict=True))
    rules = rules if rules.sinks is None else rules._replace(sinks=context.own(rules.sinks))
    return context.to_positions(mix(q, k, v, documents, rules).flatten(2)).unflatten(2, (-1, widths[2]))


transformers.AttentionInterface.register(ATTENTION, attention)


def use_our_norms(block: nn.Module) -> None:
    for module in block.modules():
        weights = dict(module.named_parameters())
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not ("RMSNorm" in type(module).__name__ and [*weights] == ["weight"] and isinstance(eps, float)):
            continue
        if "forward" not in vars(module) and (offset := _offset(module, weights["weight"].shape, eps)) is not None:
            module.forward = functools.partial(_normed, module, offset, eps)


def _normed(module: Any, offset: float, eps: float, x: Tensor) -> Tensor:
    return rms_norm(
        x, module.weight.to(torch.promote_types(x.dtype, torch.float32)) + offset if offset else module.weight, eps
    )


@torch.no_grad()
def _offset(module: nn.Module, shape: torch.Size, eps: float) -> float | None:
    """What it adds to its weight, 0 or 1, if it is otherwise a plain RMSNorm."""
    if len(shape) != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    values = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    weight, x = values[0], torch.stack([values[1] + 1, values[2] * eps**0.5])[None]
    try:
        theirs = torch.func.functional_call(module, {"weight": weight}, (x,))
    except (RuntimeError, ValueError):  # it wants another shape
        return None
    ours = {offset: plain_rms_norm(x, weight + offset, eps) for offset in (0.0, 1.0)}
    return next(
        (each for each, y in ours.items() if y.shape == theirs.shape and torch.allclose(y, theirs, atol=1e-5)), None
    )
