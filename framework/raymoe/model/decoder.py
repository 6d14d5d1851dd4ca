"""The language model: embed, blocks, norm, and the loss."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from raymoe.autodiff.branching import cond
from raymoe.autodiff.reversible import rev_block
from raymoe.config import ModelConfig, ParallelConfig
from raymoe.config.seeds import derive_seed
from raymoe.model.block import Block, Pass
from raymoe.model.cache import Cache
from raymoe.model.initial import initialize
from raymoe.moe.layer import MoEStats
from raymoe.moe.padding import PadRemover
from raymoe.ops.loss import summed_cross_entropy
from raymoe.ops.norm import RMSNorm
from raymoe.ops.rotary import rotary_tables
from raymoe.parallel.mesh import Layout


class Output(NamedTuple):
    """Losses are sums over the real tokens, to be divided once by the count of the global batch."""

    loss: Tensor | None  # cross-entropy, when targets are given
    logits: Tensor | None  # [B, L, vocab], when they are not
    aux_loss: Tensor
    stats: dict[int, MoEStats]  # by layer, for the MoE blocks that ran


class Decoder(nn.Module):
    """Built on the meta device, which holds no weights. `materialize` draws them."""

    def __init__(
        self, config: ModelConfig, seed: int, layout: Layout | None = None, parallel: ParallelConfig | None = None
    ) -> None:
        super().__init__()
        self.config, self.seed = config, seed
        parallel, expert_group, vote_group = parallel or ParallelConfig(), None, None
        if layout:  # all that share a collective inside a MoE must agree to skip it, and FSDP's span the replicas
            expert_group = layout.expert_group
            vote_group = layout.world_group if parallel.shard else expert_group
        with torch.device("meta"):
            self.embedding = nn.Linear(config.width, config.vocab, bias=False)  # its rows are looked up
            self.blocks = nn.ModuleList(
                Block(config, layer, expert_group, vote_group, parallel.overlap) for layer in range(config.layers)
            )
            self.norm = RMSNorm(config.width, config.norm_eps)
            self.head = None if config.tie_embeddings else nn.Linear(config.width, config.vocab, bias=False)

    def materialize(
        self, device: torch.device, dtype: torch.dtype, after_block: Callable[[nn.Module], None] | None = None
    ) -> "Decoder":
        """Draws each weight from (seed, its name). `after_block` can shard a block before the next one exists.

        A tensor that is not of our own modules must be set by a `reset_parameters` within its block, or is refused.
        """
        output_gain = (2 * self.config.layers) ** -0.5  # so that the stream's scale does not grow with depth
        self.to(dtype)
        outer = [(name, part) for name, part in self.named_children() if part is not self.blocks]
        for name, holder in ("", self), ("blocks", self.blocks):
            initialize(holder, name, self.seed, output_gain, device, recurse=False)
        for name, part in [*((f"blocks.{layer}", block) for layer, block in enumerate(self.blocks)), *outer]:
            initialize(part, name, self.seed, output_gain, device)
            if after_block and isinstance(part, Block):
                after_block(part)
        return self

    def runs(self, layer: int, step: int | None) -> bool:
        """Layer drop, decided by (seed, step, layer) alone so that all workers and micro-batches agree."""
        return step is None or derive_seed(self.seed, "layer drop", step, layer) / 2**63 >= self.config.layer_drop

    def unused_parameters(self, step: int) -> set[Tensor]:
        dropped = [block for layer, block in enumerate(self.blocks) if not self.runs(layer, step)]
        return {parameter for block in dropped for parameter in block.parameters()}

    def forward(
        self,
        inputs: Tensor,
        padding: Tensor | None = None,
        targets: Tensor | None = None,
        step: int | None = None,
        *,
        documents: Tensor | None = None,
        unscored: Tensor | None = None,
    ) -> Output:
        """`inputs` and `targets` are [B, L] ids, and `padding` is true at pads. Only a `step` drops layers.

        An input attends only to those with its number in `documents`, and the loss leaves `unscored` targets out.
        """
        if padding is not None:  # real tokens first, so that attention needs no mask
            padding, order = padding.to(torch.uint8).sort(dim=1, stable=True)
            padding = padding.bool()
            inputs = inputs.gather(1, order).masked_fill(padding, 0)
            targets, documents, unscored = (
                None if tensor is None else tensor.gather(1, order) for tensor in (targets, documents, unscored)
            )
        x = F.embedding(inputs, self.embedding.weight)
        this_pass = Pass(rotary_tables(x.shape[1], self.config.head_width, self.config.rope_theta, x), padding)
        if documents is not None:  # rotary positions are relative, so they need not start again with each document
            this_pass.visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        x = self._through_blocks(x, this_pass, step)
        reports = this_pass.close()
        aux_loss = sum((aux_loss for aux_loss, _ in reports.values()), x.new_zeros(()))
        stats = {layer: stats for layer, (_, stats) in reports.items()}
        weight = (self.head or self.embedding).weight
        if targets is None:
            if padding is not None:
                x = x.masked_fill(padding[..., None], 0).take_along_dim(order.argsort(dim=1)[..., None], dim=1)
            return Output(None, F.linear(x, weight), aux_loss, stats)
        if left_out := [mask for mask in (padding, unscored) if mask is not None]:
            pads = PadRemover(functools.reduce(torch.logical_or, left_out))
            x, targets = pads.remove(x), pads.remove(targets)
        with record_function("raymoe.loss"):
            return Output(summed_cross_entropy(x.flatten(0, -2), weight, targets.flatten()), None, aux_loss, stats)

    def _through_blocks(self, x: Tensor, this_pass: Pass, step: int | None) -> Tensor:
        chosen = [
            cond(self.runs(layer, step), functools.partial(block.branches, this_pass), check=False)
            for layer, block in enumerate(cast(Iterable[Block], self.blocks))
        ]
        pairs = [pair for pair in chosen if pair is not None]
        if self.config.stream == "single":
            for attention, mlp in pairs:
                x = x + attention(x)
                x = x + mlp(x)
        else:
            fs, gs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            y1, y2 = rev_block(x, x, fs, gs, len(pairs), is_training=self.config.memory == "reversible")
            x = y1 + y2
        return self.norm(x)

    def new_cache(self) -> Cache:
        config = self.config
        return Cache(
            config.layers, rotary_tables(config.seq_len, config.head_width, config.rope_theta, self.embedding.weight)
        )

    @torch.no_grad()
    def next_logits(self, inputs: Tensor, cache: Cache) -> Tensor:
        """[B, vocab] for the token after the [B, L] `inputs`, which follow those in `cache` and are added to it."""
        this_pass = Pass(cache.next_rotary(inputs.shape[1]), None, cache=cache)
        x = self._through_blocks(F.embedding(inputs, self.embedding.weight), this_pass, None)
        if self.config.capacity is not None:
            for layer, (_, stats) in this_pass.close().items():
                cache.taken[layer] = cache.taken.get(layer, 0) + stats.requests
        return F.linear(x[:, -1], (self.head or self.embedding).weight)
