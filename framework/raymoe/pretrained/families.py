"""Reads a config.json as `transformers` does, into our keys. What we do not implement is refused."""

import json
from dataclasses import dataclass
from typing import Any

from raymoe.config import ConfigError
from raymoe.pretrained.source import Source

QK_NORMS = {
    "mixtral": "none",
    "qwen3_moe": "head",
    "olmoe": "full",
    "llama": "none",
    "mistral": "none",
    "qwen3": "head",
}

# What each family takes an absent key to be, in the order of QK_NORMS.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "vocab_size": (32_000, 151_936, 50_304, 32_000, 32_000, 151_936),
    "hidden_size": (4096, 2048, 2048, 4096, 4096, 4096),
    "intermediate_size": (14_336, 6144, 2048, 11_008, 14_336, 22_016),
    "moe_intermediate_size": (None, 768, None, None, None, None),
    "num_hidden_layers": (32, 24, 16, 32, 32, 32),
    "num_attention_heads": (32, 32, 16, 32, 32, 32),
    "num_key_value_heads": (8, 4, None, None, 8, 32),
    "head_dim": (None, None, None, None, None, 128),
    "max_position_embeddings": (131_072, 32_768, 4096, 2048, 131_072, 32_768),
    "rms_norm_eps": (1e-5, 1e-6, 1e-5, 1e-6, 1e-6, 1e-6),
    "rope_theta": (1e6, 1e4, 1e4, 1e4, 1e4, 1e4),
    "sliding_window": (None, 4096, None, None, 4096, 4096),
    "max_window_layers": (None, None, None, None, None, 28),
    "num_experts": (8, 128, 64, None, None, None),
    "num_experts_per_tok": (2, 8, 8, None, None, None),
    "decoder_sparse_step": (None, 1, None, None, None, None),
    "router_aux_loss_coef": (0.001, 0.001, 0.01, None, None, None),
}

# Settings that we have only in their plain form: the values that mean so, and what any other asks for.
_PLAIN: dict[str, tuple[tuple[Any, ...], str]] = {
    "quantization_config": ((), "quantised weights"),
    "hidden_act": (("silu", "swish"), "an activation other than SiLU"),
    "attention_bias": ((False,), "biases in attention"),
    "mlp_bias": ((False,), "biases in the MLP"),
    "clip_qkv": ((), "clipped queries, keys and values"),
    "partial_rotary_factor": ((1,), "rotary positions on part of a head"),
    "rope_interleaved": ((False,), "interleaved rotary positions"),
    "is_causal": ((True,), "attention to later tokens"),
    "per_layer_config": (({},), "settings that differ by layer"),
    "transformers_weights": ((), "weights under another file name"),
    "attention_dropout": ((0,), "dropout inside attention (it only acts in training, so you can set it to 0)"),
    "router_jitter_noise": ((0,), "jitter on the router's input (it only acts in training, so you can set it to 0)"),
}


@dataclass(frozen=True)
class Published:
    family: str
    keys: dict[str, Any]  # ours. A dense model leaves the MoE's open
    mlp_hidden: int | None  # of a dense model, and None for a MoE
    window: int | None  # of sliding attention, which changes nothing in sequences up to that long
    positions: int
    balance_weight: float | None  # of a MoE, in our scale


def read_config(source: Source) -> Published:
    config = source.read_json("config.json")
    if config is None:
        raise source.refusal("has no config.json. Give the folder that `save_pretrained` wrote.")
    try:
        return _describe(config)
    except ConfigError as error:
        raise source.refusal(f"cannot be loaded. Its config.json has {error}") from None


