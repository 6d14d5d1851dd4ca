"""Reads a run that may still be training. It takes no lock, writes nothing there, and needs no torch."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.saving import check_location
from raymoe.data import Corpus
from raymoe.data.tokenizer import Tokenizer, load_tokenizer
from raymoe.migrations import read_stored
from raymoe.storage import Place, cause
from raymoe.train import mirror
from raymoe.train.history import History
from raymoe.train.shelf import Shelf, best

RECORD, TOKENIZER, SWEEP = "run.json", "tokenizer", "sweep.json"


@dataclass(frozen=True)
class SavedRun:
    config: Config  # as last trained, with run.dir where the folder is now
    dir: Place
    id: str
    corpus_record: dict[str, Any]

    def records(self) -> list[dict[str, Any]]:
        return History(self.dir).records()

    def lines(self) -> Iterator[bytes]:
        """Of metrics.jsonl, streamed. The last may be cut."""
        return History(self.dir).lines()

    @property
    def finished(self) -> bool:
        return any(label.step >= self.config.train.steps for label in Shelf(self.dir).labels())

    def step(self, which: str | int = "last") -> int:
        """The step of a sealed checkpoint: `last`, `best` or a number."""
        labels = Shelf(self.dir).labels()
        steps = [label.step for label in labels]
        if not steps:
            raise ConfigError(f"{self.dir} has no checkpoint yet.")
        if which == "last":
            return steps[-1]
        if which == "best" and (lowest := best(labels)):
            return lowest.step
        if isinstance(which, int) and which in steps:
            return which
        lacking = "no checkpoint with a val_loss" if which == "best" else f"no checkpoint of step {which}"
        raise ConfigError(f"{self.dir} has {lacking}. It has steps {', '.join(map(str, steps))}.")

    def tokenizer(self) -> Tokenizer:
        """From the run's own copy."""
        if self.config.data.tokenizer in (None, "bytes"):
            return load_tokenizer(None)
        if not (files := (self.dir / TOKENIZER).children()):
            raise ConfigError(f"{self.dir / TOKENIZER} is missing. Put {self.config.data.tokenizer}'s files there.")
        if not self.dir.remote:
            return load_tokenizer(str(self.dir / TOKENIZER), self.config.data.special_tokens)
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                file.copy_to(Place(folder) / file.name)
            return load_tokenizer(folder, self.config.data.special_tokens)

    def corpus(self) -> Corpus:
        """From the token cache, with no need for the text."""
        return mirror.fetch(self.corpus_handle(), mirror.shared_cache(self.config))

    def corpus_handle(self) -> Corpus:
        """Describes the corpus, and touches no file."""
        return Corpus.from_record(self.corpus_record, Path())


def read_run(location: str | Path | Place, key: str = "run.dir") -> SavedRun:
    """`key` is what the user called the location, for messages."""
    check_location(key, str(location))
    folder = Place(location)
    folder.check_reachable(key)
    if (saved := find_run(folder)) is None:
        if (folder / SWEEP).exists():
            raise ConfigError(f"{key}={folder} is a sweep. Name the folder of one of its trials.")
        raise ConfigError(f"{key}={folder} is not a run: it has no {RECORD}.")
    return saved


def find_run(folder: Place) -> SavedRun | None:
    try:
        record = read_stored(folder / RECORD, "run")
        config = Config.from_stored(_moved(record["config"], folder))
        if not re.fullmatch(r"\w+", record["id"]):  # it names local folders
            raise ValueError("its id is not a word")
        return SavedRun(config, folder, record["id"], dict(record["corpus"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {folder / RECORD}: {cause(error)}.") from error
    except ConfigError as error:
        raise ConfigError(f"{folder} cannot be opened: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / RECORD} is damaged, or is not raymoe's ({error}).") from error


def _moved(values: dict[str, Any], folder: Place) -> dict[str, Any]:
    """A sweep's trials share a cache beside them, which moves when the sweep does."""
    was, cache = Place(values["run.dir"]), values["data.cache"]
    if was != folder and cache == str(was.parent / "tokens") and (folder.parent / SWEEP).exists():
        cache = str(folder.parent / "tokens")
    return values | {"run.dir": str(folder), "data.cache": cache}
