"""Copies published weights into one worker's part of a model, a block at a time. It reads only its own experts."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raymoe.config import ModelConfig
from raymoe.hf.adoption import adopt
from raymoe.hf.conversion import Conversion, whole_state
from raymoe.hf.shards import Shards
from raymoe.hf.skeleton import find_blocks, find_experts, skeleton, with_vocab
from raymoe.hf.source import Source
from raymoe.model.decoder import Decoder, MoEBranch
from raymoe.model.stages import absent_tables


class Loader:
    """Each part must be materialised, and not yet cut by FSDP."""

    def __init__(self, source: Source, config: ModelConfig, share: tuple[int, int]) -> None:
        """This worker has that one of so many equal parts of each layer's experts."""
        self._shards, whole = Shards(Source(source.pinned)), skeleton(source.config())
        if self._shards.source.config() != source.config():
            raise source.refusal("has another config.json here than the one that the run was set up with.")
        keys = config.flat() | {"model.vocab": ModelConfig.vocab}  # which new tokens may have raised
        for name, value in adopt(source, keys).items():  # shapes alone would not show another rope_theta
            if value != keys[name] and name not in ("model.init_from", "model.vocab"):
                raise source.refusal(f"has {name}={value} here, but the run was set up with {keys[name]}.")
        self._conversion, self._share = Conversion(whole, self._shards.names), share
        written = with_vocab(source.config(), config.vocab)
        self._grown = whole_state(whole if written == source.config() else skeleton(written))
        self._parts, self._experts = self._conversion.by_part(find_blocks(whole)), tuple(find_experts(whole))

    def tensors(self, part: str, model: Any = None, absent: Collection[str] = ()) -> Iterator[tuple[str, Tensor]]:
        """Those of a block, or for "" all others, by the names that they have in `transformers`' model."""
        for unit in (each for each in self._parts[part] if each.target not in absent):
            share = self._share if unit.target.startswith(tuple(f"{name}." for name in self._experts)) else (0, 1)
            for name, values in self._conversion.load(unit, self._shards.read, share, model).items():
                grows = self._grown[name].shape != self._conversion.state[name].shape
                yield name, _with_rows(values, len(self._grown[name])) if grows else values

    @torch.no_grad()
    def fill(self, model: Any, part: str, tensors: dict[str, Tensor]) -> None:
        for name, values in self.tensors(part, model, absent_tables(model)):
            _copy(tensors[name], values, name)

    @torch.no_grad()
    def fill_decoder(self, model: Decoder, layer: int | None) -> None:
        """A block, or for None all else. An upcycled block keeps the router that was drawn."""
        places = decoder_places(model.config, layer)
        absent = [name for name, place in places.items() if place.parameter in absent_tables(model)]
        for name, values in self.tensors("" if layer is None else f"model.layers.{layer}", absent=absent):
            target = places[name].of(model.get_parameter(places[name].parameter))
            _copy(target, values.expand(len(target), -1, -1) if target.dim() > values.dim() else values, name)
        branch = None if layer is None else model.blocks[layer].mlp
        if isinstance(branch, MoEBranch) and branch.moe.shared is not None:  # new, so they start by adding nothing
            branch.moe.shared.out.weight.zero_()


def _with_rows(table: Tensor, rows: int) -> Tensor:
    """A new token starts as the mean of the others, so the model's predictions barely change (Hewitt, 2021)."""
    new = table.float().mean(0) if table.is_floating_point() else table[-1]
    return torch.cat([table, new.expand(rows - len(table), *new.shape)])


def _copy(target: Tensor, values: Tensor, name: str) -> None:
    if target.shape != values.shape:  # `copy_` might broadcast
        raise ValueError(f"{name} has the shape {list(values.shape)} on this worker, and not {list(target.shape)}.")
    target.copy_(values)


class Place(NamedTuple):
    parameter: str
    rows: slice = slice(None)  # of a matrix, or of each one in a stack

    def of(self, parameter: Tensor) -> Tensor:
        return parameter if self.rows == slice(None) else parameter[..., self.rows, :]


def decoder_places(model: ModelConfig, layer: int | None) -> dict[str, Place]:
    """Where our decoder has each tensor of `transformers`' model. A dense MLP goes to every expert."""
    if layer is None:
        head = "embedding.weight" if model.tie_embeddings else "head.weight"
        outer = {"model.embed_tokens": "embedding.weight", "model.norm": "norm.weight", "lm_head": head}
        return {f"{name}.weight": Place(parameter) for name, parameter in outer.items()}
    queries, keys = model.heads * model.head_width, model.key_value_heads * model.head_width
    w_in, w_out, hidden = "mlp.moe.experts.w_in", "mlp.moe.experts.w_out", model.moe.hidden
    if layer < model.dense_layers:
        w_in, w_out, hidden = "mlp.up.weight", "mlp.out.weight", model.mlp_hidden
    places = {
        "input_layernorm.weight": Place("attention.norm.weight"),
        "self_attn.q_proj.weight": Place("attention.qkv.weight", slice(queries)),
        "self_attn.k_proj.weight": Place("attention.qkv.weight", slice(queries, queries + keys)),
        "self_attn.v_proj.weight": Place("attention.qkv.weight", slice(queries + keys, None)),
        "self_attn.q_norm.weight": Place("attention.q_norm.weight"),
        "self_attn.k_norm.weight": Place("attention.k_norm.weight"),
        "self_attn.o_proj.weight": Place("attention.out.weight"),
        "post_attention_layernorm.weight": Place("mlp.norm.weight"),
        "mlp.gate.weight": Place("mlp.moe.router.weight"),
        "mlp.experts.gate_up_proj": Place(w_in),
        "mlp.experts.down_proj": Place(w_out),
        "mlp.gate_proj.weight": Place(w_in, slice(hidden)),
        "mlp.up_proj.weight": Place(w_in, slice(hidden, None)),
        "mlp.down_proj.weight": Place(w_out),
    }
    for name in ("mlp", "mlp.gate", "mlp.gate.moe_statics"):  # each family has these two under a name of its own
        places[f"{name}.e_score_correction_bias"] = Place("mlp.moe.router.balance_bias")
    for name in ("mlp.shared_experts", "mlp.shared_expert"):
        places[f"{name}.gate_proj.weight"] = Place("mlp.moe.shared.up.weight", slice(model.moe.shared * hidden))
        places[f"{name}.up_proj.weight"] = Place("mlp.moe.shared.up.weight", slice(model.moe.shared * hidden, None))
        places[f"{name}.down_proj.weight"] = Place("mlp.moe.shared.out.weight")
    return {
        f"model.layers.{layer}.{name}": place._replace(parameter=f"blocks.{layer}.{place.parameter}")
        for name, place in places.items()
    }
