"""Finds the published family that computes what one of our models does, and writes its config.json."""

from typing import Any

from raymoe.config import ConfigError, ModelConfig
from raymoe.pretrained.equivalence import CAPACITY, departure
from raymoe.pretrained.families import Published, balance_scale

_CLASSES = {
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def describe(model: ModelConfig, source: Published | None = None) -> dict[str, Any]:
    """The config of the dropless model. Every key whose default differs between families is written out."""
    family = _family(model, source)
    config: dict[str, Any] = {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        "vocab_size": model.vocab,
        "hidden_size": model.width,
        "intermediate_size": model.moe.hidden if family in ("mixtral", "olmoe") else model.mlp_hidden,
        "hidden_act": "silu",
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_value_heads,
        "head_dim": model.head_width,
        "rms_norm_eps": float(model.norm_eps),
        "rope_theta": float(model.rope_theta),  # the older spelling, which all versions read
        "sliding_window": None,
        "max_position_embeddings": max(model.seq_len, _reach(source)),
        "tie_word_embeddings": model.tie_embeddings,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if model.moe_layers:
        config["num_local_experts" if family == "mixtral" else "num_experts"] = model.moe.experts
        config["num_experts_per_tok"] = model.moe.top_k
        strength = model.moe.resolved().balance_weight / balance_scale(model.moe.top_k, model.moe_layers)
        config["router_aux_loss_coef"] = float(f"{strength:.12g}")
    if family in ("qwen3_moe", "olmoe"):
        config["norm_topk_prob"] = _renormalized(model)
    if family == "qwen3_moe":
        config |= {"moe_intermediate_size": model.moe.hidden, "mlp_only_layers": list(range(model.dense_layers))}
    return config


def _family(model: ModelConfig, source: Published | None) -> str:
    if reason := departure(model.flat(), CAPACITY):
        raise ConfigError(f"This run cannot be exported: {reason}, which Mixtral, Qwen3-MoE and OLMoE do not have.")
    if model.qk_norm == "head":
        return "qwen3_moe" if model.moe_layers else "qwen3"
    if model.qk_norm == "none" and not model.moe_layers:
        return "mistral" if model.width % model.heads or (source and source.family == "mistral") else "llama"
    family, title = {"none": ("mixtral", "Mixtral"), "full": ("olmoe", "OLMoE")}[model.qk_norm]
    if model.dense_layers:
        obstacle = f"has no dense blocks (model.dense_layers={model.dense_layers})"
    elif family == "mixtral" and not _renormalized(model):
        obstacle = f"always renormalises its gates (model.moe.renormalize is off, with top_k={model.moe.top_k})"
    elif family == "olmoe" and model.heads * model.head_width != model.width:
        obstacle = f"needs heads that add up to the width (model.head_dim={model.head_width})"
    else:
        return family
    raise ConfigError(
        f"This run cannot be exported: model.qk_norm={model.qk_norm} fits only {title}, which {obstacle}."
        " With model.qk_norm=head, it would be a Qwen3 model."
    )


def _renormalized(model: ModelConfig) -> bool:
    return model.moe.top_k > 1 if model.moe.renormalize is None else model.moe.renormalize


def _reach(source: Published | None) -> int:
    """How far the source's weights work without a sliding window."""
    return min(source.positions, source.window or source.positions) if source else 0
