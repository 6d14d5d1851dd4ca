"""Chooses whose code runs a source, takes the model's keys from it, and refuses those that cannot take effect."""

from collections.abc import Collection, Mapping
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.keys import AUTO
from raymoe.config.lora import globs
from raymoe.config.overrides import spelled
from raymoe.hf.decoder_family import CAPACITY, DEFAULTS, GROUPS, departure
from raymoe.hf.published import Published, architecture_of, describe
from raymoe.hf.source import Source

IMPLEMENTATION = "model.implementation"
# Balancing biases and the shared experts' outputs start at zero. Drops are the user's choice, and are logged.
_START_EQUAL = (*CAPACITY, "model.moe.bias_rate", "model.moe.shared")
# Copies of one MLP give its output under any routing whose gates sum to 1.
_UPCYCLE_EQUAL = (*_START_EQUAL, *GROUPS, "model.moe.scores", "model.moe.router")
# What raymoe applies from outside to `transformers`' code. All else is the source's to say.
_FOR_ANY_CODE = (
    *("model.init_from", IMPLEMENTATION, "model.pretrained", "model.seq_len", "model.memory", "model.keep_delivered"),
    *("model.moe.balance_weight", "model.moe.balance_over", "model.moe.z_weight", "model.moe.bias_rate"),
    *("model.moe.kernel", *CAPACITY),
)


def adopt(source: Source, values: Mapping[str, Any], chosen: Collection[str] = ()) -> dict[str, Any]:
    """A key at its default gives way to the source, unless it is among those that the user has `chosen`."""
    published = describe(source)
    implementation = _choose(source, published, DEFAULTS | dict(values))
    decided = dict(published.keys[implementation])
    if published.dense:
        # `model=dense` ties the two keys, and was resolved before the source's depth was known.
        tied = values.get("model.dense_layers", 0) == values.get("model.layers") and "model.dense_layers" not in chosen
        values = {**values, "model.dense_layers": decided["model.layers"]} if tied else values
        decided |= _upcycled(published, DEFAULTS | dict(values))
    for name, value in decided.items():
        own = values.get(name, DEFAULTS[name])
        if own != value and (own != DEFAULTS[name] or (name in chosen and own is not None)):
            raise source.refusal(
                f"needs {name}={spelled(value)}, not {spelled(own)}. Leave that key out, and any preset that sets it."
            )
    adopted = {**values, **decided, "model.init_from": source.name}
    if published.dense and values.get("lora.rank") and values.get("model.pretrained", True):
        adopted |= _new_weights_train(DEFAULTS | adopted)
    if implementation == "transformers":
        return _for_transformers(source, published, adopted, chosen)
    if values.get("model.pretrained", True) and (
        reason := departure(adopted, _UPCYCLE_EQUAL if published.dense else _START_EQUAL)
    ):
        raise ConfigError(
            f"{reason}, which the weights of model.init_from={source.name} were not trained for. Leave one key out."
        )
    return adopted


def _choose(source: Source, published: Published, values: Mapping[str, Any]) -> str:
    obstacles, length, asked = dict(published.obstacles), values["model.seq_len"], values[IMPLEMENTATION]
    if published.window and isinstance(length, int) and length > published.window:
        obstacles["raymoe"] = (
            f"Its config.json has sliding_window={published.window}, below model.seq_len={length}, and raymoe's decoder"
            f" does not have sliding attention. At model.seq_len={published.window} or less, it changes nothing."
        )
    if asked not in ("raymoe", "transformers"):
        asked = "transformers" if "raymoe" in obstacles and not published.dense else "raymoe"
    if asked in obstacles:
        given = values[IMPLEMENTATION] == asked
        how = f"run with {IMPLEMENTATION}={asked}" if given else "upcycled" if published.dense else "loaded"
        has = "has no routed experts that are kept as stacks, and " if how == "upcycled" else ""
        raise source.refusal(f"{has}cannot be {how}. {obstacles[asked]}")
    return asked


def _upcycled(published: Published, values: Mapping[str, Any]) -> dict[str, Any]:
    dense_layers = values["model.dense_layers"]
    decided: dict[str, Any] = {"model.dense_hidden": published.mlp_hidden} if dense_layers else {}
    if dense_layers == published.keys["raymoe"]["model.layers"]:
        return decided
    if values["model.moe.top_k"] == 1:
        raise ConfigError(
            "model.moe.top_k=1 cannot upcycle a dense model: its gates must sum to 1, and with a lone gate of 1 the"
            " router could not learn from the task. Use 2 or more."
        )
    return decided | {"model.moe.hidden": published.mlp_hidden, "model.moe.renormalize": True}


