"""Reads and writes every stored JSON file. An older version is brought to the newest here, and nowhere else.

A migration works on plain data, and spells out what the old version meant. It uses none of today's defaults or
classes, which may change. A file is migrated as it is read, and stays as it was on the disk.
"""

import dataclasses
import io
import json
import pickle
import reprlib
import typing
import zlib
from collections.abc import Callable
from types import UnionType
from typing import Any, Literal

from raymoe.config import ConfigError
from raymoe.storage import StoragePath

Kind = Literal["run", "source", "datasets", "checkpoint", "index", "tokens", "sweep", "lease", "turn", "wandb"]
Content = dict[str, Any]
Migration = Callable[[Content, StoragePath], Content]


def read_stored(file: StoragePath, kind: Kind) -> Content:
    """In the newest version. Raises ConfigError if the file is too new, and OSError or ValueError if it is damaged."""
    try:
        content = json.loads(file.read_bytes())
    except RecursionError:
        raise ValueError(f"{file.name} is nested too deeply") from None
    if not isinstance(content, dict) or type(version := content.get("format")) is not int or version < 1:
        raise ValueError(f"{file.name} has no format number")
    if version > newest(kind):
        raise ConfigError(f"{file} has format {version}, but this raymoe reads up to {newest(kind)}. Upgrade it.")
    if kind == "checkpoint" and content.pop("checksum", None) != _checksum(content):
        raise ValueError(f"{file.name} was altered")
    del content["format"]
    try:
        for migrate in _MIGRATIONS[kind][version - 1 :]:
            content = migrate(content, file)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file.name} is not of format {version}: {error!r}") from error
    return content


def typed(kind: Any, value: Any, name: str) -> Any:
    """Plain data as the annotation or the dataclass `kind` describes it. Raises ValueError, naming what does not fit.

    A file without a checksum may have been edited, and a wrong type would fail far from it, or not at all.
    """
    outer, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if outer is UnionType:  # only `X | None`
        return None if value is None else typed(inner[0], value, name)
    if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds = {field.name: field.type for field in dataclasses.fields(kind)}
        try:
            return kind(**{key: typed(kinds.get(key, Any), each, key) for key, each in value.items()})
        except TypeError as error:  # a field is missing, or unknown
            raise ValueError(f"{name}: {error}") from None
    if outer is dict and isinstance(value, dict):
        return {key: typed(inner[1], each, key) for key, each in value.items()}
    if outer in (list, tuple) and isinstance(value, list | tuple):
        items = inner[:1] * len(value) if outer is list or inner[-1] is ... else inner
        if len(items) == len(value):
            return outer(typed(item, each, name) for item, each in zip(items, value, strict=True))
    elif type(value) in (int, bool) and kind in (int, float):
        if type(value) is int and value >= 0:  # all are counts
            return value
    elif kind is Any or isinstance(value, outer):
        return value
    raise ValueError(f"{name} cannot be {reprlib.repr(value)}")


def encode_stored(kind: Kind, content: Content) -> bytes:
    content = {"format": newest(kind), **content}
    if kind == "checkpoint":
        content["checksum"] = _checksum(content)
    return json.dumps(content, indent=None if kind == "index" else 2).encode() + b"\n"


def write_stored(file: StoragePath, kind: Kind, content: Content) -> None:
    file.write_bytes(encode_stored(kind, content))


def newest(kind: Kind) -> int:
    return len(_MIGRATIONS[kind]) + 1


def read_index(file: StoragePath) -> Content:
    """A checkpoint's index of tensors, which format 1 kept only in torch's pickle beside it."""
    return read_stored(file, "index") if file.exists() else _index_of_1(file.parent / ".metadata")


def _checksum(content: Content) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


# Format 1 to 2.

_RULES_OF_1 = {"data.documents": "paragraph", "data.holdout": "tail", "model.moe.group_scores": None}
_RULES_OF_1 |= {"data.too_long": "split", "model.implementation": "raymoe", "train.frozen_precision": "full"}
_MANIFEST_OF_1: Content = {"reader": 1, "skipped": 0, "conversations": 0, "spelling": 0}
_MANIFEST_OF_1 |= {"learned_digest": None, "conversations_digest": None}
_DEFAULTS_OF_1 = {
    "optim.lr": 3e-3,
    "optim.weight_decay": 0.1,
    "model.moe.balance_weight": 0.01,
    "model.moe.z_weight": 0.001,
}


