"""A file that only grows at its end, or is cut back. Neither costs more when it is long, on a disk or in a bucket."""

import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from raymoe.storage import BLOCK, LARGEST_OBJECT, StoragePath

PART_BYTES = 2**23


class GrowingFile(Protocol):
    """`cut` comes first, and `sync` may come from another thread."""

    def cut(self, length: int) -> None: ...

    def append(self, content: bytes) -> None: ...

    def sync(self) -> None: ...


class OnDisk:
    """`may_write` raises if that right is gone."""

    def __init__(self, path: StoragePath, may_write: Callable[[], None]) -> None:
        self._path, self._may_write = path, may_write

    def cut(self, length: int) -> None:
        join(self._path, self._may_write)  # of a run that was copied from a bucket
        if length or self._path.exists():
            self._may_write()
            os.truncate(self._path, length)

    def append(self, content: bytes) -> None:
        self._may_write()
        with open(self._path, "ab") as stream:
            stream.write(content)

    def sync(self) -> None:
        self._may_write()
        with open(self._path, "ab") as stream:
            os.fsync(stream.fileno())


class InBucket:
    """An object cannot grow, so `sync` replaces the last part, and leaves it for good once it has PART_BYTES."""

    def __init__(self, path: StoragePath, may_write: Callable[[], None]) -> None:
        self._path, self._may_write = path, may_write
        self._start, self._tail, self._stored = 0, bytearray(), 0
        self._uploading = threading.Lock()

    def cut(self, length: int) -> None:
        with self._uploading:
            starts, parts = self._path.part_starts(), self._path.parts()
            last = max(start for start in starts if start <= length)
            self._start = last if length - last < PART_BYTES else length  # a long part stays, and is overlaid
            self._tail, self._stored = bytearray(parts.read(self._start, length)), length - self._start
            if length < parts.size or starts[-1] > length:
                self._may_write()
                for start in reversed([start for start in starts if start > length]):
                    self._path.part(start).remove()
                self._path.part(self._start).write_bytes(bytes(self._tail))

    def append(self, content: bytes) -> None:
        self._tail += content

    def sync(self) -> None:
        with self._uploading:
            self._may_write()
            if len(content := bytes(self._tail)) > self._stored:
                self._path.part(self._start).write_bytes(content)
                self._stored = len(content)
            if len(content) >= PART_BYTES:
                del self._tail[: len(content)]
                self._start, self._stored = self._start + len(content), 0


def growing(path: StoragePath, may_write: Callable[[], None]) -> GrowingFile:
    return (InBucket if path.remote else OnDisk)(path, may_write)


def join(path: StoragePath, may_write: Callable[[], None]) -> None:
    """Puts all the parts into the first. A bucket keeps an upload that was broken off, so nothing may break it off."""
    if len(path.part_starts()) == 1:
        return
    parts = path.parts()
    if parts.size >= LARGEST_OBJECT and path.remote:
        return
    with tempfile.TemporaryFile() as copy, ThreadPoolExecutor(1) as beyond_signals:
        for start in range(0, parts.size, BLOCK):
            copy.write(parts.read(start, start + BLOCK))
        copy.seek(0)

        def upload() -> None:
            with path.writing() as stream:
                while block := copy.read(BLOCK):
                    stream.flush()  # S3 would queue blocks without limit
                    stream.write(block)

        may_write()
        beyond_signals.submit(upload).result()
    path.remove_parts()
