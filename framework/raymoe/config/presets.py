"""The presets in configs/, without Hydra: for `Config.from_flat` and `python -m raymoe.train`."""

import importlib.resources
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raymoe.config.errors import ConfigError
from raymoe.config.overrides import Keys, assign, typed

GROUPS = ("model", "router", "optim")  # a later one wins, as in configs/raymoe.yaml
STANDS_FOR = {"train.epochs": "train.steps", "train.tokens": "train.steps", "optim.warmup_share": "optim.warmup"}


def displaced(given: Mapping[str, Any]) -> set[str]:
    """The keys that say in other units what the `given` ones say. Those of a preset or a file give way."""
    meant = {STANDS_FOR.get(name, name) for name, value in given.items() if value is not None}
    return {name for name in (*STANDS_FOR, *STANDS_FOR.values()) if STANDS_FOR.get(name, name) in meant} - given.keys()


def is_whole(values: Mapping[str, Any], keys: Keys) -> bool:
    """Whether these are a whole config's, as a run's config.yaml has them, so that nobody chose each one."""
    return len(values) > len(keys) / 2


def presets_folder() -> Path:
    if importlib.util.find_spec("raymoe_configs"):
        return Path(str(importlib.resources.files("raymoe_configs")))
    return Path(__file__).parents[3] / "configs"  # a checkout that is only on PYTHONPATH


def is_choice(name: str, value: Any) -> bool:
    """`model=small` chooses a preset, and `model={layers: 2}` sets keys."""
    return name in GROUPS and not isinstance(value, dict)


def with_presets(values: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """The keys of the presets that `values` chooses, and its other keys over them."""
    flat: dict[str, Any] = {}
    for group in GROUPS:
        if group in values and is_choice(group, values[group]):
            for name, value in _read(group, values[group]).items():
                assign(flat, name, value, keys)
    flat = {name: typed(name, value, keys) for name, value in flat.items() if name not in displaced(values)}
    references = {name: value[2:-1] for name, value in flat.items() if str(value).startswith("${")}
    for name, value in values.items():
        if not is_choice(name, value):
            assign(flat, name, value, keys)
    for name, other in references.items():
        if flat[name] == f"${{{other}}}":
            flat[name] = flat.get(other, keys[other].default)
    return flat


def _read(group: str, name: Any) -> dict[str, Any]:
    files = {file.stem: file for file in sorted((presets_folder() / group).glob("*.yaml"))}
    if str(name) not in files:
        raise ConfigError(f"Unknown preset {group}={name}. The presets are: {', '.join(files)}.")
    try:
        import yaml
    except ImportError:
        raise ConfigError(f"{group}={name} is a preset, and those need PyYAML. Install it, or set each key.") from None
    text = files[name].read_text(encoding="utf-8")
    content = yaml.safe_load(text) or {}
    return content if text.startswith("# @package _global_") else {group: content}
