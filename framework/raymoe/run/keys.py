"""What a command's keys mean for a stored run: which folder they name, what `auto` stands for, and what has changed.

It only reads, and needs no torch.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.data import SETS
from raymoe.config.keys import AUTO, Role, value_types
from raymoe.config.run import LORA
from raymoe.config.sizes import Architecture
from raymoe.hf.published import architecture_of, describe
from raymoe.hf.source import Source
from raymoe.run.fitting import for_conversations, steps_for, with_length
from raymoe.run.saved import SavedRun, find_run, parse_fork_from, read_run
from raymoe.storage import StoragePath

ROLES = Config.roles()
BALANCE, Z_WEIGHT, FROZEN_PRECISION = "model.moe.balance_weight", "model.moe.z_weight", "train.frozen_precision"


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same keys, with paths that hold in any working folder. A value that the config would refuse stays."""
    values = dict(values)
    with suppress(ConfigError):
        data = {name: value for name, value in values.items() if name.startswith(DataConfig.prefix)}
        values |= {name: value for name, value in DataConfig.from_flat(data).absolute().flat().items() if name in data}
    for name in ("run.dir", "run.fork_from", "data.cache"):
        if isinstance(values.get(name), str):
            values[name] = str(StoragePath(values[name]))
    return values


def default_name(values: Mapping[str, Any]) -> str:
    """A hash of the keys that decide the result. Defaults are left out, so a release that adds a key keeps it."""
    defaults = Config().flat()
    deciding = {
        name: value
        for name, value in with_absolute_paths(values).items()
        if value != defaults.get(name) and decides_result(name)
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:8]


def find_default_folder(
    values: Mapping[str, Any],
    named: Callable[[str], StoragePath],
    stored: Callable[[StoragePath], Mapping[str, Any] | None],
) -> StoragePath:
    """The folder that is `named` after these keys. A key may spell out what `auto` chose for an existing folder, whose
    name leaves that key out. So the folder is still found after the rule for `auto` has changed."""
    spelled = [name for name in Config.auto_keys() if values.get(name, AUTO) != AUTO and decides_result(name)]
    spellings = _spellings(values)
    for count, written in itertools.product(range(len(spelled) + 1), spellings):
        for names in itertools.combinations(spelled, count):
            folder = named(default_name({**written, **dict.fromkeys(names, AUTO)}))
            if (found := stored(folder)) is not None and all(found.get(name, AUTO) == values[name] for name in names):
                return folder
    return named(default_name(spellings[0]))


