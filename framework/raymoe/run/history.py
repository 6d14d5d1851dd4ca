"""metrics.jsonl: one object for each logged step, each step once and in order. It may have gigabytes.

So nothing here holds it whole, a resume reads it from its end, and a long one has an index with its curves.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from raymoe.config import TrainingError
from raymoe.output import tell
from raymoe.run.lock import RunLock
from raymoe.storage import StoragePath, reason
from raymoe.storage.growing import growing, join
from raymoe.storage.parts import Parts

Record = dict[str, Any]

METRICS, INDEX = "metrics.jsonl", "metrics-index.jsonl"
INDEX_FORMAT = 1  # the index only saves time, so lines of another format are passed over
INDEX_FROM = 2**23  # bytes. A shorter file is read in no time
READ_BYTES = 2**22
UPLOAD_EVERY_S = 5.0
UPLOAD_SHARE = 0.05  # of the time, at most, however slow the store is
_DETAIL = re.compile(r"(layer|worker)\d+/")
_OTHER_KEY = re.compile(rb', ?"(?!layer\d+/)')
_KEY_AND_VALUE = re.compile(rb'"[^"]*": ?(\[[^\]]*\]|[^,}]*)')


class Summary(NamedTuple):
    """A record without the keys of each layer and worker, and the bytes of the file that hold it whole."""

    start: int
    end: int
    record: Record


class History:
    """Reads it, wherever it is."""

    def __init__(self, run_dir: StoragePath | Path) -> None:
        self.path, self.index = StoragePath(run_dir) / METRICS, StoragePath(run_dir) / INDEX

    def records(self, after: int = 0) -> Iterator[Record]:
        file = self.path.parts()
        start = _last_where(file, lambda record: record["step"] <= after)[1] if after else 0
        return filter(None, (parse(line) for _, line in _lines(file, start, file.size)))

    def last(self) -> Record:
        """Empty if there is none."""
        return _last_where(self.path.parts(), lambda record: True)[0]

    def is_empty(self) -> bool:
        return not self.last()

    def summaries(self, file: Parts) -> Iterator[Summary]:
        """Of every record in `file`, which is `path.parts()`. What the index lacks is read from the file."""
        index, position = self.index.parts(), 0
        newest = _last_where(index, lambda entry: _is_within(entry, file.size))[0]
        if newest and _summary(parse(file.read(newest["start"], newest["end"]))) == newest["record"]:  # else, edited
            for _, line in _lines(index, 0, index.size):
                if _is_within(entry := parse(line), file.size) and entry["start"] >= position:
                    yield from _summaries(file, position, entry["start"])
                    yield Summary(entry["start"], position := entry["end"], entry["record"])
        yield from _summaries(file, position, file.size)

    def is_in_parts(self) -> bool:
        return len(self.path.part_starts()) > 1

    def join(self, may_write: Callable[[], None]) -> None:
        """For a run in a bucket that has finished, so that other programs find every step in the one file."""
        try:
            join(self.path, may_write)
        except OSError as error:
            tell(f"Could not join the parts of {self.path}: {reason(error)}. The same command tries again.")


class HistoryWriter:
    """For the one worker that writes it, which rewinds it first."""

    def __init__(self, lock: RunLock) -> None:
        self._history = History(lock.folder)
        self._file, self._index = growing(self._history.path, lock.check), growing(self._history.index, lock.check)
        self._length, self._due = 0, 0.0 if lock.folder.remote else float("inf")

    def rewind(self, step: int) -> Record:
        """Forgets the steps after `step`, which will run again. Returns the last record that stays."""
        with self._explained():
            file, index = self._history.path.parts(), self._history.index.parts()
            last, length = _last_where(file, lambda record: record["step"] <= step) if step else ({}, 0)
            indexed = _last_where(index, lambda entry: _is_within(entry, length))[1]
            for writer, parts, end in (self._index, index, indexed), (self._file, file, length):
                ending = b"\n" * (end > 0 and parts.read(end - 1, end) != b"\n")
                writer.cut(end)
                if ending:
                    writer.append(ending)
        self._length = length + len(ending)
        return last

    def append(self, record: Record) -> None:
        line, start = _line(record), self._length
        self._length += len(line)
        with self._explained():
            self._file.append(line)
            if self._length > INDEX_FROM:
                entry = {"format": INDEX_FORMAT, "step": record["step"], "start": start, "end": self._length}
                self._index.append(_line(entry | {"record": _summary(record)}))
        if time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._upload, name="raymoe-metrics", daemon=True).start()

    def sync(self) -> None:
        """Called, from any thread, before a checkpoint, which must never be ahead of the history."""
        with self._explained():
            self._file.sync()
            if self._length > INDEX_FROM:
                self._index.sync()

    def _upload(self) -> None:
        start = time.monotonic()
        with suppress(TrainingError):  # the next checkpoint tries again, and must succeed
            self.sync()
        self._due = start + max(UPLOAD_EVERY_S, (time.monotonic() - start) / UPLOAD_SHARE)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = self._history.path
            raise TrainingError(f"Could not write {path}: {reason(error)}. The checkpoints are whole.") from error


def parse(line: bytes) -> Record:
    """Empty for a line that is blank, cut by a crash, or still being written."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    step = record.get("step") if isinstance(record, dict) else None
    return record if isinstance(step, int) and 0 <= step < 2**63 else {}


def _line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"


def _summary(record: Record) -> Record:
    return {name: value for name, value in record.items() if not _DETAIL.match(name)}


def _is_within(entry: Record, length: int) -> bool:
    match entry:
        case {"format": found, "start": int(), "end": int(end), "record": {"step": int()}}:
            return found == INDEX_FORMAT and end <= length
    return False


def _summaries(file: Parts, start: int, end: int) -> Iterator[Summary]:
    for at, line in _lines(file, start, end):
        if record := parse(_without_layers(line)) or parse(line):
            yield Summary(at, at + len(line), _summary(record))


def _without_layers(line: bytes) -> bytes:
    """The `layerN/` keys are cut out unparsed, if they stand together: a loss or a callback may add a like name."""
    first = line.rfind(b",", 0, max(line.find(b'"layer'), 0))
    last = _KEY_AND_VALUE.match(line, line.rfind(b'"layer')) if first > 0 else None
    return line[:first] + line[last.end() :] if last and not _OTHER_KEY.search(line, first, last.end()) else line


def _lines(file: Parts, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Each with its offset."""
    rest = b""
    for offset in range(start, end, READ_BYTES):
        block, begin = rest + file.read(offset, min(offset + READ_BYTES, end)), 0
        while stop := block.find(b"\n", begin) + 1:
            yield start, block[begin:stop]
            start, begin = start + stop - begin, stop
        rest = block[begin:]
    if rest:
        yield start, rest


def _last_where(file: Parts, wanted: Callable[[Record], bool]) -> tuple[Record, int]:
    """The last such record and the offset of its end, or ({}, 0). It reads no further back than that."""
    start = end = file.size
    block = b""  # the bytes from `start`, of which those up to `end` are yet to be looked at
    while end:
        begin = block.rfind(b"\n", 0, max(end - start - 1, 0)) + 1
        if not begin and start:
            earlier = max(start - READ_BYTES, 0)
            block, start = file.read(earlier, start) + block[: end - start], earlier
        elif (record := parse(block[begin : end - start])) and wanted(record):
            return record, end
        else:
            end = start + begin
    return {}, 0