def _run_1_to_2(run: Content, file: StoragePath) -> Content:
    return run | {
        "config": run["config"] | _RULES_OF_1,
        "earlier": [],
        "corpus": _corpus_1_to_2(run["corpus"]),
        "forked_at": 0,
    }


def _corpus_1_to_2(corpus: Content) -> Content:
    """A folder was named by its origin alone, and no index was read. A resume finds out which part is plain text."""

    def part(old: Content, holdout: str | None) -> Content:
        manifest, shards = old["manifest"] | _MANIFEST_OF_1, [[*shard, 0] for shard in old["shards"]]
        reading: Content = {"indexed": False, "plain_text": False, "holdout": holdout, "kept": [], "fingerprints": ""}
        return old | {"origin": old["folder"], "manifest": manifest, "shards": shards} | reading

    validation = corpus["validation"]
    return {
        "parts": [part(each, None if validation else "tail") for each in corpus["parts"]],
        "weights": corpus["weights"],
        "validation": [part(validation, None)] if validation else [],
        "sets": [],
        "datasets": [],
        "chat_date": "auto",
        "isolate_documents": corpus["isolate_documents"],
        "documents": "paragraph",
        "holdout": "tail",
        "too_long": "split",
    }


def _tokens_1_to_2(manifest: Content, file: StoragePath) -> Content:
    return manifest | _MANIFEST_OF_1


def _checkpoint_1_to_2(manifest: Content, file: StoragePath) -> Content:
    """The position in the data followed from the step. No checkpoint was known to be healthy."""
    try:
        batch = json.loads((file.parent.parent.parent / "run.json").read_bytes())["config"]["train.global_batch"]
    except FileNotFoundError as error:
        raise ConfigError(f"{file.parent} cannot be read without the run.json of its run.") from error
    progress = manifest["progress"]
    added = {"position": progress["step"] * batch, "stopped": False, "callbacks": {}}
    label = manifest["label"] | {"healthy": 0}
    return manifest | {"progress": progress | added, "label": label, "frozen": None}


def _sweep_1_to_2(sweep: Content, file: StoragePath) -> Content:
    """Further trials are trained as the earlier ones were. Their own run.json says what `digest` did."""
    trials = [{name: value for name, value in trial.items() if name != "digest"} for trial in sweep["trials"]]
    return {
        "token": None,
        "auto": _DEFAULTS_OF_1 | _RULES_OF_1,
        "trials": [trial | {"differs": {}} for trial in trials],
    }


def _turn_1_to_2(turn: Content, file: StoragePath) -> Content:
    return turn | {"token": None}


def _index_of_1(file: StoragePath) -> Content:
    try:
        metadata = _IndexUnpickler(io.BytesIO(file.read_bytes())).load().state
        shapes = {name: list(each.state["size"]) for name, each in metadata["state_dict_metadata"].items()}
        places = {
            (key.state["fqn"], tuple(key.state.get("offset") or ())): info.state
            for key, info in metadata["storage_data"].items()
        }
        tensors: Content = {name: {"shape": shape, "chunks": []} for name, shape in shapes.items()}
        for name, each in metadata["state_dict_metadata"].items():
            for chunk in each.state["chunks"]:
                start, place = chunk.state["offsets"], places[name, tuple(chunk.state["offsets"])]
                where = {"file": place["relative_path"], "offset": place["offset"], "bytes": place["length"]}
                tensors[name]["chunks"].append({"start": list(start), "shape": list(chunk.state["sizes"]), **where})
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its index cannot be read: {error}") from error
    return {"tensors": tensors}


class _Inert:
    """Stands in for a class or a function of torch, and only keeps the fields that the pickle gives it."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    """Imports and calls nothing, so it runs no code from the folder, and holds whatever torch does to its classes."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "torch":
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint never needs")
        return tuple if (module, name) == ("torch", "Size") else _Inert


_MIGRATIONS: dict[Kind, list[Migration]] = {
    "run": [_run_1_to_2],
    "checkpoint": [_checkpoint_1_to_2],
    "tokens": [_tokens_1_to_2],
    "sweep": [_sweep_1_to_2],
    "source": [],
    "datasets": [],
    "index": [],
    "lease": [],
    "wandb": [],
    "turn": [_turn_1_to_2],
}
