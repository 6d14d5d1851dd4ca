"""What a command leaves open: the run's folder, and the keys that are `auto`. It only reads, and needs no torch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.keys import AUTO
from raymoe.pretrained.families import read_config
from raymoe.pretrained.source import Source
from raymoe.run.changes import decides_result, find_default
from raymoe.run.saved import SavedRun, find_run, fork_point, read_run
from raymoe.storage import Place

BALANCE = "model.moe.balance_weight"


def folder_of(config: Config) -> Place:
    if config.run.dir:
        return Place(config.run.dir)
    values = config.flat()
    if not (config.model.init_from or config.run.fork_from):  # nothing else could have decided them
        values |= {name: AUTO for name, value in config.defaults_here().items() if values[name] == value}

    def stored(folder: Place) -> Mapping[str, Any] | None:
        saved = find_run(folder)
        return saved.config_at(0).flat() if saved else None

    return find_default(values, lambda name: Place("runs") / name, stored)


def resolve(config: Config, begun: SavedRun | None, reached: int = 0) -> Config:
    """`auto` takes the value that the run had when it `reached` its newest checkpoint, a parent's next, and today's
    rule last. The data's own keys may stay open until it is read."""
    if begun:
        return filled(config, begun.config_at(reached).flat())
    if config.run.fork_from:
        folder, named = fork_point(config.run.fork_from)
        parent = read_run(folder, "run.fork_from")
        config = filled(config, _inherited(parent.config_at(parent.step("last" if named is None else named)), config))
    if config.model.init_from and config.model.moe.balance_weight == AUTO:
        weight = read_config(Source(config.model.init_from)).balance_weight
        config = filled(config, {} if weight is None else {BALANCE: weight})
    return config.resolved()


def preview(config: Config) -> Config:
    """What a training would resolve now. A run that cannot be read leaves `auto` as it is."""
    with suppress(ConfigError):
        folder = folder_of(config)
        folder.check_reachable("run.dir")
        saved = find_run(folder)
        begun = saved if saved and saved.has_begun else None
        return resolve(config, begun, begun.reached if begun else 0)
    return config


def _inherited(parent: Config, fork: Config) -> dict[str, Any]:
    """How the parent cut and split its data says nothing of other data. Its files under another path are known only
    once they are read."""
    old, new = ({source.path for source in each.data.absolute().named_sources().values()} for each in (parent, fork))
    return {
        name: value
        for name, value in parent.flat().items()
        if decides_result(name) and (old & new or not name.startswith("data."))
    }


def filled(config: Config, given: Mapping[str, Any]) -> Config:
    """With the `given` values for its keys that are `auto`. They come from a stored run, so no limit judges them."""
    values = config.flat()
    open_keys = [name for name in Config.auto_keys() if values[name] == AUTO and name in given]
    return Config.from_stored(values | {name: given[name] for name in open_keys})