def _new_weights_train(values: Mapping[str, Any]) -> dict[str, Any]:
    if values["model.dense_layers"] == values["model.layers"]:
        return {}
    new = ["*.moe.router.*", *(["*.moe.shared.*"] if values["model.moe.shared"] else [])]
    given = globs("lora.unfrozen", values.get("lora.unfrozen")) or []
    return {"lora.unfrozen": list(dict.fromkeys([*given, *new]))} if isinstance(given, list) else {}


def _for_transformers(
    source: Source, published: Published, values: dict[str, Any], chosen: Collection[str]
) -> dict[str, Any]:
    def refuse(name: str, reason: str) -> ConfigError:
        return ConfigError(
            f"{name}={spelled(values[name])} cannot take effect: transformers' code for {published.family}, which runs"
            f" model.init_from={source.name}, {reason}. Leave that key out, and any preset that sets it."
        )

    for name, default in DEFAULTS.items():
        unset = (default, None) if default == AUTO else (default,)
        if values.get(name, default) not in unset and name not in (*_FOR_ANY_CODE, *published.keys["transformers"]):
            raise refuse(name, "has no such setting, or takes it from config.json")
    if values.get("model.memory") == "reversible":
        raise refuse("model.memory", "has one residual stream, which has no inverse")
    if values.get("model.moe.bias_rate") and not published.has_bias:
        raise refuse("model.moe.bias_rate", "has no routing bias")
    if values.get("model.moe.kernel", AUTO) not in (AUTO, "looped") and not published.is_tuned:
        raise refuse("model.moe.kernel", "has experts of another form than SwiGLU")
    if values.get("parallel.spare_experts") and not published.is_tuned:
        raise refuse("parallel.spare_experts", "has experts of another form than SwiGLU")
    if values.get("train.compile") and values.get("model.memory") == "recompute":
        raise refuse("train.compile", "runs its blocks uncompiled under model.memory=recompute")
    if values.get("data.isolate_documents") and values.get("data.packing", True) and not published.isolates:
        if "data.packing" in chosen:
            raise refuse("data.packing", "cannot keep packed documents apart, as data.isolate_documents=true asks")
        values["data.packing"] = False
    return values | {IMPLEMENTATION: "transformers"}


def check_axes(config: Config, source: Source | None) -> None:
    """Refuses a published model that cannot be cut by position or into stages."""
    model, parallel = config.model, config.parallel
    if model.implementation != "transformers":
        return config.check_cuts(model.layers, model.heads) if model.init_from else None
    published = describe(source or Source(model.init_from or ""))
    obstacles = {
        "context": not published.splits_positions and "mixes positions in more ways than by plain attention",
        "pipeline": not published.splits_blocks and "passes more than the residual stream from block to block",
    }
    for axis, reason in obstacles.items():
        if reason and (size := getattr(parallel, axis)) > 1:
            raise ConfigError(
                f"parallel.{axis}={size} cannot take effect: transformers' code for {published.family} {reason}."
                " Leave that key out."
            )
    return config.check_cuts(model.layers, published.heads)


def check_layout(config: Config, source: Source | None) -> None:
    """Refuses what the shapes of the parameters rule out. Those of the user's own code are known only to a worker."""
    if config.parallel.spare_experts and (config.parallel.expert == 1 or not config.model.moe_layers):
        raise ConfigError("parallel.spare_experts has no effect unless parallel.expert splits some experts.")
    check_axes(config, source)
    if config.model.own_code():
        return
    architecture, parallel = architecture_of(config.model, source), config.parallel
    architecture.tuning(config)
    for name, part in architecture.branches.items():
        for shape in part.experts.values():
            if shape[0] % parallel.expert:
                raise ConfigError(
                    f"The {shape[0]} experts of {name} do not divide by parallel.expert={parallel.expert}."
                )
            if parallel.shard and shape[1] % config.replicas:
                raise ConfigError(
                    f"parallel.shard=true cannot cut the {shape[1]} rows of an expert of {name} into"
                    f" {config.replicas} equal parts, one for each replica."
                )
