"""Fills in the keys that `model.init_from` and `data.tokenizer` decide. It loads no torch, and no weights."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raymoe.config import ConfigError, DataConfig, ModelConfig
from raymoe.config.data import is_pretokenised
from raymoe.config.keys import AUTO
from raymoe.config.overrides import spelled
from raymoe.config.presets import STANDS_FOR
from raymoe.hf.adoption import IMPLEMENTATION, adopt
from raymoe.hf.decoder_family import DEFAULTS, SHAPES
from raymoe.hf.source import Source
from raymoe.storage import StoragePath

if TYPE_CHECKING:  # it loads numpy, which `launch plan` can spare
    from raymoe.run.saved import SavedRun

BYTES = 256
SOURCES = ("model.init_from", "data.tokenizer")
NEW_TOKENS = "data.new_tokens"


def derive_keys(values: Mapping[str, Any], chosen: Collection[str] = ()) -> dict[str, Any]:
    """Takes and returns flat keys, some or all. A second call changes nothing.

    A key at its default gives way, unless it is among those that the user has `chosen`. A run that resumes, or a
    fork's parent, answers in place of the sources that it has kept.
    """
    for other, name in STANDS_FOR.items():
        if name in chosen and values.get(other) is not None:
            raise ConfigError(f"{other} takes the place of {name}, and both are set. Leave one out.")
    values = with_index_types(values)
    names = [values.get(key) for key in SOURCES]
    if any(name == "" or not isinstance(name, str | None) for name in names):
        return dict(values)  # the config says what is wrong with them
    if set(names) <= {None, "bytes"}:
        return _derive(values, chosen, None)
    if saved := next(_runs_with_the_source(values, _named_folders(values)), None):
        return _derive(values, chosen, saved)
    try:
        return _derive(values, chosen, None)
    except ConfigError:  # the source may be gone, and the run's folder not known without it
        options = []
        for saved in _runs_with_the_source(values, _candidate_folders(values)):
            with suppress(ConfigError):
                options.append(_derive(values, chosen, saved))
        if not options:
            raise
        return min(options, key=lambda option: sum(option.get(name, own) != own for name, own in DEFAULTS.items()))


def _derive(values: Mapping[str, Any], chosen: Collection[str], saved: "SavedRun | None") -> dict[str, Any]:
    values, (init_from, tokenizer) = dict(values), (values.get(key) for key in SOURCES)
    given = values.get("model.vocab", ModelConfig.vocab)
    given = None if given == ModelConfig.vocab and "model.vocab" not in chosen else given
    if saved:
        if init_from:
            values = _with_room(functools.partial(_adopt_as_before, saved), values, chosen)
        if tokenizer is None or _is_same_source(tokenizer, saved.config.data.tokenizer):
            values["data.tokenizer"] = saved.config.data.tokenizer
            if (tokens := saved.config.data.new_tokens) != _new_tokens(values):
                raise ConfigError(f"{saved.dir} has {NEW_TOKENS}={spelled(tokens)}, which cannot change. Repeat it.")
            if given not in (None, stored := saved.config.model.vocab):
                raise ConfigError(f"model.vocab={given}, but {saved.dir} has {stored}. Leave model.vocab out.")
            return values | {"model.vocab": stored}
    elif init_from:
        source = Source(init_from)
        values = _with_room(functools.partial(adopt, source), values, chosen)
        tokenizer = tokenizer or _own_tokenizer(source, values)
    if tokenizer:
        values["data.tokenizer"] = DataConfig(tokenizer=tokenizer).absolute().tokenizer
    elif is_pretokenised(values):
        return values
    values |= _vocab(values, fixed=bool(init_from) or "model.vocab" in chosen)
    if init_from and given not in (None, vocab := values["model.vocab"]):
        raise ConfigError(f"model.vocab={given}, but model.init_from and {NEW_TOKENS} need {vocab}. Leave it out.")
    return values


def _with_room(
    adopted: Callable[[dict[str, Any], Collection[str]], dict[str, Any]],
    values: dict[str, Any],
    chosen: Collection[str],
) -> dict[str, Any]:
    """With new tokens the source's vocabulary is only the least, so a larger one is no conflict."""
    if not _new_tokens(values):
        return adopted(values, chosen)
    return adopted(values | {"model.vocab": ModelConfig.vocab}, {*chosen} - {"model.vocab"})


