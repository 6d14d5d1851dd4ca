"""Applies the keys' roles: to a run's default name, to a resume and to a fork."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.keys import AUTO, Role
from raymoe.storage import Place

ROLES = Config.roles()


def absolute(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same keys, with paths that hold in any working folder. A value that the config would refuse stays."""
    values = dict(values)
    with suppress(ConfigError):
        data = {name: value for name, value in values.items() if name.startswith(DataConfig.prefix)}
        values |= {name: value for name, value in DataConfig.from_flat(data).absolute().flat().items() if name in data}
    for name in ("run.dir", "run.fork_from", "data.cache"):
        if isinstance(values.get(name), str):
            values[name] = str(Place(values[name]))
    return values


def default_name(values: Mapping[str, Any]) -> str:
    """A hash of the keys that decide the result. Defaults are left out, so a release that adds a key keeps it."""
    defaults = Config().flat()
    deciding = {
        name: value for name, value in absolute(values).items() if value != defaults.get(name) and decides_result(name)
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:8]


def find_default(
    values: Mapping[str, Any], named: Callable[[str], Place], stored: Callable[[Place], Mapping[str, Any] | None]
) -> Place:
    """The folder that is `named` after these keys. A key may spell out what `auto` chose for an existing folder, whose
    name leaves that key out. So the folder is still found after the rule for `auto` has changed."""
    spelled = [name for name in Config.auto_keys() if values.get(name, AUTO) != AUTO and decides_result(name)]
    for count in range(len(spelled) + 1):
        for names in itertools.combinations(spelled, count):
            folder = named(default_name({**values, **dict.fromkeys(names, AUTO)}))
            if (found := stored(folder)) is not None and all(found.get(name, AUTO) == values[name] for name in names):
                return folder
    return named(default_name(values))


def changes(before: Config, after: Config) -> dict[str, str]:
    """By key, in words. A folder may move, so `run.dir` is not among them."""
    old = before.flat()
    return {
        name: f"{name} from {old[name]} to {value}"
        for name, value in after.flat().items()
        if old[name] != value and name != "run.dir"
    }


def unanswered(before: Config, after: Config) -> dict[str, str]:
    """The changes after which the results of `before` are not those of `after`. Data is judged by its tokens."""
    return {
        name: text
        for name, text in changes(before, after).items()
        if ROLES[name] not in (Role.NEUTRAL, Role.DATA) and name != "run.fork_from"
    }


def decides_result(name: str) -> bool:
    return name not in ROLES or ROLES[name].decides_result  # an unknown key is refused later


def barred_in_a_fork(parent: Config, fork: Config) -> list[str]:
    """The keys by which the parent's weights would not fit the fork, or would compute something else in it."""
    old, new = parent.model, fork.model
    harmless = {
        "model.kv_heads": old.key_value_heads == new.key_value_heads,
        "model.head_dim": old.head_width == new.head_width,
        "model.dense_hidden": not old.dense_layers or old.mlp_hidden == new.mlp_hidden,
        "model.rope_theta": new.seq_len > old.seq_len,
        "model.depth.skip": bool(old.depth.skip and new.depth.skip),
        "model.moe.bias_rate": new.moe.bias_rate > 0,  # a new bias starts at zero, but a learned one cannot be dropped
    }
    return [name for name in changes(parent, fork) if ROLES[name] is Role.WEIGHTS and not harmless.get(name)]
