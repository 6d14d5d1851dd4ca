"""Names the content of a source's files, without reading a large source again at each start."""

import contextlib
import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from raymoe.config import ConfigError
from raymoe.data.formats import compression_of, format_of
from raymoe.data.progress import Progress
from raymoe.data.sources import unreadable
from raymoe.data.spans import Span

LARGE = 256 << 20  # bytes, from which sizes and times are trusted to show a change
BLOCK = 1 << 18
START = 1 << 14
READERS = 8
SEEN = "seen"


class Stamps:
    """Files' sizes and times. For large files, a note in the cache holds the digest that they had with these."""

    def __init__(self, key: str, files: list[Path], cache: Path) -> None:
        self._key, self._files = key, [file.absolute() for file in files]
        self._stamps = self._stamp()
        self.size = sum(stamp[1] for stamp in self._stamps)
        self._note = cache / SEEN / digest_of(self._stamps)[:32]

    def confirm(self) -> None:
        if self._stamp() != self._stamps:
            raise ConfigError(f"{self._key}: the corpus changed while it was read. Try again once it is fully written.")

    def note(self, digest: str) -> None:
        if self.size >= LARGE and self.recall() != digest:
            with contextlib.suppress(OSError):  # a cache may be read-only
                self._note.parent.mkdir(exist_ok=True)
                self._note.write_text(digest)

    def recall(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if self.size >= LARGE and len(bytes.fromhex(digest := self._note.read_text())) == 32:
                return digest
        return None

    def _stamp(self) -> list[tuple[str, int, int, int]]:
        try:
            found = [(str(file), os.stat(file)) for file in self._files]
        except OSError as error:
            raise unreadable(self._key, error.filename, error.strerror) from error
        # Tools set the time of modification back, but none can set the time of change.
        return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in found]


class Content(Stamps):
    """A source's files as they are now."""

    def __init__(self, key: str, files: list[Path], cache: Path) -> None:
        super().__init__(key, files, cache)
        sizes = {file: stamp[1] for file, stamp in zip(self._files, self._stamps, strict=True)}
        last = next((file for file in reversed(sizes) if sizes[file]), None)
        self.spans = tuple(Span(key, file, 0, size, last=file == last) for file, size in sizes.items())
        self.digest = self.recall() or self._read()

    def remember(self) -> None:
        self.note(self.digest)

    def _read(self) -> str:
        lock, ended = threading.Lock(), threading.Event()

        def describe(file: Path) -> tuple[str, str | None, str]:
            content = hashlib.sha256()
            try:
                with open(file, "rb") as stream:
                    while not ended.is_set() and (block := stream.read(BLOCK)):
                        content.update(block)
                        with lock:
                            progress.advance(len(block))
            except OSError as error:
                raise unreadable(self._key, file, error.strerror) from error
            return format_of(file), compression_of(file), content.hexdigest()

        with Progress(f"Hashing {self._key}", self.size) as progress, ThreadPoolExecutor(READERS) as pool:
            try:
                return digest_of(list(pool.map(describe, self._files)))
            finally:
                ended.set()  # or Ctrl-C would wait for the files that are being read


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def start_digest(file: Path, key: str) -> str:
    """Tells most files apart, without reading them through."""
    try:
        with open(file, "rb") as stream:
            return hashlib.sha256(stream.read(START)).hexdigest()
    except OSError as error:
        raise unreadable(key, file, error.strerror) from error
