"""Streams the text of a file, as it is or as documents that each end in one empty line, however it was saved."""

import dataclasses
import gzip
import importlib
import io
import itertools
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from raymoe.config import ConfigError
from raymoe.data.files import compression_of, unreadable
from raymoe.data.tokenizer import DOCUMENT_END

CHUNK = 1 << 18  # characters in memory at a time
LARGEST_WINDOW = 31  # log2 of zstd's, as `--long=31` writes. The library's default stops at 27
LFS_POINTER = "version https://git-lfs.github.com/spec/"
BLANK_LINES = re.compile(r"\n\s+\n")  # a lone empty line is right already, so it need not match
NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")


class ByteCounter:
    """Counts the bytes that were read from disk."""

    def __init__(self) -> None:
        self.size = 0

    def take(self) -> int:
        size, self.size = self.size, 0
        return size


@dataclass(frozen=True)
class Extent:
    """A file, or a range of it that can be tokenised alone: the unit of work, and where an error is reported."""

    key: str  # the config key that led here
    file: Path
    start: int  # in bytes. A Parquet extent has the row groups whose share of the file starts in it
    stop: int
    closes: bool = True  # it reaches the end of its file
    last: bool = False  # its file is the source's last

    def read(self, counter: ByteCounter, size: int, *, by_line: bool = False, checked: bool = True) -> Iterator[str]:
        """Its text in parts of at most `size` characters, which `by_line` end where lines do.

        Unless it is `checked`, what is not text is left for NOT_TEXT to find.
        """
        if not checked:
            yield from self._parts(counter, size, by_line, "surrogateescape")
            return
        try:
            for part in self._parts(counter, size, by_line, "strict"):
                if "\0" in part:  # it is valid UTF-8, but no text has it
                    raise self._not_text()
                yield part
        except UnicodeDecodeError:
            raise self._not_text() from None

    def lines_before(self) -> int:
        before = dataclasses.replace(self, start=0, stop=self.start)
        return sum(part.count("\n") for part in before._leniently()) if self.start else 0

    def text_before(self, characters: int) -> str:
        if not self.start:
            return ""
        before = dataclasses.replace(self, start=max(self.start - 4 * characters - 4, 0), stop=self.start)
        text = "".join(before._leniently())[-characters:]
        return text.encode(errors="ignore").decode()  # a stray byte is another extent's fault

    def _parts(self, counter: ByteCounter, size: int, by_line: bool, errors: str) -> Iterator[str]:
        compression, line = compression_of(self.file), 1
        damage: type[Exception] = EOFError
        try:
            with open(self.file, "rb") as file:
                raw: Any = _Window(file, self.start, self.stop, counter)
                if compression and self.stop:
                    raw, damage = _unpacked(io.BufferedReader(raw), compression)
                stream = io.TextIOWrapper(raw, "utf-8" if self.start else "utf-8-sig", errors)
                while part := stream.readline(size) if by_line else stream.read(size):
                    yield part
                    line += 1 if by_line else part.count("\n")
        except (OSError, EOFError, damage) as error:
            if isinstance(error, OSError) and (error.errno or not compression):
                raise unreadable(self.key, self.file, error.strerror) from error
            raise ConfigError(
                f"{self.key}: {self.file} is cut short, damaged or not {compression}, at or after line {line}"
                f" ({error}). Fetch it again, or leave it out with a glob."
            ) from error

    def _leniently(self) -> Iterator[str]:
        return self._parts(ByteCounter(), CHUNK, False, "surrogateescape")

    def _not_text(self) -> ConfigError:
        """Reads it again for the line, since the decoder's error has only a place in its own buffer."""
        line, cause = self.lines_before() + 1, "a stray byte"
        for part in self._leniently():
            if found := NOT_TEXT.search(part):
                line += part.count("\n", 0, found.start())
                cause = f"the stray byte {ord(found[0]) & 0xFF:#04x}"
                if "\0" in part[found.start() :].partition("\n")[0]:
                    cause = "a NUL byte, as binary and UTF-16 files do"
                break
            line += part.count("\n")
        return ConfigError(
            f"{self.key}: {self.file} is not UTF-8 text: line {line} has {cause}."
            " Save it as UTF-8, or leave it out with a glob."
        )


