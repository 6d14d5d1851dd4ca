"""The published family that computes what a run of our decoder does, and its config.json."""

import importlib.metadata
from typing import Any, NamedTuple

from raymoe.config import ConfigError, ModelConfig, MoEConfig
from raymoe.config.overrides import spelled
from raymoe.hf.decoder_family import CAPACITY, GROUPS, balance_scale, departure
from raymoe.hf.published import Published

GLM, ERNIE, LARA = "glm4_moe", "ernie4_5_moe", "lara_mini"
_DENSE, _UNSCALED, _HEADS = "model.dense_layers", "model.moe.renormalize", "model.head_dim"
_BIAS, _SHARED, _GROUPS = "model.moe.bias_rate", "model.moe.shared", "model.moe.groups"


class Family(NamedTuple):
    title: str  # of its classes
    scores: str
    qk_norms: tuple[str, ...]
    has: tuple[str, ...]  # of what `_features` may find


# A MoE becomes the first that has all that it needs.
_MOES = {
    "qwen3_moe": Family("Qwen3Moe", "softmax", ("head",), (_HEADS, _DENSE, _UNSCALED)),
    "mixtral": Family("Mixtral", "softmax", ("none",), (_HEADS,)),
    "olmoe": Family("Olmoe", "softmax", ("full",), (_UNSCALED,)),
    ERNIE: Family("Ernie4_5_Moe", "softmax", ("none",), (_HEADS, _DENSE, _BIAS, _SHARED)),
    LARA: Family("LaraMini", "softmax", ("head",), (_HEADS, _UNSCALED, _SHARED)),
    GLM: Family("Glm4Moe", "sigmoid", ("head", "none"), (_HEADS, _DENSE, _UNSCALED, _BIAS, _SHARED, _GROUPS)),
    "minimax_m2": Family("MiniMaxM2", "sigmoid", ("full",), (_HEADS, _BIAS)),
}


def family_config(model: ModelConfig, source: Published | None = None) -> dict[str, Any]:
    """The config of the dropless model. Every key whose default differs between families is written out."""
    if reason := departure(model.flat(), (*CAPACITY, *GROUPS, _BIAS, _SHARED, "model.moe.scores")):
        raise _refusal(f"{reason}, which no family of transformers has.")
    family = _moe_family(model) if model.moe_layers else _dense_family(model, source)
    positions = max(model.seq_len, _reach(source))
    return {
        "architectures": [f"{_MOES[family].title if model.moe_layers else family.title()}ForCausalLM"],
        "model_type": family,
        # Without it, 4.57 takes any large tokenizer for Mistral's, and advises a fix that would change its ids.
        "transformers_version": importlib.metadata.version("transformers"),
        "vocab_size": model.vocab,
        "hidden_size": model.width,
        "intermediate_size": model.mlp_hidden,
        "hidden_act": "silu",
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_value_heads,
        "head_dim": model.head_width,
        "rms_norm_eps": float(model.norm_eps),
        "rope_theta": float(model.rope_theta),  # the older spelling, which all versions read
        "sliding_window": None,
        "max_position_embeddings": positions,
        "tie_word_embeddings": model.tie_embeddings,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    } | (_moe_settings(family, model, positions) if model.moe_layers else {})


def limits_groups(moe: MoEConfig) -> bool:
    """Where groups are ranked by their best score, the best `top_groups` hold as many of the best experts."""
    return moe.top_groups < moe.groups and (_group_scores(moe) > 1 or moe.top_k > moe.top_groups)


