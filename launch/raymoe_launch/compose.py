"""Builds a Config from presets, a user's files and KEY=VALUE. Hydra composes the files."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Quote, QuotedString, RangeSweep, Sweep
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.keys import AUTO, Unset, unknown_key
from raymoe.config.overrides import assign, holder, is_text, keys_in, parse_values, split, typed
from raymoe.config.presets import GROUPS, STANDS_FOR, displaced, is_whole, presets_folder
from raymoe.config.run import FINETUNE
from raymoe.output import tell
from raymoe.run.derived_keys import derive_keys
from raymoe_launch.yaml_files import (
    KEYS,
    NOT_HYDRAS,
    YamlFolder,
    check_hydras_keys,
    find_presets,
    read_yaml,
    users_mistakes,
)

PRESETS = presets_folder()
MAX_TRIALS = 1000
ONE_FOR_A_SWEEP = ("run.dir", "cluster.address")
NO_STORAGE = (
    "Leave hydra.sweeper.storage out: the sweep's folder keeps the study. Run the same command again to go on, with a"
    " larger hydra.sweeper.n_trials for more trials."
)
FROM_WANDB = {"wandb.project": "WANDB_PROJECT", "wandb.name": "WANDB_NAME", "wandb.group": "WANDB_RUN_GROUP"}
_FUNCTION = r"(choice|glob|range|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)"  # of Hydra's grammar


class Override(NamedTuple):
    """One KEY=VALUE. In a sweep, `value` may be a tuple of several, or one of Hydra's ranges."""

    name: str
    value: Any
    for_hydra: str | None = None  # for a preset or a key of the sweeper: all that comes before the value

    @property
    def is_swept(self) -> bool:
        return isinstance(self.value, tuple | Sweep)


def compose(arguments: Sequence[str], folder: Path | None = None, name: str | None = None) -> Config:
    """`folder` holds a user's own groups, and `name` is a file in it to start from. `${...}` is resolved here, once."""
    composer = Composer(folder, name)
    return composer.config(composer.read_one_run(arguments))


def resolve(arguments: Sequence[str], folder: Path | None = None, name: str | None = None) -> dict[str, Any]:
    """The flat values that `compose` starts from, before any file that they name is read or any value is checked."""
    composer = Composer(folder, name)
    return composer.values(composer.read_one_run(arguments))


