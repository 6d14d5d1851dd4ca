"""Makes any family's config.json tiny, by what its keys are called, while each kind of layer in it stays."""

import copy
import json
import re
from typing import Any

from raymoe.config import ConfigError
from raymoe.hf.skeleton import find_blocks, read_config, setting, skeleton

MOST_PARAMETERS = 3_000_000
WIDTH, HEADS, HEAD_WIDTH = 32, 4, 8
_EXPERTS = r"(moe_)?n(um)?_(local_|routed_)?experts"
_VOCAB = r"(unpadded_)?vocab_size(_per_layer_input)?"
_DEPTH = r"n(um)?_(hidden_)?layers"
# The first pattern that matches a key gives its value, unless it is smaller already.
_SIZES = {
    r"ngram_vocab_size_base": 64,
    r"make_ngram_vocab_size_divisible_by|split_ngram_parts|heads_per_ngram": 2,
    r"hidden_size|d_model|ple_embed_dim|out_hidden_size": WIDTH,
    r"(moe|expert)_.*(intermediate|hidden)_size": 12,
    r".*intermediate_size.*|ffn_hidden_size|share_expert_dim": 20,
    r"zero_expert_num": 4,
    r"n_groups?|num_expert_group|o_groups|mamba_n_groups": 2,
    r"topk_group": 1,
    r".*(key_value|kv|num_key)_(n_)?heads": 2,
    r".*heads(_per_layer)?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*state(_size)?|d_rel": HEAD_WIDTH // 2,
    r"mamba_d_head": 2 * WIDTH // HEADS,
    r".*head_dim|.*rank|.*latent_size|router_hidden_size|hidden_size_per_layer_input": HEAD_WIDTH,
    r"sliding_window(_size)?|.*chunk_size|block_size|rel_extent": 6,
    r"hc_sinkhorn_iters": 3,
}


def shrink_config(written: dict[str, Any], experts: int = 8, top_k: int = 2, vocab: int = 256) -> dict[str, Any]:
    whole = json.loads(read_config(written).to_json_string(use_diff=False))
    text = whole.get("text_config") or whole
    _narrow(text, {_EXPERTS: experts, r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": top_k, _VOCAB: vocab})
    text["initializer_range"] = 0.2  # at this width, the usual would leave attention almost nothing to learn
    for holder in (whole, text):
        for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            ids = holder.get(name)
            if ids is not None:
                holder[name] = [each % 256 for each in ids] if isinstance(ids, list) else ids % 256
    small = _shallow(whole)
    if (size := sum(each.numel() for each in skeleton(small).parameters())) > MOST_PARAMETERS + 16 * WIDTH * vocab:
        raise ConfigError(
            f"model_type={whole['model_type']} has sizes that cannot be shrunk: {size:,} parameters stay."
        )
    return small


def _narrow(config: dict[str, Any], exact: dict[str, int]) -> None:
    before = dict(config)
    for name, value in before.items():
        if isinstance(value, dict):
            _narrow(value, exact)
            continue
        size = next((size for pattern, size in (exact | _SIZES).items() if re.fullmatch(pattern, str(name))), None)
        grows = re.fullmatch(_EXPERTS, str(name))
        if size and type(value) is int:
            config[name] = size if grows and value > 1 else min(value, size)
        elif size and isinstance(value, list):
            config[name] = [min(each, size) for each in value]
    if before.get("num_key_value_heads", 0) == before.get("num_attention_heads"):
        config["num_key_value_heads"] = config["num_attention_heads"]
    if 0 < (config.get("partial_rotary_factor") or 1) < 1:
        config["partial_rotary_factor"] = 0.5
    if sections := config.get("mrope_section"):
        pairs = int(HEAD_WIDTH * config.get("partial_rotary_factor", 1)) // 2
        config["mrope_section"] = [pairs // len(sections)] * (len(sections) - 1)
        config["mrope_section"].append(pairs - sum(config["mrope_section"]))


def _shallow(whole: dict[str, Any]) -> dict[str, Any]:
    """The fewest leading layers, and at least two, that have every kind of block."""
    kinds = _kinds(whole)
    for depth in range(max(2, *(kinds.index(kind) + 1 for kind in kinds)), len(kinds)):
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