def _spellings(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A rate of 1 is one of 1.0, yet hashes otherwise. A new folder is named after the float, an older one either."""
    floats = {name: values.get(name) for name, field in Config.declared_keys() if float in value_types(field)}
    whole = {name: value for name, value in floats.items() if isinstance(value, int | float) and value % 1 == 0}
    as_float, as_int = ({**values, **{name: kind(value) for name, value in whole.items()}} for kind in (float, int))
    return list({default_name(each): each for each in (as_float, values, as_int)}.values())


def folder_of(config: Config) -> StoragePath:
    """`run.dir`, or else the folder in `runs/` that is named after the keys."""
    if config.run.dir:
        return StoragePath(config.run.dir)
    values = config.flat()
    if not (config.model.init_from or config.run.fork_from):  # nothing else could have decided them
        values |= {name: AUTO for name, value in config.defaults_here().items() if values[name] == value}

    def stored(folder: StoragePath) -> Mapping[str, Any] | None:
        saved = find_run(folder)
        return saved.config_at(0).flat() if saved else None

    return find_default_folder(values, lambda name: StoragePath("runs") / name, stored)


def resolve_auto(config: Config, resumed: SavedRun | None, reached: int = 0) -> Config:
    """`auto` takes the value that the run had when it `reached` its newest checkpoint, a parent's next, and today's
    rule last. The data's own keys may stay open until it is read."""
    if resumed:
        return fill_auto(as_begun(config, resumed), resumed.config_at(reached).flat())
    if config.run.fork_from:
        folder, named = parse_fork_from(config.run.fork_from)
        parent = read_run(folder, "run.fork_from")
        step = parent.step("last" if named is None else named)
        config = fill_auto(config, _inherited(parent.config_at(step), config))
    if config.model.init_from and AUTO in (config.model.moe.balance_weight, config.model.moe.z_weight):
        published = describe(Source(config.model.init_from))
        weights = {BALANCE: published.balance_weight, Z_WEIGHT: published.z_weight or None}
        if config.model.pretrained and not published.dense:  # its routers were shaped by no other loss
            weights = {name: float(weight or 0) for name, weight in weights.items()}
        config = fill_auto(config, {name: weight for name, weight in weights.items() if weight is not None})
    if config.freezes and config.model.starts_pretrained and config.train.frozen_precision == AUTO:
        config = fill_auto(config, {FROZEN_PRECISION: "bf16"} if Source(config.model.init_from or "").is_narrow else {})
    return config.resolved()


def as_begun(config: Config, saved: SavedRun) -> Config:
    """With the keys that the data of a run that has begun decides."""
    corpus, train, before = saved.corpus_handle(), config.train, saved.config.train
    config = for_conversations(config, corpus, saved.source() if corpus.has_chats else None, saved.config)
    if not (train.epochs or train.tokens):
        return with_length(config, None)
    if (train.epochs, train.tokens) == (before.epochs, before.tokens):
        return with_length(config, before.steps)
    asked = saved.config.with_keys({"train.epochs": train.epochs, "train.tokens": train.tokens})
    if config.data.named_datasets() != asked.data.named_datasets():  # what only the folder names is never imported
        raise ConfigError(f"The run in {saved.dir} was trained on other datasets. Use another run.dir.")
    return with_length(config, steps_for(asked, saved.corpus(), saved.forked_at))


def source_of(config: Config) -> Source | None:
    """`model.init_from`, as the run or its parent has kept it, if either has begun."""
    if not config.model.init_from:
        return None
    with suppress(ConfigError):
        for folder in folder_of(config), *([parse_fork_from(config.run.fork_from)[0]] if config.run.fork_from else []):
            if (saved := find_run(folder)) and saved.reached and (kept := saved.source()):
                return kept
    return Source(config.model.init_from)


def architecture(config: Config) -> Architecture:
    """The shapes of any model but the user's own."""
    return architecture_of(config.model, None if config.model.is_decoder else source_of(config))


def begun_run(config: Config) -> SavedRun | None:
    folder = folder_of(config)
    folder.check_reachable("run.dir")
    saved = find_run(folder)
    return saved if saved and saved.has_begun else None


def preview(config: Config) -> Config:
    """What a training would resolve now. A run that cannot be read leaves `auto` as it is."""
    with suppress(ConfigError):
        resumed = begun_run(config)
        return resolve_auto(config, resumed, resumed.reached if resumed else 0)
    return config


def _inherited(parent: Config, fork: Config) -> dict[str, Any]:
    """How the parent cut and split its data says nothing of other data. Its files under another path are known only
    once they are read."""
    sources = (each.data.absolute().named_sources() for each in (parent, fork))
    old, new = ({source.path for key, source in each.items() if not key.startswith(SETS)} for each in sources)
    inherited = {
        name: value
        for name, value in parent.flat().items()
        if decides_result(name) and (old & new or not name.startswith("data."))
    }
    if (parent.lora, parent.train.freeze) != (fork.lora, fork.train.freeze):  # it may freeze what the parent trained
        inherited[FROZEN_PRECISION] = "full"
    return inherited | (LORA if fork.lora.rank and not parent.lora.rank else {})


def fill_auto(config: Config, given: Mapping[str, Any]) -> Config:
    """With the `given` values for its keys that are `auto`. They come from a stored run, so no limit judges them."""
    values = config.flat()
    open_keys = [name for name in Config.auto_keys() if values[name] == AUTO and name in given]
    return Config.from_stored(values | {name: given[name] for name in open_keys})


def changed_keys(before: Config, after: Config) -> dict[str, str]:
    """Each key that differs, with a phrase for messages. A folder may move, so `run.dir` is not among them."""
    old = before.flat()
    return {
        name: f"{name} from {old[name]} to {value}"
        for name, value in after.flat().items()
        if old[name] != value and name != "run.dir"
    }


def changed_results(before: Config, after: Config) -> dict[str, str]:
    """The changes after which the results of `before` are not those of `after`. Data is judged by its tokens."""
    return {
        name: text
        for name, text in changed_keys(before, after).items()
        if ROLES[name] not in (Role.NEUTRAL, Role.DATA) and name != "run.fork_from"
    }


def decides_result(name: str) -> bool:
    return name not in ROLES or ROLES[name].decides_result  # an unknown key is refused later
