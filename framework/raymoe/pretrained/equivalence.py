"""Which of our keys keep a model equal to a published one. A key that is not named here must stay at its default."""

from collections.abc import Collection, Mapping
from typing import Any

from raymoe.config import ModelConfig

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
    *("model.init_from", "model.seq_len", "model.dropout", "model.layer_drop"),
    *("model.memory", "model.recompute", "model.keep_delivered", "model.depth.loss_weight"),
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
            return f"{name}={shown(values[name])} means {_FEATURES.get(name, 'another computation')}"
    return None


def shown(value: Any) -> str:
    """A value as it is written on the command line."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