def _unpacked(packed: BinaryIO, compression: str) -> tuple[Any, type[Exception]]:
    """The stream, and the error by which its library reports damage."""
    if compression == "gzip":
        return gzip.open(packed), zlib.error
    if compression == "zstd":
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        return zstd.open(packed, options={zstd.DecompressionParameter.window_log_max: LARGEST_WINDOW}), zstd.ZstdError
    if compression == "xz":
        import lzma  # a Python may be built without these two

        return _Streams(packed, lzma.LZMADecompressor), lzma.LZMAError
    import bz2

    return _Streams(packed, bz2.BZ2Decompressor), OSError


class _Streams(io.RawIOBase):
    """All of a file's streams. After the first, `lzma.open` and `bz2.open` end silently at damage or at padding."""

    def __init__(self, packed: BinaryIO, decompressor: Callable[[], Any]) -> None:
        self._packed, self._decompressor, self._stream = packed, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            block = b""
            if self._stream.eof:
                block = self._stream.unused_data
                while not (block := block.lstrip(b"\0")):
                    if not (block := self._packed.read(CHUNK)):
                        return 0
                self._stream = self._decompressor()
            elif self._stream.needs_input and not (block := self._packed.read(CHUNK)):
                raise EOFError("it ends inside a stream")
            content = self._stream.decompress(block, len(buffer))
        buffer[: len(content)] = content
        return len(content)


class _Window(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, stop: int, counter: ByteCounter) -> None:
        file.seek(start)
        self._file, self._left, self._tally = file, stop - start, counter

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        self._tally.size += len(content)
        return len(content)


def read_whole(extent: Extent, counter: ByteCounter) -> Iterator[str]:
    """The extent's text in parts of bounded size, or none if the file has nothing but whitespace."""
    chunks = _decode(extent, counter)
    first = next(chunks, "")
    if extent.start or first.strip() or not all(chunk.isspace() for chunk in _decode(extent, ByteCounter())):
        yield first
        yield from chunks


def read_text(extent: Extent, counter: ByteCounter, lines: bool = False) -> Iterator[bytes]:
    """The extent's paragraphs or `lines` as UTF-8, in parts of bounded size that may begin and end anywhere."""
    chunks = _decode(extent, counter)
    return _normalise((chunk.replace("\n", DOCUMENT_END) for chunk in chunks) if lines else chunks)


def _decode(extent: Extent, counter: ByteCounter) -> Iterator[str]:
    for number, chunk in enumerate(extent.read(counter, CHUNK)):
        if not (number or extent.start) and chunk.startswith(LFS_POINTER):
            raise ConfigError(f"{extent.key}: {extent.file} is only a pointer of Git LFS. Run `git lfs pull`.")
        yield chunk


def _normalise(chunks: Iterable[str]) -> Iterator[bytes]:
    # The last two characters of output are all that the pattern needs to know of earlier chunks.
    before = DOCUMENT_END
    # Whitespace that starts a line waits here until the line proves to have text. It may be of any length.
    with tempfile.SpooledTemporaryFile(CHUNK) as indent:
        for chunk in itertools.chain(chunks, [DOCUMENT_END]):
            first_line, line_ends, _ = chunk.partition("\n")
            has_text = bool(first_line.strip())
            if has_text or line_ends:
                indent.seek(0)
                if has_text:
                    yield from iter(lambda: indent.read(CHUNK), b"")
                indent.seek(0)
                indent.truncate()

            text = BLANK_LINES.sub(DOCUMENT_END, before + chunk)
            lines, newline, last_line = text.rpartition("\n")
            if newline and last_line.isspace():
                indent.write(last_line.encode())
                text = lines + newline
            yield text[len(before) :].encode()
            before = text[-len(before) :]