def _describe(written: dict[str, Any]) -> Published:
    family = written.get("model_type")
    if not isinstance(family, str) or family not in QK_NORMS:
        raise ConfigError(f"{_shown('model_type', family)}, but the families that load are {', '.join(QK_NORMS)}.")
    column = list(QK_NORMS).index(family)
    config = {name: row[column] for name, row in _DEFAULTS.items()} | written
    if "num_local_experts" in written:
        config["num_experts"] = written["num_local_experts"]
    for name, (plain, feature) in _PLAIN.items():
        if config.get(name) not in (None, *plain):
            raise _unimplemented(name, config[name], feature)
    if "AutoModel" in str(config.get("auto_map")):
        raise _unimplemented("auto_map", config["auto_map"], "a model defined by code of its own")

    layers = _count(config, "num_hidden_layers", most=1024)
    width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    keys = {
        "model.layers": layers,
        "model.width": width,
        "model.heads": heads,
        "model.kv_heads": _count(config, "num_key_value_heads", if_null=heads),
        "model.head_dim": _count(config, "head_dim", if_null=width // heads),
        "model.vocab": _count(config, "vocab_size"),
        "model.tie_embeddings": _flag(config, "tie_word_embeddings"),
        "model.qk_norm": QK_NORMS[family],
        "model.rope_theta": _rope_theta(config),
        "model.norm_eps": _positive("rms_norm_eps", config["rms_norm_eps"]),
    }
    dense_layers, hidden = _dense_layers(family, config, layers), _count(config, "intermediate_size")
    if dense_layers < layers:
        keys |= _moe_keys(family, config) | {"model.dense_layers": dense_layers}
        keys |= {"model.dense_hidden": hidden} if dense_layers else {}
    window, positions = _window(family, config, layers), _count(config, "max_position_embeddings")
    if dense_layers == layers:
        return Published(family, keys, hidden, window, positions, None)
    strength = _positive("router_aux_loss_coef", coef) if (coef := config["router_aux_loss_coef"]) else 0.0
    weight = strength * balance_scale(_count(config, "num_experts_per_tok"), layers - dense_layers)
    return Published(family, keys, None, window, positions, weight)


def balance_scale(top_k: int, moe_layers: int) -> float:
    """Our `balance_weight` for a `router_aux_loss_coef` of 1.

    With even loads, `transformers`' loss is `top_k`, once for the model. Ours is 1, for each layer.
    """
    return top_k / moe_layers


def _rope_theta(config: dict[str, Any]) -> float:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(name) or {}
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    if not isinstance(rope, dict) or any(
        key != "rope_theta" and value not in (None, plain.get(key)) for key, value in rope.items()
    ):
        raise _unimplemented(name, rope, "scaled or partial rotary positions")
    return _positive("rope_theta", rope.get("rope_theta", config["rope_theta"]))


def _dense_layers(family: str, config: dict[str, Any], layers: int) -> int:
    if family != "qwen3_moe":
        return 0 if family in ("mixtral", "olmoe") else layers
    listed, step = _list(config, "mlp_only_layers"), _count(config, "decoder_sparse_step")
    dense = [layer for layer in range(layers) if layer in listed or (layer + 1) % step or config["num_experts"] == 0]
    if dense != list(range(len(dense))):
        name = "mlp_only_layers" if step == 1 else "decoder_sparse_step"
        raise _unimplemented(name, config[name], "a dense block after a MoE block")
    return len(dense)


def _moe_keys(family: str, config: dict[str, Any]) -> dict[str, Any]:
    experts = _count(config, "num_experts", most=65_536)
    top_k = _count(config, "num_experts_per_tok", most=experts)
    renormalize = family == "mixtral" or _flag(config, "norm_topk_prob")
    if top_k == 1 and renormalize:
        raise ConfigError(
            "num_experts_per_tok=1 with renormalised gates. Every gate is then 1, so the router could not learn from"
            " the task."
        )
    return {
        "model.moe.experts": experts,
        "model.moe.hidden": _count(config, "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"),
        "model.moe.top_k": top_k,
        "model.moe.renormalize": renormalize,
    }


def _window(family: str, config: dict[str, Any], layers: int) -> int | None:
    kinds = _list(config, "layer_types")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise _unimplemented("layer_types", kinds, "another kind of attention")
    slides = config["sliding_window"] is not None
    if family in ("qwen3", "qwen3_moe"):
        slides &= _flag(config, "use_sliding_window")
    if family == "qwen3" and slides:
        slides = "sliding_attention" in kinds if kinds else _count(config, "max_window_layers", least=0) < layers
    return _count(config, "sliding_window") if slides else None


def _count(config: dict[str, Any], name: str, *, if_null: int | None = None, least: int = 1, most: int = 2**31) -> int:
    value = if_null if config[name] is None else config[name]
    if type(value) is not int or not least <= value <= most:
        raise ConfigError(f"{_shown(name, value)}, which must be a whole number from {least} to {most:,}.")
    return value


def _positive(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e300:
        raise ConfigError(f"{_shown(name, value)}, which must be a number above 0.")
    return float(value)


def _flag(config: dict[str, Any], name: str) -> bool:
    if config.get(name) not in (None, False, True):
        raise ConfigError(f"{_shown(name, config[name])}, which must be true or false.")
    return bool(config.get(name))


def _list(config: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(config.get(name), list | None):
        raise ConfigError(f"{_shown(name, config[name])}, which must be a list.")
    return config.get(name) or []


def _unimplemented(name: str, value: Any, feature: str) -> ConfigError:
    return ConfigError(f"{_shown(name, value)}, and raymoe does not implement {feature}.")


def _shown(name: str, value: Any) -> str:
    text = json.dumps(value)
    return f"{name}={text[:200]}{'...' * (len(text) > 200)}"
