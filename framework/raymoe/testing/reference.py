"""The MoE layer and the decoder once more: slow, in fp64, on one process, and sharing no code with the real ones.

Weights and buffers are the whole model's, by the names that checkpoints use. Only a router of the user's own, which
cannot be written twice, lends its `logits` and `select`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.config import ModelConfig, MoEConfig


class ReferenceMoE(NamedTuple):
    y: Tensor
    aux_loss: Tensor  # summed over the real tokens
    load: list[int]
    dropped: int


def reference_moe(
    x: Tensor,
    padding: Tensor | None,
    weights: Mapping[str, Tensor],
    config: MoEConfig,
    capacity: int | None,
    own_router: nn.Module | None = None,
    noise: Tensor | None = None,
) -> ReferenceMoE:
    """One sequence at a time, with every expert run on every real token and then masked.

    It truncates as in training. `noise` [batch, length, experts] is added to the logits as it is.
    """
    weights, config = _in_fp64(weights), config.resolved()
    router, w_in, w_out = _within(weights, "router."), weights["experts.w_in"], weights["experts.w_out"]
    y = torch.zeros_like(x, dtype=torch.float64)
    aux_loss, load, dropped = y.new_zeros(()), [0] * config.experts, 0
    for row in range(len(x)):
        real = [place for place in range(x.shape[1]) if padding is None or not padding[row, place]]
        tokens = x[row, real].double()
        logits = tokens @ router["weight"].T if own_router is None else _lent(own_router, "logits", router, tokens)
        if noise is not None:
            logits = logits + noise[row, real]
        scores = logits.softmax(-1) if config.scores == "softmax" else 1 / (1 + (-logits).exp())
        steered = scores.detach().clone() + (router["balance_bias"] if config.bias_rate else 0)
        for values in steered:
            values[_shut_experts(values.tolist(), config)] = -torch.inf
        if own_router is None:
            chosen = [_best(values, config.top_k) for values in steered.tolist()]
        else:
            chosen = _lent(own_router, "select", router, steered).tolist()

        asked, granted = torch.zeros_like(scores), torch.zeros_like(scores)
        for expert in range(config.experts):
            queue = [token for token, experts in enumerate(chosen) if expert in experts]
            if config.truncate == "score":
                queue.sort(key=scores[:, expert].tolist().__getitem__, reverse=True)
            asked[queue, expert], granted[queue[:capacity], expert] = 1, 1
            load[expert] += len(queue)
            dropped += len(queue) - len(queue[:capacity])
        gates = scores * asked
        if config.top_k > 1 if config.renormalize is None else config.renormalize:
            gates = gates / gates.sum(-1, keepdim=True)
        for expert in range(config.experts):
            y[row, real] += (gates * granted)[:, expert, None] * _swiglu(tokens, w_in[expert], w_out[expert])
        if config.shared:
            y[row, real] += _swiglu(tokens, weights["shared.up.weight"], weights["shared.out.weight"])
        if real:
            share = router["balance_share"] if config.balance_over == "batch" else asked.mean(0) / config.top_k
            balance = config.experts * (share * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum()
            z_loss = logits.logsumexp(-1).square().mean()
            aux_loss = aux_loss + len(real) * (config.balance_weight * balance + config.z_weight * z_loss)
    return ReferenceMoE(y, aux_loss, load, dropped)


def _best(values: Sequence[float], count: int) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)[:count]


def _shut_experts(values: list[float], config: MoEConfig) -> list[int]:
    size, counted = config.experts // config.groups, config.group_scores
    if counted is None:
        counted = max(config.top_k // config.top_groups, 1)
    merits = [sum(sorted(values[first : first + size])[-counted:]) for first in range(0, config.experts, size)]
    open_groups = _best(merits, config.top_groups)
    return [expert for expert in range(config.experts) if expert // size not in open_groups]


def _lent(router: nn.Module, method: str, weights: Mapping[str, Tensor], argument: Tensor) -> Tensor:
    """One method of `router`, with these weights in place of its own."""
    with mock.patch.object(router, "forward", getattr(router, method)):
        return torch.func.functional_call(router, dict(weights), (argument,))


def reference_losses(
    weights: Mapping[str, Tensor],
    config: ModelConfig,
    inputs: Tensor,
    targets: Tensor,
    padding: Tensor,
    skipped_layers: Collection[int] = (),
    documents: Tensor | None = None,
    unscored: Tensor | None = None,
    own_router: nn.Module | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy of the scored targets, and the mean auxiliary loss of the real tokens. Nothing random."""
    weights = _in_fp64(weights)
    loss = aux_loss = weights["norm.weight"].new_zeros(())
    documents = torch.zeros_like(inputs) if documents is None else documents
    scored = ~padding if unscored is None else ~padding & ~unscored
    for ids, wanted, pads, document, counted in zip(inputs, targets, padding, documents, scored, strict=True):
        if pads.all():
            continue
        x1 = x2 = weights["embedding.weight"][ids[~pads]]
        for layer in range(config.layers):
            if layer in skipped_layers:
                continue
            x1 = x1 + _attention(x2, document[~pads], _within(weights, f"blocks.{layer}.attention."), config)
            update, more = _mlp(x1, _within(weights, f"blocks.{layer}.mlp."), config, own_router)
            aux_loss = aux_loss + more
            if config.stream == "coupled":
                x2 = x2 + update
            else:
                x1 = x2 = x1 + update
        x = _norm(x1 + x2 if config.stream == "coupled" else x1, weights["norm.weight"], config)
        head = weights["embedding.weight" if config.tie_embeddings else "head.weight"]
        loss = loss + F.cross_entropy(x[counted[~pads]] @ head.T, wanted[counted], reduction="sum")
    return loss / max(int(scored.sum()), 1), aux_loss / max(int((~padding).sum()), 1)


