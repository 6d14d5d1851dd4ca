"""A file, or a stretch of it that can be tokenised alone: the unit of work, and where an error is reported."""

import dataclasses
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from raymoe.config import ConfigError
from raymoe.data.formats import CSV, JSONL, PARQUET, compression_of, format_of
from raymoe.data.pieces import margin, safe_cut
from raymoe.data.sources import unreadable
from raymoe.data.tokenizer import Tokenizer

BLOCK = 1 << 16
LINE_END, CHARACTER = re.compile(r"\r\n?"), re.compile(r"\r\n|.", re.DOTALL)


class Tally:
    """Counts the bytes that were read from disk."""

    def __init__(self) -> None:
        self.size = 0

    def take(self) -> int:
        size, self.size = self.size, 0
        return size


@dataclass(frozen=True)
class Span:
    key: str  # the config key that led here
    file: Path
    start: int  # in bytes. A Parquet span has the row groups whose share of the file starts in it
    stop: int
    closes: bool = True  # it reaches the end of its file
    last: bool = False  # its file is the source's last

    @contextmanager
    def open(self, tally: Tally) -> Iterator["SpanText"]:
        try:
            with open(self.file, "rb") as file:
                raw: Any = _Window(file, self.start, self.stop, tally)
                if compression := compression_of(self.file):
                    import pyarrow

                    raw = pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, mode="r"), compression)
                # Bad bytes arrive as surrogates only so that the refusal can name their line.
                stream = SpanText(raw, encoding="utf-8" if self.start else "utf-8-sig", errors="surrogateescape")
                stream.span = self
                try:
                    yield stream
                except OSError as error:
                    if error.errno or not compression:
                        raise
                    raise ConfigError(
                        f"{self.key}: {self.file} is cut short, damaged or not {compression}, at or after line"
                        f" {stream.line} ({error}). Fetch it again, or leave it out with a glob."
                    ) from error
        except OSError as error:
            raise unreadable(self.key, self.file, error.strerror) from error

    def lines_before(self) -> int:
        if not self.start:
            return 0
        with Span(self.key, self.file, 0, self.start).open(Tally()) as stream:
            return sum(chunk.count("\n") for chunk in iter(lambda: stream.read(BLOCK), ""))

    def text_before(self, characters: int) -> str:
        if not self.start:
            return ""
        with Span(self.key, self.file, max(self.start - 4 * characters - 4, 0), self.start).open(Tally()) as stream:
            return stream.read()[-characters:].encode(errors="ignore").decode()  # a stray byte is another span's fault

    def split(self, size: int, documents: str | None, tokenizer: Tokenizer) -> Iterator["Span"]:
        """Spans of about `size` bytes that give the same tokens.

        A compressed file has no place to start in, and in CSV any line may lie inside quotes.
        """
        start, whole = self.start, compression_of(self.file) or format_of(self.file) == CSV
        while not whole and (stop := self._next_start(start + size, documents, tokenizer)) < self.stop:
            yield dataclasses.replace(self, start=start, stop=stop, closes=False)
            start = stop
        yield dataclasses.replace(self, start=start)

    def _next_start(self, position: int, documents: str | None, tokenizer: Tokenizer) -> int:
        if format_of(self.file) == PARQUET:
            return position
        boundary = re.compile(rb"\n" if format_of(self.file) == JSONL or documents == "line" else rb"\n\r?\n")
        with open(self.file, "rb") as stream:
            for offset in range(position, self.stop, BLOCK):
                stream.seek(offset)
                block = stream.read(BLOCK)
                if documents == "file":
                    if len(block) < BLOCK:  # too little to find a sure cut in
                        break
                    # The block's ends may halve a character, and the file may have CRLF where the tokenizer sees LF.
                    raw, edge = block.decode(errors="surrogateescape"), margin(tokenizer) + 4
                    text = LINE_END.sub("\n", raw).encode(errors="replace").decode()
                    if cut := safe_cut(text, edge, len(text) - edge, tokenizer):
                        return offset + len("".join(CHARACTER.findall(raw)[:cut]).encode(errors="surrogateescape"))
                elif found := boundary.search(block):
                    return offset + found.end()
        return self.stop


class SpanText(io.TextIOWrapper):
    span: Span
    line = 1  # within the span. The reader keeps it at the first line of what it has just read

    def checked(self, text: str) -> str:
        at, cause = text.find("\0"), "a NUL byte, as binary and UTF-16 files do"
        if at < 0:
            try:
                text.isascii() or text.encode()
                return text
            except UnicodeEncodeError as error:
                at, cause = error.start, f"the stray byte {ord(text[error.start]) & 0xFF:#04x}"
        line = self.span.lines_before() + self.line + text.count("\n", 0, at)
        raise ConfigError(
            f"{self.span.key}: {self.span.file} is not UTF-8 text: line {line} has {cause}."
            " Save it as UTF-8, or leave it out with a glob."
        )


class _Window(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, stop: int, tally: Tally) -> None:
        file.seek(start)
        self._file, self._left, self._tally = file, stop - start, tally

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        self._tally.size += len(content)
        return len(content)
