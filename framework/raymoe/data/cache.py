"""Writes a source's tokens into the cache, and knows files by their content without reading large ones again."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from raymoe.config import ConfigError
from raymoe.data.corpus import (
    CONVERSATIONS,
    ENDS,
    LEARNED,
    MANIFEST,
    POSITION,
    READER,
    RESPONSES,
    SKIPPED,
    TOKENS,
    Manifest,
    Part,
    file_digest,
)
from raymoe.data.files import compression_of, format_of, unreadable
from raymoe.data.text import Extent
from raymoe.data.tokenizing import Chunk
from raymoe.output import Progress
from raymoe.storage import commit

LARGE = 256 << 20  # bytes, from which sizes and times are trusted to show a change
HASHED_AT_ONCE = 1 << 18
START = 1 << 14
READERS = 8
SEEN, STAGING = "seen", ".raymoe-building-"
ABANDONED_AFTER_S = 3600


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
        self.extents = tuple(Extent(key, file, 0, size, last=file == last) for file, size in sizes.items())
        self.digest = self.recall() or self._read()

    def remember(self) -> None:
        self.note(self.digest)

    def _read(self) -> str:
        lock, ended = threading.Lock(), threading.Event()

        def describe(file: Path) -> tuple[str, str | None, str]:
            content = hashlib.sha256()
            try:
                with open(file, "rb") as stream:
                    while not ended.is_set() and (block := stream.read(HASHED_AT_ONCE)):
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


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Gives a staging folder. Its files move to `folder` if the block ends well, and else nothing is left."""
    try:
        existing = next(outer for outer in folder.parents if outer.exists())  # the same file system, and no new folder
        for outer in {existing, *folder.parents[:3]}:  # an earlier build may have found fewer folders
            _remove_abandoned(outer)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=existing) as temporary:
            staging = Path(temporary)
            yield staging
            commit(staging, folder, marker=MANIFEST)  # rival builders commit the same bytes, so they need no lock
    except OSError as error:
        raise ConfigError(
            f"data.cache: cannot write the tokens to {folder.parent}: {error.strerror}."
            " Set data.cache to another folder."
        ) from error


def write_chunks(
    chunks: Iterable[Chunk], folder: Path, dtype: np.dtype, names: list[str], progress: Progress
) -> Manifest:
    """Writes the files that are in `names`, the reports of any bad records, and the manifest."""
    digests = {name: hashlib.sha256() for name in (TOKENS, *names)}
    tokens = documents = largest = skipped = conversations = spelling = 0
    with contextlib.ExitStack() as stack:
        streams = {name: stack.enter_context(open(folder / name, "wb")) for name in names}
        for chunk in chunks:
            positions = {ENDS: chunk.ends, RESPONSES: chunk.responses, CONVERSATIONS: chunk.conversations}
            arrays = {name: (values + tokens).astype(POSITION, copy=False) for name, values in positions.items()}
            arrays |= {TOKENS: chunk.tokens.astype(dtype.newbyteorder("<"), copy=False), LEARNED: chunk.learned}
            for name, digest in digests.items():
                digest.update(arrays[name].data)
                if name in streams:
                    streams[name].write(arrays[name].data)
            if chunk.skipped:
                with open(folder / SKIPPED, "a", encoding="utf-8", errors="backslashreplace") as reports:
                    reports.writelines(f"{report}\n" for report in chunk.skipped)
            tokens, documents = tokens + len(chunk.tokens), documents + len(chunk.ends)
            conversations, spelling = conversations + len(chunk.conversations), spelling + chunk.spelling
            largest, skipped = max(largest, int(chunk.tokens.max(initial=0))), skipped + len(chunk.skipped)
            progress.advance(chunk.size)
            os.utime(folder)
    found = {name: digest.hexdigest() for name, digest in digests.items()}
    manifest = Manifest(
        *(dtype.name, tokens, documents, largest, found[TOKENS], found[ENDS], found.get(RESPONSES), READER),
        *(skipped, conversations, spelling, found.get(LEARNED), found.get(CONVERSATIONS)),
    )
    manifest.write(folder)
    return manifest


def check_unaltered(part: Part, root: Path, *, shards: bool = False) -> None:
    """Reads the part's files, and on request its `.bin` shards, unless they are large and untouched since a check."""
    Manifest.read(root / part.folder)
    part.check(root)
    sources = [(Path(file), header) for file, _, header in part.shards if shards]
    stamps = _stamps(part, root, [file for file, _ in sources])
    if stamps.recall() != digest_of(part.files()):
        part.check(root, contents=True)
        if sources and file_digest(*sources) != part.manifest.tokens_digest:
            raise ConfigError(f"{part.key}: its .bin files have changed.")
        stamps.note(digest_of(part.files()))


def remember_unaltered(part: Part, root: Path) -> None:
    """For files that have just been written."""
    _stamps(part, root, []).note(digest_of(part.files()))


def _stamps(part: Part, root: Path, more: list[Path]) -> Stamps:
    return Stamps("data.cache", [*(root / part.folder / name for name in part.files()), *more], root)


def _remove_abandoned(folder: Path) -> None:
    """Frees the space of builders that were killed. A live one, perhaps on another machine, touches its folder."""
    for staging in folder.glob(STAGING + "*"):
        with contextlib.suppress(OSError):  # it has just finished, or is another user's
            if time.time() - staging.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(staging)