def _moe_settings(family: str, model: ModelConfig, positions: int) -> dict[str, Any]:
    moe = model.moe
    strength = moe.resolved().balance_weight / balance_scale(moe.top_k, model.moe_layers)
    common = {"num_experts_per_tok": moe.top_k, "router_aux_loss_coef": float(f"{strength:.12g}")}
    scaled = {"norm_topk_prob": _renormalized(moe)} if _UNSCALED in _MOES[family].has else {}
    like_mixtral = {"num_local_experts": moe.experts, "intermediate_size": moe.hidden}
    like_qwen = {"num_experts": moe.experts, "moe_intermediate_size": moe.hidden}
    own: dict[str, dict[str, Any]] = {
        "qwen3_moe": like_qwen | {"mlp_only_layers": list(range(model.dense_layers))},
        "mixtral": like_mixtral,
        "olmoe": {"num_experts": moe.experts, "intermediate_size": moe.hidden},
        ERNIE: {
            "moe_num_experts": moe.experts,
            "moe_intermediate_size": moe.hidden,
            "moe_k": moe.top_k,
            "moe_num_shared_experts": moe.shared,
            "moe_layer_start_index": model.dense_layers,
        },
        LARA: {
            **like_qwen,
            "shared_expert_intermediate_size": moe.shared * moe.hidden,
            "layer_types": ["sliding_attention"] * model.layers,  # only those have rotary positions
            "sliding_window": positions,
        },
        GLM: {
            "n_routed_experts": moe.experts,
            "moe_intermediate_size": moe.hidden,
            "n_shared_experts": moe.shared or 1,  # of zeros, since it would make matrices of no size for none
            "n_group": moe.groups if limits_groups(moe) else 1,
            "topk_group": moe.top_groups if limits_groups(moe) else 1,
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": model.dense_layers,
            "use_qk_norm": model.qk_norm == "head",
            "partial_rotary_factor": 1.0,
            "num_nextn_predict_layers": 0,
        },
        "minimax_m2": like_mixtral,
    }
    return common | scaled | own[family]


def _moe_family(model: ModelConfig) -> str:
    moe, needs = model.moe, _features(model)
    near = {name: each for name, each in _MOES.items() if each.scores == moe.scores and model.qk_norm in each.qk_norms}
    lacking = {name: [text for key, text in needs.items() if key not in each.has] for name, each in near.items()}
    family = next((name for name in near if not lacking[name]), None)
    if family is None:
        reasons = "; ".join(f"{near[name].title} cannot hold {' or '.join(lacking[name])}" for name in near)
        raise _refusal(
            f"of the families with model.moe.scores={moe.scores} and model.qk_norm={model.qk_norm}, {reasons}."
            " With model.moe.scores=sigmoid and model.qk_norm=head or none, a run is a GLM-4.5, which can."
        )
    if family == GLM and (moe.experts == 1 or (limits_groups(moe) and _group_scores(moe) != 2)):
        setting = "experts=1" if moe.experts == 1 else f"group_scores={_group_scores(moe)}"
        raise _refusal(f"it has model.moe.{setting}, but GLM-4.5 ranks a group by the sum of its best 2 scores.")
    return family


def _features(model: ModelConfig) -> dict[str, str]:
    """What the model has and some family does not, by its key."""
    moe, values = model.moe, model.flat()
    found = {
        _HEADS: model.heads * model.head_width != model.width and "heads that do not add up to the width",
        _DENSE: model.dense_layers and "dense blocks",
        _UNSCALED: not _renormalized(moe) and f"gates that are not renormalised at model.moe.top_k={moe.top_k}",
        _BIAS: moe.bias_rate and "a routing bias",
        _SHARED: moe.shared and "shared experts",
        _GROUPS: limits_groups(moe) and "a limit on groups",
    }
    return {key: f"{text} ({key}={spelled(values[key])})" for key, text in found.items() if text}


def _dense_family(model: ModelConfig, source: Published | None) -> str:
    if model.qk_norm == "full":
        raise _refusal(f"model.qk_norm=full fits no family with only dense blocks ({_DENSE}={model.dense_layers}).")
    if model.qk_norm == "head":
        return "qwen3"
    return "mistral" if model.width % model.heads or (source and source.family == "mistral") else "llama"


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"This run cannot be exported: {reason}")


def _renormalized(moe: MoEConfig) -> bool:
    return moe.top_k > 1 if moe.renormalize is None else moe.renormalize


def _group_scores(moe: MoEConfig) -> int:
    return moe.resolved().group_scores or max(moe.top_k // moe.top_groups, 1)


def _reach(source: Published | None) -> int:
    """How far the source's weights work without a sliding window."""
    return min(source.positions, source.window or source.positions) if source else 0
