"""Fills in the keys that `model.init_from` and `data.tokenizer` decide. It loads no torch, and no weights."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raymoe.config import ConfigError, DataConfig, ModelConfig
from raymoe.pretrained.adoption import adopt
from raymoe.pretrained.equivalence import DEFAULTS, SHAPES
from raymoe.pretrained.shards import check_weights
from raymoe.pretrained.source import Source
from raymoe.storage import StoragePath

if TYPE_CHECKING:  # these load numpy, which `launch plan` can spare
    from raymoe.data.tokenizer import Tokenizer
    from raymoe.run.saved import SavedRun

__all__ = ["check_weights", "derive_keys", "is_pretokenised", "lacks_tokenizer", "tokenizer_of", "with_index_types"]

BYTES = 256
SOURCES = ("model.init_from", "data.tokenizer")


def derive_keys(values: Mapping[str, Any], chosen: Collection[str] = ()) -> dict[str, Any]:
    """Takes and returns flat keys, some or all. A second call changes nothing.

    A key at its default gives way, unless it is among those that the user has `chosen`. A run that resumes, or a
    fork's parent, answers in place of the sources that it has kept.
    """
    values = with_index_types(values)
    names = [values.get(key) for key in SOURCES]
    if any(name == "" or not isinstance(name, str | None) for name in names):
        return dict(values)  # the config says what is wrong with them
    if set(names) <= {None, "bytes"}:
        return _derive(values, chosen, None)
    if holder := next(_holders(values, _named_runs(values)), None):
        return _derive(values, chosen, holder)
    try:
        return _derive(values, chosen, None)
    except ConfigError:  # the source may be gone, and the run's folder not known without it
        options = []
        for holder in _holders(values, _runs_around(values)):
            with suppress(ConfigError):
                options.append(_derive(values, chosen, holder))
        if not options:
            raise
        return min(options, key=lambda option: sum(option.get(name, own) != own for name, own in DEFAULTS.items()))


def _derive(values: Mapping[str, Any], chosen: Collection[str], holder: "SavedRun | None") -> dict[str, Any]:
    values, (init_from, tokenizer) = dict(values), (values.get(key) for key in SOURCES)
    if holder:
        if init_from:
            values = _adopt_as_before(holder, values, chosen)
        if tokenizer is None or _names(tokenizer, holder.config.data.tokenizer):
            values["data.tokenizer"] = holder.config.data.tokenizer
            vocab, held = values.get("model.vocab", ModelConfig.vocab), holder.config.model.vocab
            if vocab != held and (vocab != ModelConfig.vocab or "model.vocab" in chosen):
                raise ConfigError(f"model.vocab={vocab}, but {holder.dir} has {held}. Leave model.vocab out.")
            return values | {"model.vocab": held}
    elif init_from:
        source = Source(init_from)
        values = adopt(source, values, chosen)
        tokenizer = tokenizer or _own_tokenizer(source, values)
    if tokenizer:
        values["data.tokenizer"] = DataConfig(tokenizer=tokenizer).absolute().tokenizer
    elif is_pretokenised(values):
        return values
    return values | _vocab(values, fixed=bool(init_from) or "model.vocab" in chosen)


def _adopt_as_before(holder: "SavedRun", values: dict[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    stored = holder.config.flat()
    if (source := holder.source()) and source.name == stored["model.init_from"]:
        return adopt(source, values, chosen)
    left_open = [name for name in SHAPES if name not in chosen and values.get(name, DEFAULTS[name]) == DEFAULTS[name]]
    if "model.dense_layers" not in chosen and values.get("model.dense_layers") == values.get("model.layers", 0):
        left_open.append("model.dense_layers")  # `model=dense` ties it to a depth that is not the source's
    return values | {name: stored[name] for name in ("model.init_from", *left_open)}


def _named_runs(values: Mapping[str, Any]) -> Iterator[StoragePath]:
    from raymoe.run.saved import parse_fork_from

    for key in ("run.dir", "run.fork_from"):
        if isinstance(location := values.get(key), str) and location:
            with suppress(ConfigError):  # it is refused when the run is opened
                folder = parse_fork_from(location)[0]
                folder.check_reachable(key)
                yield folder


def _runs_around(values: Mapping[str, Any]) -> Iterator[StoragePath]:
    """The default folders, and the trials of sweeps."""
    with suppress(OSError):
        for folder in _named_runs(values) if values.get("run.dir") else StoragePath("runs").children():
            yield from (folder, *folder.children())


def _holders(values: Mapping[str, Any], folders: Iterator[StoragePath]) -> Iterator["SavedRun"]:
    """The runs there that have a checkpoint, and that began with the same model or else the same tokenizer."""
    from raymoe.run.saved import find_run

    key = next(key for key in SOURCES if values.get(key))
    for folder in folders:
        with suppress(ConfigError):
            if (saved := find_run(folder)) and _names(values[key], saved.config.flat()[key]) and saved.reached:
                yield saved


def _names(given: str, stored: str | None) -> bool:
    """A folder that is gone can no longer be told from an id."""
    return stored in (given, os.path.abspath(os.path.expanduser(given)))


def lacks_tokenizer(data: DataConfig) -> bool:
    return data.tokenizer is None and is_pretokenised(data.flat())


def tokenizer_of(saved: "SavedRun", named: str | None, special_tokens: bool | None = None) -> "Tokenizer":
    """A run's own, or the one that is `named` for a run on ids, which are not taken for bytes."""
    from raymoe.data.tokenizer import load_tokenizer

    data, vocab = saved.config.data, saved.config.model.vocab
    if not lacks_tokenizer(data):
        if named not in (None, data.tokenizer):
            raise ConfigError(f"data.tokenizer={named}, but run.dir={saved.dir} has its own. Leave the key out.")
        return saved.tokenizer(special_tokens)
    if named is None:
        raise ConfigError(
            f"run.dir={saved.dir} read .bin ids, and has no tokenizer. Set data.tokenizer to the folder or id of the"
            " one that made them, or to bytes."
        )
    specials = data.special_tokens if special_tokens is None else special_tokens
    if (tokenizer := load_tokenizer(named, specials)).vocab > vocab:
        raise ConfigError(f"data.tokenizer={named} has {tokenizer.vocab:,} ids, but the model has only {vocab:,}.")
    return tokenizer


