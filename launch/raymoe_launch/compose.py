"""Builds a Config from presets and overrides with Hydra, and words Hydra's errors for a user."""

import dataclasses
import functools
import importlib.resources
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException, ValidationError

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.keys import AUTO, Section, unknown_key, value_types
from raymoe.config.run import FINETUNE
from raymoe.run.derived_keys import derive_keys
from raymoe_launch.overrides import KEYS, SECTIONS, checked, require_optuna, typed
from raymoe_launch.yaml_files import read_by_us, read_yaml

PLAIN = "own"  # the primary config for a file with no defaults list
PRESETS = Path(str(importlib.resources.files("raymoe_configs")))


def compose(overrides: Sequence[str], folder: Path | None = None, name: str | None = None) -> Config:
    """`folder` holds a user's own groups, and `name` is a file in it to start from. `${...}` is resolved here, once."""
    composer = Composer(folder, name)
    return composer.config(composer.load_one_run(overrides))


def resolve(overrides: Sequence[str], folder: Path | None = None, name: str | None = None) -> dict[str, Any]:
    """The flat values that `compose` starts from, before any file that they name is read or any value is checked."""
    composer = Composer(folder, name)
    return flat_values(composer.load_one_run(overrides))


class Composer:
    """Our presets and a user's files. Hydra keeps global state, so only one thread may compose."""

    def __init__(self, folder: Path | None, name: str | None) -> None:
        if name and not folder:
            folder, name = Path(name).parent, Path(name).name
        if folder and not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist.")
        self.presets = find_presets(PRESETS, *([folder] if folder else []))
        self._folder = (folder or PRESETS).resolve()
        ConfigStore.instance().store("schema", _schema(Config))
        ConfigStore.instance().store("ours", {"defaults": ["raymoe", "_self_"]})
        with users_mistakes():
            self._primary, self._in_file = _primary(folder, name) if folder and name else ("ours", {})

    def load(self, overrides: Sequence[str]) -> DictConfig:
        """The unresolved tree, with Hydra's own keys, for overrides that are in Hydra's grammar."""
        with (
            users_mistakes(self.presets),
            read_by_us(),
            hydra.initialize_config_dir(str(self._folder), "launch", "1.3"),
        ):
            if self._primary == PLAIN:
                _store_plain(self._from_file(overrides))
            return hydra.compose(self._primary, ["hydra.searchpath=[pkg://raymoe_configs]", *overrides], True)

    def _from_file(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The file's keys. A preset that the command line chooses wins over those of a file with no defaults list."""
        overruled: set[str] = set()
        is_saved = len(self._in_file) > len(KEYS) / 2  # so its keys were resolved, and not each of them chosen
        for group, _, choice in (line.lstrip("+").partition("=") for line in overrides if self._primary == PLAIN):
            if is_saved:
                overruled |= _decided_anew(group, self._in_file)
            if (name := choice.strip("'\"")) in (presets := self.presets.get(group, {})):
                overruled |= _preset_values(presets, group, name).keys()
                if is_saved:
                    overruled |= _replaced(presets, group, name, self._in_file)
        return {key: value for key, value in self._in_file.items() if key not in overruled}

    def load_one_run(self, as_typed: Sequence[str]) -> DictConfig:
        tree = self.load([checked(override, self.presets) for override in as_typed])
        if tree.hydra.mode == RunMode.MULTIRUN:
            raise ConfigError("This config describes a sweep (hydra.mode=MULTIRUN). Start it with `launch train -m`.")
        return tree

    def config(self, tree: DictConfig) -> Config:
        lines: Any = OmegaConf.to_container(tree.hydra.overrides.task)  # unresolved
        named = {line.partition("=")[0].lstrip("+") for line in lines}
        return Config.from_flat(derive_keys(flat_values(tree), named | self._from_file(lines).keys()))


def flat_values(tree: DictConfig, complete: bool = True) -> dict[str, Any]:
    """Our keys' values, resolved and not yet checked. With `complete`, none may be Hydra's `???`."""
    with users_mistakes(), _auto_as_numbers(tree) as still_auto:
        nested = {
            name: OmegaConf.to_container(tree[name], resolve=True, throw_on_missing=complete)
            if isinstance(tree[name], DictConfig)
            else tree[name]
            for name in tree
            if name != "hydra" and (complete or not OmegaConf.is_missing(tree, name))
        }
    return {key: typed(key, value) for key, value in _flatten(nested)} | dict.fromkeys(still_auto, AUTO)


@contextmanager
def _auto_as_numbers(tree: DictConfig) -> Iterator[list[str]]:
    """So that `${optim.lr}` gives a rate, and not the word. Yields the keys that were `auto`."""
    written = dict(_flatten({name: each for name, each in _unresolved(tree).items() if name != "hydra"}))
    usual = Config.auto_keys() | (FINETUNE if written.get("model.init_from") else {})
    names = [name for name in usual if written.get(name) == AUTO]
    try:
        for name in names:
            OmegaConf.update(tree, name, usual[name])
        yield names
    finally:
        for name in names:
            OmegaConf.update(tree, name, AUTO)


def _unresolved(tree: DictConfig) -> Any:
    return OmegaConf.to_container(tree)


def find_presets(*folders: Path) -> dict[str, dict[str, Path]]:
    """Each group's files, by the preset's name. Hydra reads only .yaml, and the others are found to say so."""
    presets: dict[str, dict[str, Path]] = {}
    files = (
        file for folder in folders for file in folder.glob("*/*.[yY]*") if file.suffix.lower() in (".yaml", ".yml")
    )
    for file in sorted(files, key=lambda file: (file.suffix == ".yaml", file)):
        presets.setdefault(file.parent.name, {})[file.stem] = file
    return presets


@contextmanager
def users_mistakes(groups: Collection[str] = ()) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Hydra's advice on versions that came before this project
            yield
    except RecursionError:
        raise ConfigError("The config nests too deeply, or refers to itself.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise _reworded(error, groups) from error


def type_name(field: dataclasses.Field[Any]) -> str:
    return " or ".join("null" if kind is type(None) else kind.__name__ for kind in value_types(field))


@functools.cache
def _schema(section: Any) -> type:
    """The section for OmegaConf, which checks names, text and flags. It would refuse 1e3 as an int, so numbers wait."""
    fields: list[Any] = []
    for field in dataclasses.fields(section):
        kind: Any = field.type
        if isinstance(kind, type) and issubclass(kind, Section):
            inner = _schema(cast(Any, kind))  # mypy takes a dataclass for unhashable, and its class too
            fields.append((field.name, inner, dataclasses.field(default_factory=inner)))
        else:
            fields.append((field.name, kind if kind in (str, str | None, bool) else Any, field.default))
    return dataclasses.make_dataclass(section.__name__, fields)


def _primary(folder: Path, name: str) -> tuple[str, dict[str, Any]]:
    """The name of Hydra's primary config, and the keys that the file sets.

    A file with a defaults list is the primary config. One without, such as a run's, is laid over ours.
    """
    file = folder / (name if Path(name).suffix.lower() in (".yaml", ".yml") else f"{name}.yaml")
    if not file.is_file():
        raise ConfigError(f"The config file {file} does not exist.")
    content, _ = read_yaml(file)
    values = dict(_flatten(content))
    if "defaults" in content:
        if file.suffix != ".yaml":
            raise ConfigError(f"{file} has a defaults list, so Hydra needs its name to end in .yaml. Rename it.")
        return name, values
    for key in values:
        if key in SECTIONS:
            inside = next(known for known in KEYS if known.startswith(f"{key}."))
            raise ConfigError(
                f"In {file}, {key} is a section, and must hold keys such as {inside}."
                " Choose a preset on the command line, as in model=small."
            )
    return PLAIN, values


def _store_plain(values: dict[str, Any]) -> None:
    nested = OmegaConf.create()
    for key, value in values.items():
        OmegaConf.update(nested, key, value)  # so that `train.steps: 7` works too
    ConfigStore.instance().store("own_keys", nested, package="_global_")
    ConfigStore.instance().store(PLAIN, {"defaults": ["raymoe", "own_keys", "_self_"]})


def _decided_anew(changed: str, saved: dict[str, Any]) -> set[str]:
    """The keys of a saved config that `auto` resolved for what the command line now changes."""
    if changed in ("data.path", "data.sources", "data.validation"):
        return set(DataConfig.auto_keys())
    if changed in ("data.packing", "data.isolate_documents", "data.tokenizer"):
        return {"data.documents"} if saved.get("data.documents") == "file" else set()
    if changed in ("router", "model.moe.groups", "model.moe.top_groups"):
        return {"model.moe.group_scores"}
    if changed == "model.init_from" and not saved.get(changed):
        usual = Config.auto_keys()
        return {name for name in (*FINETUNE, "model.moe.balance_weight") if saved.get(name) == usual[name]}
    return set()


def _replaced(presets: dict[str, Path], group: str, name: str, saved: dict[str, Any]) -> set[str]:
    """The model keys that a saved config has from another preset of the group. `model=tiny` stands for no sizes."""
    resets_all = group == "model" and not _preset_values(presets, group, name)
    keys: set[str] = set()
    for other in presets:
        values = {key: each for key, each in _preset_values(presets, group, other).items() if key.startswith("model.")}
        if resets_all or all(saved.get(key) == each for key, each in values.items()):
            keys |= values.keys()
    return keys


def _preset_values(presets: dict[str, Path], group: str, name: str) -> dict[str, Any]:
    """Those that a preset sets, or one of its group that it builds on."""
    content, package = read_yaml(presets[name], group)
    values: dict[str, Any] = {}
    for base in content.pop("defaults", None) or ():
        values |= _preset_values(presets, group, base) if isinstance(base, str) and base in presets else {}
    return values | dict(_flatten(content, f"{(package or group).removeprefix('_global_')}.".lstrip(".")))


def _reworded(error: BaseException, groups: Collection[str]) -> ConfigError:
    if isinstance(error, MissingConfigException) and "optuna" in str(error.missing_cfg_file):
        require_optuna()
    while not isinstance(error, OmegaConfBaseException | ConfigError) and (
        inner := error.__cause__ or error.__context__
    ):
        error = inner
    key = getattr(error, "full_key", None)
    if not key:
        return ConfigError(str(error).strip().split("\n\n")[0])
    reason = str(error).partition("\n")[0]
    if isinstance(error, ConfigKeyError | ConfigAttributeError) and not key.startswith("hydra."):
        if key in groups:
            return ConfigError(f"{key} is not a section, so a preset in {key}/ must start with `# @package _global_`.")
        if key in KEYS or "." in str(error.key):
            return ConfigError(f"Nest the key {key}, one name on each level: Hydra reads no dots in such a file.")
        return unknown_key(key, KEYS)
    if isinstance(error, ValidationError) and key in KEYS:
        return ConfigError(f"{key} must be of type {type_name(KEYS[key])}. {reason}.")
    return ConfigError(f"{key}: {reason}")


def _flatten(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in (*KEYS, "hydra.sweeper.params"):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