def _in_fp64(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.double() if weight.is_floating_point() else weight for name, weight in weights.items()}


def _within(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _swiglu(x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    gate, up = w_in.chunk(2)
    return (F.silu(x @ gate.T) * (x @ up.T)) @ w_out.T


def _norm(x: Tensor, weight: Tensor, config: ModelConfig) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() * weight


def _attention(x: Tensor, document: Tensor, weights: Mapping[str, Tensor], config: ModelConfig) -> Tensor:
    length, size, heads, shared = len(x), config.head_width, config.heads, config.key_value_heads
    projected = _norm(x, weights["norm.weight"], config) @ weights["qkv.weight"].T
    q, k, v = projected.split([heads * size, shared * size, shared * size], dim=-1)
    place = torch.arange(length, dtype=torch.float64)
    angles = place[:, None, None] / config.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float64) / size)

    def prepare(part: Tensor, name: str) -> Tensor:
        if config.qk_norm != "none":
            part = _norm(part.reshape(length, -1, len(weights[name])), weights[name], config)
        turned = torch.complex(*part.reshape(length, -1, size).chunk(2, dim=-1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], dim=-1)

    q, k, v = prepare(q, "q_norm.weight"), prepare(k, "k_norm.weight"), v.reshape(length, shared, size)
    k, v = (part.repeat_interleave(heads // shared, dim=1) for part in (k, v))
    hidden = (place > place[:, None]) | (document != document[:, None])
    scores = (torch.einsum("qhd,khd->hqk", q, k) / size**0.5).masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1) @ weights["out.weight"].T


def _mlp(
    x: Tensor, weights: Mapping[str, Tensor], config: ModelConfig, own_router: nn.Module | None
) -> tuple[Tensor, Tensor]:
    x = _norm(x, weights["norm.weight"], config)
    if "up.weight" in weights:
        return _swiglu(x, weights["up.weight"], weights["out.weight"]), x.new_zeros(())
    scale, skips, gate_loss = x.new_ones(len(x)), None, x.new_zeros(())
    if config.depth.skip:
        chance = (x @ weights["gate.weight"][0] + weights["gate.bias"]).sigmoid()
        scale, skips = 2 * chance, (chance < 0.5)[None]
        gate_loss = config.depth.loss_weight * (config.depth.skip - skips.double().mean()) * chance.sum()
    result = reference_moe(x[None], skips, _within(weights, "moe."), config.moe, config.capacity, own_router)
    return result.y[0] * scale[:, None], result.aux_loss + gate_loss
