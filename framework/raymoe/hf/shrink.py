"""Makes any family's config.json tiny, by what its keys are called, while each kind of layer in it stays."""

import copy
import itertools
import json
import math
import re
from typing import Any

from raymoe.config import ConfigError
from raymoe.config.parallel import ParallelConfig
from raymoe.hf.skeleton import find_blocks, read_config, setting, skeleton

MOST_PARAMETERS = 3_000_000  # beside the tables of the vocabulary
WIDTH, HEADS = 32, 4
_EXPERTS = r"(moe_)?n(um)?_(local_|routed_)?experts"
_DEPTH = r"n(um)?_(hidden_)?layers"


def shrink_config(
    written: dict[str, Any], experts: int = 8, top_k: int = 2, vocab: int = 256, parallel: ParallelConfig | None = None
) -> dict[str, Any]:
    """It keeps the blocks and the heads that `parallel` needs."""
    stages, heads = (parallel.pipeline, math.lcm(HEADS, parallel.context)) if parallel else (1, HEADS)
    try:
        return _shrunk(written, _sizes(experts, top_k, vocab, heads, head=8), stages)
    except ConfigError:  # some round their keys in groups of 16
        return _shrunk(written, _sizes(experts, top_k, vocab, heads, head=16), stages)


def _sizes(experts: int, top_k: int, vocab: int, heads: int, head: int) -> dict[str, int]:
    """The first pattern that matches a key gives its value, unless that is smaller already."""
    return {
        _EXPERTS: experts,
        r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": top_k,
        r"(unpadded_)?vocab_size(_per_layer_input)?": vocab,
        r"ngram_vocab_size_base": 64,
        r"make_ngram_vocab_size_divisible_by|split_ngram_parts|heads_per_ngram": 2,
        r"hidden_size|d_model|ple_embed_dim": WIDTH,
        r"(moe|expert)_.*(intermediate|hidden)_size": 12,
        r".*intermediate_size.*|ffn_hidden_size|share_expert_dim": 20,
        r"zero_expert_num": 4,
        r"n_groups?|num_expert_group|o_groups|mamba_n_groups": 2,
        r"topk_group": 1,
        r".*(key_value|kv|num_key|index_num)_(n_)?heads": 2,
        r".*heads(_per_layer)?": heads,
        r"qk_(rope|nope)_head_dim|rotary_dim|.*state(_size)?|d_rel": head // 2,
        r"mamba_d_head": 2 * WIDTH // HEADS,
        r".*head_dim|.*rank|.*latent_size|router_hidden_size|hidden_size_per_layer_input": head,
        r"sliding_window(_size)?|.*chunk_size|block_size|rel_extent": 6,
        r"hc_sinkhorn_iters": 3,
        r"n_layers_per_attn_res_block|loop_layer_index_start": 2,
        r"loop_layer_index_end": 4,
    }


def _shrunk(written: dict[str, Any], sizes: dict[str, int], stages: int) -> dict[str, Any]:
    whole = json.loads(read_config(written).to_json_string(use_diff=False))
    text = whole.get("text_config") or whole
    for tower in (each for each in whole.values() if isinstance(each, dict) and text is not whole and each is not text):
        tower |= {
            name: WIDTH for name, size in tower.items() if re.search("out|text", name) and size == text["hidden_size"]
        }
    _narrow(text, sizes, text)
    text["initializer_range"] = 0.2  # at this width, the usual would leave attention almost nothing to learn
    for holder, name in itertools.product((whole, text), ("pad_token_id", "bos_token_id", "eos_token_id")):
        if (ids := holder.get(name)) is not None:
            holder[name] = [each % 256 for each in ids] if isinstance(ids, list) else ids % 256
    small = _shallow(whole, stages)
    if (size := sum(each.numel() for each in skeleton(small).parameters())) > MOST_PARAMETERS + 512 * text[
        "vocab_size"
    ]:
        raise ConfigError(
            f"model_type={whole['model_type']} has sizes that cannot be shrunk: {size:,} parameters stay."
        )
    return small


def _narrow(config: dict[str, Any], sizes: dict[str, int], text: dict[str, Any]) -> None:
    before = dict(config)
    for name, value in before.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if size and type(value) is int:
            config[name] = size if re.fullmatch(_EXPERTS, name) and value > 1 else min(value, size)
        elif size and isinstance(value, list):
            config[name] = [min(each, size) for each in value]
    for name, twin in ("num_key_value_heads", "num_attention_heads"), ("head_dim", "qk_rope_head_dim"):
        if before.get(name) and before[name] == before.get(twin):
            config[name] = config[twin]
    if 0 < (config.get("partial_rotary_factor") or 1) < 1:
        config["partial_rotary_factor"] = 0.5
    if "mrope_section" in config or "long_factor" in config:
        head = text.get("head_dim") or WIDTH // HEADS
        pairs = (text.get("qk_rope_head_dim") or int(head * config.get("partial_rotary_factor", 1))) // 2
        config |= {name: config[name][:pairs] for name in ("short_factor", "long_factor") if config.get(name)}
    if sections := config.get("mrope_section"):
        first = [pairs // len(sections)] * (len(sections) - 1)
        config["mrope_section"] = [*first, pairs - sum(first)]
    for inner in (value for value in config.values() if isinstance(value, dict)):
        _narrow(inner, sizes, text)


def _shallow(whole: dict[str, Any], stages: int) -> dict[str, Any]:
    """The fewest leading layers, and at least two, that have every kind of block."""
    kinds, looped = _kinds(whole), (whole.get("text_config") or whole).get("loop_layer_index_end", 0)
    for depth in range(max(2, stages, looped + 1, *(kinds.index(kind) + 1 for kind in kinds)), len(kinds)):
        small = copy.deepcopy(whole)
        text = small.get("text_config") or small
        for name, value in list(text.items()):
            if re.fullmatch(_DEPTH, name) and value:
                text[name] = value * depth // len(kinds)
            elif isinstance(value, list) and len(value) == len(kinds):
                text[name] = value[:depth]
            elif (
                isinstance(value, list) and re.search("layers|layer_id", name) and all(type(at) is int for at in value)
            ):
                text[name] = [at for at in value if at < depth]
            elif name == "per_layer_config" and value:
                text[name] = {at: each for at, each in value.items() if int(at) < depth}
        try:
            if set(_kinds(small)) == set(kinds):
                return small
        except ConfigError:
            continue
    return whole


def _kinds(written: dict[str, Any]) -> list[object]:
    model = skeleton(written)
    blocks, named = find_blocks(model).values(), setting(model.config.get_text_config(), "layer_types")
    structures = [tuple(name for name, _ in (*block.named_parameters(), *block.named_buffers())) for block in blocks]
    return list(zip(structures, named if named and len(named) == len(blocks) else structures, strict=True))
