"""Our language model: embed, blocks of attention and a MoE or a dense MLP, norm, head."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from raymoe.autodiff.branching import cond
from raymoe.autodiff.recompute import stateless
from raymoe.autodiff.reversible import rev_block
from raymoe.config import DepthConfig, ModelConfig
from raymoe.config.seeds import derive_seed
from raymoe.model.interface import ModelOutput
from raymoe.moe.layer import AuxLoss, MoE
from raymoe.moe.router import Decision, precise_linear, sequence_counts
from raymoe.ops.attention import Heads, KeysAndValues, attend
from raymoe.ops.gpu import on_host, to_device
from raymoe.ops.linear import Linear, compute_type, input_type
from raymoe.ops.mixing import Documents
from raymoe.ops.norm import RMSNorm
from raymoe.ops.rotary import Rotary, rotary_tables
from raymoe.parallel.context import ContextSplit


@dataclass
class LayerCache:
    attention: KeysAndValues
    requests: Tensor | None = None  # [B, E] so far, which count against capacity


class Cache:
    """What the decoder remembers of the positions so far, so that generation computes each only once."""

    def __init__(self, layers: int, rotary: Rotary) -> None:
        self.rotary = rotary
        self.layers = [LayerCache(KeysAndValues(len(rotary.cos))) for _ in range(layers)]

    def __len__(self) -> int:
        return self.layers[0].attention.length

    def next_rotary(self, count: int) -> Rotary:
        start, room = len(self), len(self.rotary.cos)
        if start + count > room:
            raise ValueError(f"The cache holds {start} of model.seq_len={room} positions, so {count} more do not fit.")
        return Rotary(*(table[start : start + count] for table in self.rotary))

    def clear(self) -> None:
        for layer in self.layers:
            layer.attention.length, layer.requests = 0, None


class ForwardContext(NamedTuple):
    """What a block needs besides the stream."""

    rotary: Rotary
    padding: Tensor | None = None  # [B, L]
    documents: Documents | None = None
    cache: LayerCache | None = None


class Attention(nn.Module):
    context: ContextSplit | None = None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = Heads(config.heads, config.key_value_heads, config.head_width, config.norm_eps)
        self.qk_norm, self.dropout = config.qk_norm, config.dropout
        queries, keys = config.heads * config.head_width, config.key_value_heads * config.head_width
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.qkv = Linear(config.width, queries, keys, keys)
        if self.qk_norm != "none":
            self.q_norm = RMSNorm(queries if self.qk_norm == "full" else config.head_width, config.norm_eps)
            self.k_norm = RMSNorm(keys if self.qk_norm == "full" else config.head_width, config.norm_eps)
        self.out = Linear(queries, config.width)

    @stateless
    def forward(
        self, x: Tensor, rotary: Rotary, documents: Documents | None = None, past: KeysAndValues | None = None
    ) -> Tensor:
        """Pads must come after the real tokens of their row. Causality then hides them, with no mask."""
        weights: tuple[Tensor, ...] = () if self.qk_norm == "none" else (self.q_norm.weight, self.k_norm.weight)
        qkv = self.qkv(self.norm(x, input_type(x)))
        if self.context is None:
            mixed = attend(self.heads, rotary, qkv, *weights, documents=documents, past=past)
        else:
            heads, qkv, weights = self._own_heads(self.context, qkv, weights)
            mixed = self.context.to_positions(attend(heads, rotary, qkv, *weights, documents=documents))
        return F.dropout(self.out(mixed), self.dropout, self.training)

    def _own_heads(
        self, context: ContextSplit, qkv: Tensor, weights: tuple[Tensor, ...]
    ) -> tuple[Heads, Tensor, tuple[Tensor, ...]]:
        """They travel raw, so that backward keeps no second copy. Only a norm over all heads must come first."""
        heads, (q, k, v) = self.heads, self.heads.split(qkv)
        if self.qk_norm == "full":
            q, k, weights = self.q_norm(q.flatten(2)).view(q.shape), self.k_norm(k.flatten(2)).view(k.shape), ()
        shared = context.key_heads(heads.queries, heads.shared)
        return heads._replace(queries=heads.queries // context.size, shared=shared), context.to_heads(q, k, v), weights


class DenseBranch(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.up = Linear(config.width, config.mlp_hidden, config.mlp_hidden)  # the gate, and the up
        self.out = Linear(config.mlp_hidden, config.width)

    @stateless
    def forward(self, x: Tensor) -> Tensor:
        a, b = self.up(self.norm(x, input_type(x))).chunk(2, dim=-1)
        return F.dropout(self.out(F.silu(a) * b), self.dropout, self.training)


class DepthGate(nn.Module):
    """Mixture of depths (Raposo et al., 2024), with a gate that looks at one token alone and so is causal."""

    context: ContextSplit | None = None

    def __init__(self, width: int, config: DepthConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(1, width))
        self.bias = nn.Parameter(torch.zeros(1))
        self.choose, self.aux_loss = Decision(), AuxLoss()

    def forward(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """[B, L], true at pads and at tokens that skip; and a [B, L, 1] scale, by which the task teaches the gate."""
        logits = precise_linear(x, self.weight).squeeze(-1) + self.bias
        real = torch.ones_like(logits, dtype=torch.bool) if padding is None else ~padding
        skips = self.choose(logits.detach() < 0) & real
        chance = logits.sigmoid()
        # Like the balancing loss: a count sets the direction, for each sequence, and the scores carry the gradient.
        skipping, tokens = sequence_counts(torch.stack([skips, real], 1).sum(2), self.context)[0].split(1, dim=1)
        share = skipping.to(chance.dtype) / tokens.clamp(min=1)
        self.aux_loss(self.config.loss_weight * ((self.config.skip - share) * chance * real).sum())
        return skips | ~real, 2 * chance[..., None]


class MoEBranch(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.gate = DepthGate(config.width, config.depth) if config.depth.skip else None
        self.moe = MoE.from_config(config.width, config.moe, config.capacity, seed=0)

    @stateless
    def forward(self, x: Tensor, padding: Tensor | None = None, cache: LayerCache | None = None) -> Tensor:
        x = self.norm(x)
        if self.gate is None:
            y = self._run(x, padding, cache)
        else:
            skipped, scale = self.gate(x, padding)
            y = scale * cond(
                ~skipped.all(),
                lambda: self._run(x, skipped, cache),
                lambda: torch.zeros_like(x, dtype=compute_type(x)),
                check=False,
                group=self.moe.collective_group,
            )
        return F.dropout(y, self.dropout, self.training)

    def _run(self, x: Tensor, padding: Tensor | None, cache: LayerCache | None) -> Tensor:
        taken = cache.requests if cache else None
        y, _, stats = self.moe(x, padding, taken=taken)
        if cache and self.moe.capacity:
            cache.requests = stats.requests if taken is None else taken + stats.requests
        return y


class Block(nn.Module):
    branches = "attention", "mlp"

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.attention = Attention(config)
        self.mlp = DenseBranch(config) if layer < config.dense_layers else MoEBranch(config)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = x + self.attend(x, context)
        return x + self.feed_forward(x, context)

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        with record_function("raymoe.attention"):
            return self.attention(x, context.rotary, context.documents, context.cache and context.cache.attention)

    def feed_forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        with record_function("raymoe.mlp"):
            return self.mlp(x) if isinstance(self.mlp, DenseBranch) else self.mlp(x, context.padding, context.cache)


class Decoder(nn.Module):
    """Built on the meta device, which holds no weights. `materialize` draws them."""

    context: ContextSplit | None = None

    def __init__(self, config: ModelConfig, seed: int) -> None:
        super().__init__()
        self.config, self.seed = config, seed
        with torch.device("meta"):
            self.embedding = nn.Linear(config.width, config.vocab, bias=False)  # its rows are looked up
            self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
            self.norm = RMSNorm(config.width, config.norm_eps)
            self.head = None if config.tie_embeddings else nn.Linear(config.width, config.vocab, bias=False)

    def forward(
        self, inputs: Tensor, padding: Tensor | None = None, documents: Tensor | None = None, step: int | None = None
    ) -> ModelOutput:
        """`inputs` are [B, L] ids, and `padding` is true at pads. Only a `step` drops layers.

        An input attends only to the run of its own number in `documents`. Under a `context`, only those are whole.
        """
        order, numbers = None, None if documents is None else on_host(documents)
        if padding is not None and ((pads := on_host(padding).bool())[:, :-1] > pads[:, 1:]).any():
            pads, order = pads.sort(dim=1, stable=True)  # real tokens first, so that attention needs no mask
            numbers = None if numbers is None else numbers.gather(1, order)
            padding, order = to_device(pads, inputs.device), to_device(order, inputs.device)
            inputs = inputs.gather(1, order)
        inputs = inputs if padding is None else inputs.masked_fill(padding.bool(), 0)
        x = F.embedding(inputs, self.embedding.weight)
        length = x.shape[1] * (self.context.size if self.context else 1)
        rotary = rotary_tables(length, self.config.head_width, self.config.rope_theta, x)
        # Rotary positions are relative, so they need not start again with each document.
        context = ForwardContext(rotary, padding, None if numbers is None else Documents(numbers))
        x = self._through(x, {block: context for block in self._blocks if self.runs(block.layer, step)})
        x = x if padding is None else x.masked_fill(padding.bool()[..., None], 0)
        x = x if order is None else x.take_along_dim(order.argsort(dim=1)[..., None], dim=1)
        return ModelOutput(x, self.head or self.embedding)

    def _through(self, x: Tensor, blocks: dict[Block, ForwardContext]) -> Tensor:
        if self.config.stream == "single":
            for block, context in blocks.items():
                x = block(x, context)
            return self.norm(x)
        fs, gs = (
            [stateless(functools.partial(branch, block, context=context)) for block, context in blocks.items()]
            for branch in (Block.attend, Block.feed_forward)
        )
        y1, y2 = rev_block(x, x, fs, gs, len(blocks), is_training=self.config.memory == "reversible")
        return self.norm(y1 + y2)

    @property
    def ends(self) -> tuple[nn.Module, nn.Module]:
        return self.embedding, self.head or self.embedding

    @property
    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def runs(self, layer: int, step: int | None) -> bool:
        """Layer drop, decided by (seed, step, layer) alone so that all workers and micro-batches agree."""
        return step is None or derive_seed(self.seed, "layer drop", step, layer) / 2**63 >= self.config.layer_drop

    def unused_parameters(self, step: int) -> set[Tensor]:
        return {each for block in self._blocks if not self.runs(block.layer, step) for each in block.parameters()}

    def new_cache(self, positions: int | None = None) -> Cache:
        config, like = self.config, self.embedding.weight
        return Cache(
            config.layers, rotary_tables(positions or config.seq_len, config.head_width, config.rope_theta, like)
        )

    @torch.no_grad()
    def next_logits(self, inputs: Tensor, cache: Cache) -> Tensor:
        """[B, vocab] for the token after the [B, L] `inputs`, which follow those in `cache` and are added to it."""
        rotary = cache.next_rotary(inputs.shape[1])
        contexts = {block: ForwardContext(rotary, cache=cache.layers[block.layer]) for block in self._blocks}
        x = self._through(F.embedding(inputs, self.embedding.weight), contexts)
        return F.linear(x[:, -1], (self.head or self.embedding).weight)
