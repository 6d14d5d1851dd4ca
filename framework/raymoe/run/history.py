"""metrics.jsonl: one object for each logged step, each step once and in order."""

import io
import json
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from raymoe.config import TrainingError
from raymoe.run.lock import RunLock
from raymoe.storage import BLOCK, StoragePath, reason

UPLOAD_EVERY_S = 5.0
UPLOAD_SHARE = 0.05  # of the time, at most, however long the file grows


class History:
    """Reads the file wherever it is, and writes it on a file system. `may_write` raises if that right is gone."""

    def __init__(self, run_dir: StoragePath | Path, may_write: Callable[[], None] = lambda: None) -> None:
        self.path, self._may_write = StoragePath(run_dir) / "metrics.jsonl", may_write

    def lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.reading() as stream:
            yield from io.BufferedReader(stream, 2**23) if self.path.remote else stream  # type: ignore[type-var]

    def records(self) -> list[dict[str, Any]]:
        return [record for record, _ in _scan(self.lines())]

    def is_empty(self) -> bool:
        return next(_scan(self.lines()), None) is None

    def append(self, record: dict[str, Any]) -> None:
        with self._explained(), self._open() as stream:
            stream.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            stream.flush()

    def sync(self) -> None:
        """Called, from any thread, before a checkpoint, which must never be ahead of the history."""
        with self._explained(), self._open() as stream:
            os.fsync(stream.fileno())

    def rewind(self, step: int) -> dict[str, Any]:
        """Forgets the steps after `step`, which will run again. Returns the last record that stays."""
        last, length = {}, 0
        with self._explained(), self._open() as stream:
            stream.seek(0)
            for record, end in _scan(stream):
                if record["step"] <= step:
                    last, length = record, end
            stream.truncate(length)
            stream.seek(max(length - 1, 0))
            if stream.read(1) not in (b"", b"\n"):
                stream.write(b"\n")
            stream.flush()
        return last

    def _open(self) -> AbstractContextManager[BinaryIO]:
        self._may_write()
        return open(self.path, "ab+")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(f"Could not write {self.path}: {reason(error)}. The checkpoints are whole.") from error


class UploadedHistory(History):
    """An object cannot grow, so a local copy does, and replaces it from time to time."""

    def __init__(self, lock: RunLock) -> None:
        super().__init__(lock.folder, lock.check)
        self._uploading, self._due = threading.Lock(), 0.0
        self._copy = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._length = 0  # of its whole lines
        weakref.finalize(self, self._copy.close)
        with self._explained(), suppress(FileNotFoundError), self.path.reading() as stream:
            shutil.copyfileobj(stream, self._copy, BLOCK)

    def rewind(self, step: int) -> dict[str, Any]:
        last = super().rewind(step)
        self._length = self._copy.tell()
        return last

    def append(self, record: dict[str, Any]) -> None:
        super().append(record)
        self._length = self._copy.tell()
        if time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._try_to_sync, name="raymoe-metrics", daemon=True).start()

    def sync(self) -> None:
        with self._uploading, self._explained():
            start, length = time.monotonic(), self._length
            try:
                self._may_write()
                with self.path.writing() as stream:
                    for offset in range(0, length, BLOCK):
                        stream.flush()
                        stream.write(os.pread(self._copy.fileno(), min(BLOCK, length - offset), offset))
            finally:
                self._due = start + max(UPLOAD_EVERY_S, (time.monotonic() - start) / UPLOAD_SHARE)

    def _try_to_sync(self) -> None:
        with suppress(TrainingError):  # the next checkpoint tries again, and must succeed
            self.sync()

    def _open(self) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self._copy)


def open_history(lock: RunLock) -> History:
    """For the one worker that writes it, which rewinds it first."""
    return UploadedHistory(lock) if lock.folder.remote else History(lock.folder, lock.check)


def _scan(lines: Iterable[bytes]) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record, and the offset of its end."""
    end = 0
    for line in lines:
        end += len(line)
        try:
            record = json.loads(line)
        except ValueError:  # blank, or cut by a crash
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record, end