def is_pretokenised(values: Mapping[str, Any]) -> bool:
    """Whether the data holds ids, which may come from a tokenizer that the config does not name."""
    sources = values.get("data.sources")
    entries = [entry for entry in sources if isinstance(entry, dict)] if isinstance(sources, list) else []
    return bool(values.get("data.bin_dtype")) or any(entry.get("bin_dtype") for entry in entries)


def with_index_types(values: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a source the `bin_dtype` of its Megatron index, so that the keys alone say that the data holds ids."""

    def dtype_of(path: object) -> str | None:
        if not (path and isinstance(path, str)) or values.get("data.bin_dtype") is not None:
            return None
        from raymoe.data.sources import indexed_dtype

        return indexed_dtype(path)

    def typed(entry: Any) -> Any:
        dtype = isinstance(entry, dict) and entry.get("bin_dtype") is None and dtype_of(entry.get("path"))
        return entry | {"bin_dtype": dtype} if dtype else entry

    if isinstance(sources := values.get("data.sources"), list):
        return {**values, "data.sources": [typed(entry) for entry in sources]}
    dtype = dtype_of(values.get("data.path"))
    return {**values, "data.bin_dtype": dtype} if dtype else dict(values)


def _own_tokenizer(source: Source, values: Mapping[str, Any]) -> str | None:
    if source.file("tokenizer.json"):
        return source.name
    if values["model.vocab"] == BYTES or is_pretokenised(values):
        return None
    raise source.refusal(
        f"has {values['model.vocab']:,} tokens, but no tokenizer.json. Set data.tokenizer to the folder or id of its"
        " tokenizer, or to bytes."
    )


def _vocab(values: Mapping[str, Any], fixed: bool) -> dict[str, Any]:
    name, vocab, needed = values.get("data.tokenizer") or "bytes", values.get("model.vocab", ModelConfig.vocab), BYTES
    if name != "bytes":
        from raymoe.data.tokenizer import load_tokenizer

        needed = load_tokenizer(name).vocab
        if vocab == ModelConfig.vocab and not fixed:
            return {"model.vocab": max(needed, vocab)}  # never fewer: a chosen 256 must survive a second call
    if isinstance(vocab, int) and vocab < needed:
        way_out = "Use the model's own tokenizer." if values.get("model.init_from") else "Leave model.vocab out."
        raise ConfigError(f"model.vocab={vocab} is below the {needed} ids of data.tokenizer={name}. {way_out}")
    return {}
