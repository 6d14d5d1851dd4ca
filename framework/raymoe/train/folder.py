"""A run's folder: claims it, checks that it belongs to this config, and records the config. It needs no torch."""

import dataclasses
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.yaml import to_yaml
from raymoe.data import Corpus, Rows, Spread, Stored
from raymoe.data.tokenizer import load_tokenizer
from raymoe.migrations import write_stored
from raymoe.storage import Place, cause, node_scratch
from raymoe.train import mirror
from raymoe.train.changes import absolute, changes, default_name, is_fixed
from raymoe.train.fork import find_origin
from raymoe.train.history import History
from raymoe.train.lock import Hold, locked
from raymoe.train.saved import RECORD, SWEEP, TOKENIZER, SavedRun, find_run
from raymoe.train.settle import check_weights, settle
from raymoe.train.shelf import Shelf

__all__ = ["Run", "default_name", "open_run"]


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths
    hold: Hold
    scratch: Path  # on the driver: the run's folder, or a local one for a run in S3
    id: str
    corpus: Corpus  # as the driver reads it
    finished: bool
    changes: list[str]  # keys that differ from those that the run last had, or from a new fork's parent
    notices: list[str]

    @property
    def dir(self) -> Place:
        return self.hold.folder

    def records(self) -> list[dict[str, Any]]:
        return History(self.dir).records()


@contextmanager
def open_run(config: Config, spread: Spread | None = None) -> Iterator[Run]:
    """Holds the folder's lock until the block ends. Whatever is refused is refused before anything is overwritten."""
    config = _resolved(config)
    folder = Place(config.run.dir or "")
    folder.check_reachable("run.dir")
    if config.data.cache:
        Place(config.data.cache).check_reachable("data.cache")
    with locked(folder) as hold:
        try:
            run = _claim(config, hold, spread)
        except OSError as error:
            raise ConfigError(f"run.dir={folder} cannot be written: {cause(error)}.") from error
        yield run


def _resolved(config: Config) -> Config:
    values = absolute(settle(config.flat()))
    values["run.dir"] = values["run.dir"] or str(Place("runs") / default_name(values))
    if values["run.dir"] == values["data.path"]:
        raise ConfigError(f"run.dir={values['run.dir']} is data.path too. Give the run a folder of its own.")
    return Config.from_flat(values).resolved()


def _claim(config: Config, hold: Hold, spread: Spread | None) -> Run:
    folder, shelf = hold.folder, Shelf(hold.folder)
    earlier = _earlier_run(config, folder)
    labels, steps = shelf.labels(), shelf.steps()
    begun = earlier if any(map(shelf.is_sealed, steps)) or not History(folder).is_empty() else None
    if begun:
        config = _resumable(config, begun)
    forgotten = _steps_to_forget(begun) if begun and not steps else 0
    starting = not (begun and steps)
    origin = find_origin(config) if starting and config.run.fork_from else None
    if not labels and not origin:
        check_weights(config.model)
    corpus = _corpus(config, begun, spread)
    finished = any(label.step >= config.train.steps and shelf.damage(label.step) is None for label in labels)
    run_id = earlier.id if earlier else secrets.token_hex(6)
    if not finished:
        _record(config, folder, run_id, corpus)
        mirror.publish(corpus, mirror.shared_cache(config))
    before, notices = begun.config if begun else config, []
    if origin:
        origin.copy_into(shelf)
        before, notices = dataclasses.replace(origin.parent.config, run=config.run), origin.notices
    if forgotten:
        notices = [
            f"There is no checkpoint, so the run starts again, and forgets its steps up to {forgotten}.",
            *notices,
        ]
    changed = list(changes(before, config).values())
    return Run(config, hold, _scratch(folder, run_id), run_id, corpus, finished, changed, notices)


def _earlier_run(config: Config, folder: Place) -> SavedRun | None:
    if earlier := find_run(folder):
        return earlier
    if (folder / SWEEP).exists():
        raise ConfigError(f"run.dir={folder} is a sweep. Add -m, or name the folder of one of its trials.")
    names = ["config.yaml", "metrics.jsonl", "checkpoints", *([TOKENIZER] if _copies_tokenizer(config, folder) else [])]
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"run.dir={folder} is not a raymoe run, yet holds {taken[0]}. Use another run.dir.")
    return None


def _resumable(config: Config, begun: SavedRun) -> Config:
    if config.run.fork_from is None:  # a fork need not name its parent again
        config = dataclasses.replace(config, run=begun.config.run)
    if fixed := [text for name, text in changes(begun.config, config).items() if is_fixed(name)]:
        raise ConfigError(
            f"run.dir={begun.dir} holds a different run: this command changes {', '.join(fixed)}. Use another run.dir."
        )
    return config


def _steps_to_forget(begun: SavedRun) -> int:
    """Of a run with no checkpoint. One that finished or passed two saves had some, so they were removed on purpose."""
    last, every = begun.records()[-1]["step"], begun.config.checkpoint.every
    if last > every and (last > 2 * every or last >= begun.config.train.steps):
        raise ConfigError(
            f"run.dir={begun.dir} has metrics up to step {last}, but its checkpoints are gone. Put them back, or use"
            " another run.dir. To start again here, remove metrics.jsonl."
        )
    return last


def _corpus(config: Config, begun: SavedRun | None, spread: Spread | None) -> Corpus:
    def check(corpus: Corpus) -> None:
        for split in ("train", "validation"):
            Rows(corpus, split=split, seq_len=config.model.seq_len, packing=config.data.packing)

    stored = Stored(begun.corpus_handle(), begun.config.data) if begun else None
    has_kin = config.run.fork_from or (Place(config.run.dir or "").parent / SWEEP).exists()
    return mirror.prepare(config, check, spread, stored, inherited=config.data.auto_keys() if has_kin else ())


def _record(config: Config, folder: Place, run_id: str, corpus: Corpus) -> None:
    write_stored(folder / RECORD, "run", {"id": run_id, "corpus": corpus.record(), "config": config.flat()})
    (folder / "config.yaml").write_bytes(to_yaml(config).encode())
    if _copies_tokenizer(config, folder):
        for name, content in load_tokenizer(config.data.tokenizer).files().items():
            (folder / TOKENIZER / name).write_bytes(content.encode())


def _copies_tokenizer(config: Config, folder: Place) -> bool:
    return config.data.tokenizer not in (None, "bytes", str(folder / TOKENIZER))


def _scratch(folder: Place, run_id: str) -> Path:
    scratch = node_scratch() / "runs" / run_id if folder.remote else Path(folder)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
