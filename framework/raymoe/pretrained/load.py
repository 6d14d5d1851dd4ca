"""Copies published weights into one worker's part of a model, a block at a time."""

from collections.abc import Iterable

import torch

from raymoe.model.decoder import Block, Decoder, MoEBranch
from raymoe.pretrained.adoption import adopt
from raymoe.pretrained.names import Piece, block_pieces, outer_pieces
from raymoe.pretrained.shards import Shards
from raymoe.pretrained.source import Source


class Loader:
    """Each part must be materialised, and not yet sharded. An upcycled block keeps the router that was drawn."""

    def __init__(self, model: Decoder, init_from: str) -> None:
        source, keys = Source(init_from), model.config.flat()
        for name, value in adopt(source, keys).items():  # shapes alone would not show another rope_theta
            if value != keys[name] and name != "model.init_from":
                raise source.refusal(f"has {name}={value} here, but the run was set up with {keys[name]}.")
        self._model, self._shards = model, Shards(source, model.config)

    def load_block(self, block: Block) -> None:
        own = range(0)
        if isinstance(block.mlp, MoEBranch):
            own = block.mlp.moe.experts.ids
            if block.mlp.moe.shared is not None:  # new to the model, so they start by adding nothing
                torch.nn.init.zeros_(block.mlp.moe.shared.out.weight)
        self._copy(block_pieces(self._model.config, self._shards.naming, block.layer, own), own)

    def load_outer(self) -> None:
        self._copy(outer_pieces(self._model.config, self._shards.naming), range(0))

    def _copy(self, pieces: Iterable[Piece], own: range) -> None:
        for piece, stored in self._shards.slices(pieces, "pt"):
            target = self._model.get_parameter(piece.parameter).detach()
            if piece.expert is not None:
                target = target[own.index(piece.expert)]
            target[piece.rows].copy_(stored[piece.expert] if piece.stacked else stored[:])