class Composer:
    """Our presets and a user's files. Hydra keeps global state, so only one thread may compose."""

    def __init__(self, folder: Path | None, name: str | None) -> None:
        if name and not folder:
            folder, name = Path(name).parent, Path(name).name
        if folder and not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist.")
        self._folders = [folder.resolve(), PRESETS] if folder else [PRESETS]
        self._presets = find_presets(*reversed(self._folders))
        with users_mistakes():
            content = _read_config(folder, name) if folder and name else {}
        self._in_file: dict[str, Any] = {}
        self._is_plain = "defaults" not in content  # such a file, as a run's own, is laid over the presets
        self._primary = content
        if self._is_plain:
            self._primary = {"defaults": ["raymoe", "_self_"], **_nested(_of_hydra(content))}
            self._in_file = _flat({key: value for key, value in content.items() if key not in _of_hydra(content)})
        self._trees: dict[tuple[str, ...], DictConfig] = {}  # composing is slow, and a sweep's trials share presets
        self._cache = OmegaConf.create()  # ${now:...} is one moment for a whole sweep

    def read_one_run(self, arguments: Sequence[str]) -> list[Override]:
        overrides = [self.read(argument) for argument in arguments]
        with users_mistakes():
            own = self.tree(overrides).hydra
            mode, grid = own.mode, own.sweeper.get("params")
        if mode == RunMode.MULTIRUN:
            raise ConfigError("This config describes a sweep (hydra.mode=MULTIRUN). Start it with `launch train -m`.")
        if grid:
            tell("hydra.sweeper.params has no effect without -m, so this is one run.")
        return overrides

    def read(self, argument: str, sweeping: bool = False) -> Override:
        """With `sweeping`, a comma in the value of a text key separates values."""
        if argument.lstrip("+").startswith("hydra.sweeper.storage="):  # its URL may hold a password
            raise ConfigError(NO_STORAGE)
        if "=" not in argument and argument.lower().endswith((".yaml", ".yml")) and "://" not in argument:
            raise ConfigError(f"A file goes after --config-name, as in --config-name {argument}.")
        name, text = split(argument)
        left = argument.partition("=")[0]
        if name.startswith(("hydra.", "hydra/")):
            _check_hydras_own(name, argument, sweeping)
            return Override(name, text, left)
        if name in self._presets and not text.startswith("{"):
            override = Override(name, self._chosen_presets(name, text), left)
        elif holder(name, KEYS) or keys_in(name, KEYS):
            override = Override(name, _value(name, text, sweeping and name not in ONE_FOR_A_SWEEP))
        else:
            raise unknown_key(name, [*KEYS, *self._presets])
        if override.is_swept and not sweeping:
            raise ConfigError(f"{argument} gives several values, and only `launch train -m` sweeps over them.")
        return override

    def tree(self, overrides: Sequence[Override]) -> DictConfig:
        """What Hydra composes of the files, with its own keys. Our keys' overrides are not in it."""
        lines = tuple(
            f"{left}={QuotedString(value, Quote.single).with_quotes() if name in self._presets else value}"
            for name, value, left in overrides
            if left
        )
        if lines not in self._trees:
            folders = ",".join(f"{YamlFolder.scheme()}://{quote(bytes(each), safe='')}" for each in self._folders)
            Plugins.instance().register(YamlFolder)
            with users_mistakes(), hydra.initialize(None, "launch", version_base="1.3"):
                ConfigStore.instance().store("raymoe_primary", self._primary)
                searched = f"hydra.searchpath=[{folders.replace('~', '%7E')}]"
                self._trees[lines] = hydra.compose("raymoe_primary", [searched, *lines], return_hydra_config=True)
            OmegaConf.register_new_resolver("hydra", _hydras_value, replace=True)  # its own needs a running Hydra job
        return self._trees[lines]

    def written(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """Every key's value, with `${...}` still in it."""
        composed = _without_hydra(self.tree(overrides))
        _refuse_dots(composed)
        for group in composed.keys() & self._presets.keys():
            if not keys_in(group, KEYS):
                raise ConfigError(
                    f"{group} is not a section, so a preset in {group}/ must start with `# @package _global_`."
                )
        values = {name: field.default for name, field in KEYS.items()} | _flat(composed)
        values = _with(values, self._over_the_file(overrides).items())
        values |= {name: KEYS[name].default for name in displaced(self._chosen(overrides))}
        return _with(values, [*self._from_file(overrides).items(), *_of_keys(overrides)])

    def values(self, overrides: Sequence[Override], complete: bool = True) -> dict[str, Any]:
        """Resolved, and not yet checked. With `complete`, none may be OmegaConf's `???`."""
        values = self.written(overrides)
        if not complete:
            values |= {name: KEYS[name].default for name, value in values.items() if value == MISSING}
        usual = Config.auto_keys() | (
            FINETUNE if values["model.init_from"] and values["model.pretrained"] is not False else {}
        )
        auto = {name: value for name, value in usual.items() if values[name] == AUTO}  # so ${optim.lr} gives a rate
        unset = {name: int(value) for name, value in values.items() if isinstance(value, Unset)}
        with users_mistakes():
            runtime = self.tree(overrides).hydra.runtime
            of_hydra = {"hydra.runtime.choices": dict(runtime.choices), "hydra.runtime.cwd": runtime.cwd}
            tree = OmegaConf.create(_nested(values | auto | unset | of_hydra))
            OmegaConf.copy_cache(self._cache, tree)
            resolved = _flat(_without_hydra(tree, resolve=True, throw_on_missing=complete))
            OmegaConf.copy_cache(tree, self._cache)
        return {
            name: values[name] if name in auto | unset else typed(name, each, KEYS) for name, each in resolved.items()
        }

    def config(self, overrides: Sequence[Override], varying: Sequence[str] = ()) -> Config:
        """`varying` are the keys in which a sweep's trials may differ."""
        values, chosen = self.values(overrides), self._chosen(overrides)
        by_hand = _on_the_line(overrides) if is_whole(self._in_file, KEYS) else chosen
        for name, variable in FROM_WANDB.items():
            if name not in by_hand and values[name] == KEYS[name].default:
                values[name] = os.environ.get(variable) or values[name]
        config = Config.from_flat(derive_keys(values, chosen))
        config.refuse_idle(by_hand, varying)
        if "data.isolate_documents" in _on_the_line(overrides) and not config.data.isolate_documents and _chats(config):
            raise ConfigError("data.isolate_documents=false, but conversations never see each other. Leave it out.")
        if config.model.seq_len % config.parallel.context and not _chats(config):
            config.check_length()
        return config

    def of_presets(self, groups: Iterable[str]) -> Iterator[str]:
        """The keys that any preset of these groups sets."""
        for group in self._presets.keys() & groups:
            for name in self._presets[group]:
                yield from _preset_values(self._presets[group], group, name)

    def _chosen(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """The keys that the user has written, as opposed to a preset."""
        chosen = _on_the_line(overrides)
        if self._is_plain:
            return self._from_file(overrides) | chosen
        written = _flat({key: value for key, value in self._primary.items() if key not in ("defaults", "hydra")})
        overruled = {*displaced(chosen), *self._over_the_file(overrides)}
        return {key: value for key, value in written.items() if key not in overruled} | chosen

    def _over_the_file(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """The keys of the command line's presets. Hydra would give those the places that the defaults list has."""
        if self._is_plain:
            return {}
        named = [name for name, _, for_hydra in overrides if for_hydra and name in self._presets]
        choices, values = self.tree(overrides).hydra.runtime.choices, dict[str, Any]()
        for group in dict.fromkeys([*GROUPS, *named]):
            if choices.get(group) in self._presets[group]:
                own = _preset_values(self._presets[group], group, choices[group])
                values |= {key: value for key, value in own.items() if group in named or key in values}
        return values

    def _chosen_presets(self, group: str, text: str) -> str | tuple[str, ...]:
        known = self._presets[group]
        value = text if text in known else _value(group, text, several=True)
        if isinstance(value, Glob):
            value = tuple(value.filter(list(known)) or [text])
        names = tuple(map(str, value if isinstance(value, tuple) else [value]))
        for name in names:
            if name not in known:
                raise ConfigError(f"Unknown preset {group}={name}. The presets are: {', '.join(known)}.")
            if known[name].suffix != ".yaml":
                raise ConfigError(f"Hydra needs the name of the preset {known[name]} to end in .yaml. Rename it.")
        return names if isinstance(value, tuple) else names[0]

    def _from_file(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """The keys of a file with no defaults list, less those that a preset on the command line takes over."""
        overruled = displaced(_on_the_line(overrides))
        is_saved = is_whole(self._in_file, KEYS)
        overruled |= {name for other, name in STANDS_FOR.items() if is_saved and self._in_file.get(other) is not None}
        for name, value, for_hydra in overrides if self._in_file else ():
            if is_saved:
                overruled |= _decided_anew(name, self._in_file)
            if for_hydra and name in self._presets:
                overruled |= _preset_values(self._presets[name], name, value).keys()
                if is_saved:
                    overruled |= _replaced(self._presets[name], name, value, self._in_file)
        return {key: value for key, value in self._in_file.items() if key not in overruled}


def _chats(config: Config) -> bool:
    from raymoe.data.sources import names_conversations  # only now, as it loads numpy

    return names_conversations(config.data)


def _value(name: str, text: str, several: bool) -> Any:
    """Several values come as a tuple. Only Hydra's functions, such as `range(5)`, need its own parser."""
    as_typed = is_text(name, KEYS) and not several and not KEYS[name].metadata["choices"]
    if as_typed or not re.fullmatch(_FUNCTION, text):
        values = parse_values(name, text, KEYS, split_text=several)
        return tuple(values) if len(values) > 1 else values[0]
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
        value: Any = override.value()
        is_range = isinstance(value, RangeSweep) and bool(value.step)
        count = len([*itertools.islice(value.range(), MAX_TRIALS + 1)]) if is_range else 0
        if isinstance(value, ChoiceSweep) or (0 < count <= MAX_TRIALS and value.shuffle):
            return tuple(parse_values("", item, {})[0] for item in override.sweep_string_iterator())
    except (HydraException, OmegaConfBaseException, RecursionError, ArithmeticError):
        raise ConfigError(f"Cannot read the value in {name}={text}.") from None
    return value


def _hydras_value(name: str, *, _root_: DictConfig) -> Any:
    is_known = name == "runtime.cwd" or name.startswith("runtime.choices.")
    if not is_known or (value := OmegaConf.select(_root_, f"hydra.{name}", default=MISSING)) == MISSING:
        raise ConfigError(f"${{hydra:{name}}} has no value here. There are runtime.cwd and runtime.choices.GROUP.")
    return value


def _check_hydras_own(name: str, argument: str, sweeping: bool) -> None:
    if not name.startswith(("hydra/sweeper", "hydra.sweeper.")):
        raise ConfigError(NOT_HYDRAS.format(name))
    if not sweeping:
        raise ConfigError(f"{name} belongs to a sweep. Start one with `launch train -m`.")
    if isinstance(_value(name, split(argument)[1], several=True), tuple | Sweep):
        raise ConfigError(f"{argument} gives several values, and the sweeper's own keys take one.")


def _decided_anew(changed: str, saved: dict[str, Any]) -> set[str]:
    """The keys of a saved config that `auto` resolved for what the command line now changes."""
    if changed.startswith(("data.path", "data.sources", "data.dataset._target_", "data.validation")) and (
        not changed.startswith("data.validation_sets")
    ):
        return set(DataConfig.auto_keys())
    if changed in ("data.packing", "data.isolate_documents", "data.tokenizer"):
        return {"data.documents"} if saved.get("data.documents") == "file" else set()
    if changed in ("router", "model.moe.groups", "model.moe.top_groups"):
        return {"model.moe.group_scores"}
    if changed == "model.init_from" and not saved.get(changed):
        usual = Config.auto_keys()
        return {
            name
            for name in (*FINETUNE, "model.moe.balance_weight", "model.moe.z_weight", "model.implementation")
            if saved.get(name) == usual[name]
        }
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
    order = [each for each in content.pop("defaults", None) or () if isinstance(each, str)]
    content.pop("hydra", None)
    values: dict[str, Any] = {}
    section = (package or group).removeprefix("_global_").lstrip(".")
    for base in dict.fromkeys([*order, "_self_"]):
        if base in presets:
            values |= _preset_values(presets, group, base)
        elif base == "_self_":
            with contextlib.suppress(ConfigError):  # it is refused when it is chosen
                values |= _flat({section: content} if section else content)
    return values


def _of_keys(overrides: Iterable[Override]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value, for_hydra in overrides if not for_hydra]


def _on_the_line(overrides: Iterable[Override]) -> dict[str, Any]:
    return _flat({name: value for name, value in _of_keys(overrides) if name in KEYS or keys_in(name, KEYS)})


def _with(values: dict[str, Any], changes: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    for name, value in changes:
        assign(values, str(name), value, KEYS)
    return values


def _flat(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return _with({}, tree.items())


def _refuse_dots(tree: dict[Any, Any], prefix: str = "") -> None:
    """Hydra merges files level by level, so a dotted name would not take its place in their order."""
    for name, value in tree.items():
        if "." in str(name):
            raise ConfigError(f"Nest the key {prefix}{name}, one name on each level: Hydra reads no dots in this file.")
        if isinstance(value, dict) and f"{prefix}{name}" not in KEYS:
            _refuse_dots(value, f"{prefix}{name}.")


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def _of_hydra(content: dict[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in content.items() if str(name).partition(".")[0] == "hydra"}


def _without_hydra(tree: DictConfig, **options: Any) -> dict[str, Any]:
    content: Any = OmegaConf.to_container(tree, **options)
    return {name: value for name, value in content.items() if name != "hydra"}


def _read_config(folder: Path, name: str) -> dict[Any, Any]:
    file = folder / (name if Path(name).suffix.lower() in (".yaml", ".yml") else f"{name}.yaml")
    if not file.is_file():
        raise ConfigError(f"The config file {file} does not exist.")
    content, _ = read_yaml(file)
    check_hydras_keys(content)
    for key, value in content.items():
        if (inside := keys_in(key, KEYS)) and not isinstance(value, dict):
            raise ConfigError(
                f"In {file}, {key} is a section, and must hold keys such as {inside[0]}."
                " Choose a preset on the command line, as in model=small."
            )
    return content
