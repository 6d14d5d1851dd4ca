"""The six published families that our decoder can hold: their configs as our keys."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from raymoe.config import ConfigError, ModelConfig
from raymoe.config.overrides import spelled

# `model.qk_norm`, by `model_type`.
FAMILIES = dict.fromkeys(("mixtral", "llama", "mistral"), "none") | {
    "qwen3_moe": "head",
    "qwen3": "head",
    "olmoe": "full",
}

# Settings that we have only in their plain form: the values that mean so, and what any other asks for.
_PLAIN: dict[str, tuple[tuple[Any, ...], str]] = {
    "hidden_act": (("silu", "swish"), "an activation other than SiLU"),
    "attention_bias": ((False,), "biases in attention"),
    "mlp_bias": ((False,), "biases in the MLP"),
    "clip_qkv": ((), "clipped queries, keys and values"),
    "partial_rotary_factor": ((1,), "rotary positions on part of a head"),
    "rope_interleaved": ((False,), "interleaved rotary positions"),
    "is_causal": ((True,), "attention to later tokens"),
    "per_layer_config": (({},), "settings that differ by layer"),
    "attention_dropout": ((0,), "dropout inside attention (it only acts in training, so you can set it to 0)"),
    "router_jitter_noise": ((0,), "jitter on the router's input (it only acts in training, so you can set it to 0)"),
}

DEFAULTS = ModelConfig().flat()
# What a config.json has a place for.
SHAPES = (
    *("model.layers", "model.width", "model.heads", "model.kv_heads", "model.head_dim", "model.vocab"),
    *("model.tie_embeddings", "model.qk_norm", "model.rope_theta", "model.norm_eps"),
    *("model.dense_layers", "model.dense_hidden"),
    *("model.moe.experts", "model.moe.hidden", "model.moe.top_k", "model.moe.renormalize"),
)
# What changes how a model is trained, but not what its weights compute.
TRAINING = (
    *("model.init_from", "model.implementation", "model.pretrained", "model.seq_len", "model.dropout"),
    *("model.layer_drop", "model.memory", "model.recompute", "model.keep_delivered", "model.depth.loss_weight"),
    *("model.moe.kernel", "model.moe.balance_weight", "model.moe.balance_over", "model.moe.z_weight"),
    *("model.moe.noise", "model.moe.group_scores"),  # the second acts only through GROUPS
)
CAPACITY = ("model.moe.capacity_factor", "model.moe.truncate")
GROUPS = ("model.moe.groups", "model.moe.top_groups")

_FEATURES = {
    "model.stream": "a second residual stream",
    "model.depth.skip": "a gate that sends tokens past the MoE",
    "model.moe.scores": "scores other than a softmax",
    "model.moe.bias_rate": "a bias that steers the choice of experts",
    "model.moe.groups": "a limit on a token's groups of experts",
    "model.moe.shared": "shared experts",
    "model.moe.router": "a router of your own",
}


def departure(values: Mapping[str, Any], allowed: Collection[str]) -> str | None:
    """The first key that makes the model one of no published family, and why, as the start of a message."""
    values = DEFAULTS | dict(values)
    harmless = {*SHAPES, *TRAINING, *allowed}
    if values["model.moe.groups"] == values["model.moe.top_groups"]:
        harmless.update(GROUPS)
    for name, default in DEFAULTS.items():
        unused = name.startswith("model.moe.") and values["model.dense_layers"] == values["model.layers"]
        if values[name] != default and name not in harmless and not unused:
            return f"{name}={spelled(values[name])} means {_FEATURES.get(name, 'another computation')}"
    return None


def balance_scale(top_k: int, moe_layers: int) -> float:
    """Our `balance_weight` for a `router_aux_loss_coef` of 1.

    With even loads, `transformers`' loss is `top_k`, once for the model. Ours is 1, for each layer.
    """
    return top_k / moe_layers


def decoder_keys(config: Any, written: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our keys for a config that `transformers` has read, and further fields of `Published`."""
    family = config.model_type
    if family not in FAMILIES:
        raise ConfigError(
            f"model_type={family}, but the families that raymoe's decoder holds are {', '.join(FAMILIES)}."
        )
    for name, (plain, feature) in _PLAIN.items():
        if written.get(name) not in (None, *plain):
            raise _unimplemented(name, written[name], feature)
    if "AutoModel" in str(written.get("auto_map")):
        raise _unimplemented("auto_map", written["auto_map"], "a model defined by code of its own")
    rope, unscaled = config.rope_parameters, {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    if any(key != "rope_theta" and value not in (None, unscaled.get(key)) for key, value in rope.items()):
        name = "rope_scaling" if written.get("rope_scaling") else "rope_parameters"
        raise _unimplemented(name, written.get(name), "scaled or partial rotary positions")
    kinds = getattr(config, "layer_types", None) or []
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise _unimplemented("layer_types", kinds, "another kind of attention")

    layers, heads = config.num_hidden_layers, config.num_attention_heads
    keys = {
        "model.layers": layers,
        "model.width": config.hidden_size,
        "model.heads": heads,
        "model.kv_heads": config.num_key_value_heads or heads,
        "model.head_dim": getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1),
        "model.vocab": config.vocab_size,
        "model.tie_embeddings": bool(config.tie_word_embeddings),
        "model.qk_norm": FAMILIES[family],
        "model.rope_theta": float(rope["rope_theta"]),
        "model.norm_eps": float(config.rms_norm_eps),
    }
    slides = family != "qwen3" or "sliding_attention" in kinds
    more = {"window": getattr(config, "sliding_window", None) if slides else None}
    more["positions"] = config.max_position_embeddings
    if (dense_layers := _dense_layers(config)) == layers:
        return keys, more | {"mlp_hidden": config.intermediate_size}
    keys |= _moe_keys(config) | {"model.dense_layers": dense_layers}
    return keys | ({"model.dense_hidden": config.intermediate_size} if dense_layers else {}), more


def _dense_layers(config: Any) -> int:
    layers = range(config.num_hidden_layers)
    if config.model_type != "qwen3_moe":
        return 0 if config.model_type in ("mixtral", "olmoe") else len(layers)
    listed, step = config.mlp_only_layers, config.decoder_sparse_step
    dense = [layer for layer in layers if layer in listed or (layer + 1) % max(step, 1) or not config.num_experts]
    if dense != list(range(len(dense))):
        name = "mlp_only_layers" if step == 1 else "decoder_sparse_step"
        raise _unimplemented(name, getattr(config, name), "a dense block after a MoE block")
    return len(dense)


def _moe_keys(config: Any) -> dict[str, Any]:
    renormalize = config.model_type == "mixtral" or bool(config.norm_topk_prob)
    if config.num_experts_per_tok == 1 and renormalize:
        raise _unimplemented("num_experts_per_tok", 1, "a lone gate of 1, whose router cannot learn from the task")
    return {
        "model.moe.experts": config.num_experts,
        "model.moe.hidden": config.moe_intermediate_size
        if config.model_type == "qwen3_moe"
        else config.intermediate_size,
        "model.moe.top_k": config.num_experts_per_tok,
        "model.moe.renormalize": renormalize,
    }


def _unimplemented(name: str, value: Any, feature: str) -> ConfigError:
    text = json.dumps(value)
    return ConfigError(f"{name}={text[:200]}{'...' * (len(text) > 200)}, and raymoe's decoder does not have {feature}.")