def _new_tokens(values: Mapping[str, Any]) -> list[str] | None:
    return DataConfig(new_tokens=values.get(NEW_TOKENS)).new_tokens


def _adopt_as_before(saved: "SavedRun", values: dict[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    stored = saved.config.flat()
    if stored[IMPLEMENTATION] == "transformers" and values.get(IMPLEMENTATION, AUTO) == AUTO:
        values = values | {IMPLEMENTATION: "transformers"}
    if (source := saved.source()) and source.name == stored["model.init_from"]:
        return adopt(source, values, chosen)
    left_open = [name for name in SHAPES if name not in chosen and values.get(name, DEFAULTS[name]) == DEFAULTS[name]]
    if "model.dense_layers" not in chosen and values.get("model.dense_layers") == values.get("model.layers", 0):
        left_open.append("model.dense_layers")  # `model=dense` ties it to a depth that is not the source's
    return values | {name: stored[name] for name in ("model.init_from", *left_open)}


def _named_folders(values: Mapping[str, Any]) -> Iterator[StoragePath]:
    from raymoe.run.saved import parse_fork_from

    for key in ("run.dir", "run.fork_from"):
        if isinstance(location := values.get(key), str) and location:
            with suppress(ConfigError):  # it is refused when the run is opened
                folder = parse_fork_from(location)[0]
                folder.check_reachable(key)
                yield folder


def _candidate_folders(values: Mapping[str, Any]) -> Iterator[StoragePath]:
    """The default folders, and the trials of sweeps."""
    with suppress(OSError):
        for folder in _named_folders(values) if values.get("run.dir") else StoragePath("runs").children():
            yield from (folder, *folder.children())


def _runs_with_the_source(values: Mapping[str, Any], folders: Iterator[StoragePath]) -> Iterator["SavedRun"]:
    """The runs there that have a checkpoint, and that began with the same model or else the same tokenizer."""
    from raymoe.run.saved import find_run

    key = next(key for key in SOURCES if values.get(key))
    for folder in folders:
        with suppress(ConfigError):
            if (saved := find_run(folder)) and _is_same_source(values[key], saved.config.flat()[key]) and saved.reached:
                yield saved


def _is_same_source(given: str, stored: str | None) -> bool:
    """A folder that is gone can no longer be told from an id."""
    return stored in (given, os.path.abspath(os.path.expanduser(given)))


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
    if any(map(source.file, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        return source.name
    if values["model.vocab"] == BYTES or is_pretokenised(values):
        return None
    raise source.refusal(
        f"has {values['model.vocab']:,} tokens, but no tokenizer. Set data.tokenizer to the folder or id of its"
        " tokenizer, or to bytes."
    )


def _vocab(values: Mapping[str, Any], fixed: bool) -> dict[str, Any]:
    name, vocab, needed = values.get("data.tokenizer") or "bytes", values.get("model.vocab", ModelConfig.vocab), BYTES
    if (new_tokens := _new_tokens(values)) or name != "bytes":
        from raymoe.data.tokenizer import load_tokenizer

        needed = load_tokenizer(name, True, new_tokens).vocab
        if new_tokens and values.get("model.init_from") and vocab >= load_tokenizer(name, True).vocab:
            return {"model.vocab": max(needed, vocab)}
        if vocab == ModelConfig.vocab and not fixed:
            return {"model.vocab": max(needed, vocab)}  # never fewer: a chosen 256 must survive a second call
    if isinstance(vocab, int) and vocab < needed:
        way_out = "Use the model's own tokenizer." if values.get("model.init_from") else "Leave model.vocab out."
        raise ConfigError(f"model.vocab={vocab} is below the {needed} ids of data.tokenizer={name}. {way_out}")
    return {}
