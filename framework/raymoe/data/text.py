"""Streams a text file, as it is or as documents that each end in one empty line, however the file was saved."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator

from raymoe.config import ConfigError
from raymoe.data.spans import Span, Tally
from raymoe.data.tokenizer import DOCUMENT_END

CHUNK = 1 << 18  # characters in memory at a time
LFS_POINTER = "version https://git-lfs.github.com/spec/"
BLANK_LINES = re.compile(r"\n\s+\n")  # a lone empty line is right already, so it need not match


def read_whole(span: Span, tally: Tally) -> Iterator[str]:
    """The span's text in parts of bounded size, or none if the file has nothing but whitespace."""
    chunks = _decode(span, tally)
    first = next(chunks, "")
    if span.start or first.strip() or not all(chunk.isspace() for chunk in _decode(span, Tally())):
        yield first
        yield from chunks


def read_text(span: Span, tally: Tally, lines: bool = False) -> Iterator[bytes]:
    """The span's paragraphs or `lines` as UTF-8, in parts of bounded size that may begin and end anywhere."""
    chunks = _decode(span, tally)
    return _normalise((chunk.replace("\n", DOCUMENT_END) for chunk in chunks) if lines else chunks)


def _decode(span: Span, tally: Tally) -> Iterator[str]:
    with span.open(tally) as stream:
        while chunk := stream.checked(stream.read(CHUNK)):
            if stream.line == 1 and not span.start and chunk.startswith(LFS_POINTER):
                raise ConfigError(f"{span.key}: {span.file} is only a pointer of Git LFS. Run `git lfs pull`.")
            yield chunk
            stream.line += chunk.count("\n")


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
