"""Turns spans of files into chunks of tokens. Chunks join into the same tokens however the work was divided."""

import array
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raymoe.data.formats import CSV, JSONL, PARQUET, TEXT, format_of
from raymoe.data.pieces import CONTEXT, Piece, file_pieces, record_pieces, text_pieces
from raymoe.data.records import read_csv, read_jsonl, read_parquet
from raymoe.data.spans import Span, Tally
from raymoe.data.text import read_text, read_whole
from raymoe.data.tokenizer import ByteTokenizer, Tokenizer

BATCH = 1 << 19  # characters that the tokenizer's threads share
PIECE_COST = 64  # what a piece weighs beside its text, in characters
AHEAD = 2  # batches that are encoded while the next is read
READERS = {JSONL: read_jsonl, PARQUET: read_parquet, CSV: read_csv}
NONE = np.zeros(0, np.int64)


class Chunk(NamedTuple):
    """It may begin and end inside a document. Positions count from its first token, and may lie past its last."""

    tokens: np.ndarray
    ends: np.ndarray  # just past the last token of each document that ends here
    responses: np.ndarray  # the first token of each response that starts here
    size: int  # bytes of the source that it accounts for


@dataclass(frozen=True)
class Job:
    """A source to tokenise. It pickles, so any machine that sees the files can do a part."""

    spans: tuple[Span, ...]
    fields: tuple[str, ...]
    tokenizer: Tokenizer
    documents: str | None  # what one is in plain text

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tokenizer.vocab - 1)


Spread = Callable[[Job], Iterator[Chunk]]  # gives a job's chunks in order, from wherever it had them made


def tokenize_here(job: Job) -> Iterator[Chunk]:
    """On all of this machine's cores: `tokenizers` has its own threads."""
    tally = Tally()
    if isinstance(job.tokenizer, ByteTokenizer) and format_of(job.spans[0].file) == TEXT:
        yield from (_files_as_bytes if job.documents == "file" else _text_as_bytes)(job, tally)
        return
    pending: collections.deque[Future[Chunk]] = collections.deque()
    with ThreadPoolExecutor(AHEAD) as pool:
        for batch in _batches(piece for span in job.spans for piece in _pieces(job, span, tally)):
            pending.append(pool.submit(_encode, job, batch, tally.take()))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def special_at_the_start(job: Job) -> str | None:
    """A special token that the first document spells, and that stays text. A template is in every one."""
    if job.tokenizer.matches_specials or isinstance(job.tokenizer, ByteTokenizer):
        return None
    first = next(_pieces(job, job.spans[0], Tally()), None)
    return job.tokenizer.special_in(first.text) if first else None


def _files_as_bytes(job: Job, tally: Tally) -> Iterator[Chunk]:
    for span in job.spans:
        text = None
        for text in read_whole(span, tally):
            yield Chunk(np.frombuffer(text.encode(), np.uint8), NONE, NONE, tally.take())
        if text is not None and span.closes:
            closing = np.array([] if span.last else job.tokenizer.closing, np.uint8)
            yield Chunk(closing, np.array([len(closing)]), NONE, 0)


def _text_as_bytes(job: Job, tally: Tally) -> Iterator[Chunk]:
    """The text already is the tokens, so no work need be done for each document."""
    last = b" "
    for part in itertools.chain.from_iterable(read_text(span, tally, job.documents == "line") for span in job.spans):
        joined = np.frombuffer(last + part, np.uint8)  # a document's two newlines may lie in two parts
        newline = joined == ord("\n")
        yield Chunk(joined[1:], np.flatnonzero(newline[:-1] & newline[1:]) + 1, NONE, tally.take())
        last = part[-1:] or last


def _pieces(job: Job, span: Span, tally: Tally) -> Iterator[Piece]:
    if (kind := format_of(span.file)) != TEXT:
        return record_pieces(READERS[kind](span, job.fields, tally), job.tokenizer)
    if job.documents != "file":
        lines = job.documents == "line"  # the cuts of `paragraph` are fixed, since stored runs depend on them
        return text_pieces(read_text(span, tally, lines), job.tokenizer if lines else None)
    whole = Piece(span.text_before(CONTEXT), "", opens=not span.start, closes=span.closes, last=span.last)
    return file_pieces(whole, read_whole(span, tally), job.tokenizer)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + PIECE_COST
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(job: Job, pieces: list[Piece], size: int) -> Chunk:
    tokenizer, tokens, ends, responses = job.tokenizer, array.array(job.dtype.char), [], []
    texts = [piece.context + piece.text for piece in pieces] + [piece.context for piece in pieces if piece.context]
    encoded = tokenizer.encode_bare(texts)
    contexts = iter(encoded[len(pieces) :])
    for piece, ids in zip(pieces, encoded, strict=False):
        if piece.context:
            before = next(contexts)
            ids = ids[len(before) :] if ids[: len(before)] == before else _apart(tokenizer, piece.text)
        if piece.opens:
            tokens.extend(tokenizer.opening_for(ids))
        if piece.responds:
            responses.append(len(tokens))
        tokens += array.array(tokens.typecode, ids)
        if piece.closes:
            if not piece.last or tokenizer.eos is not None:  # a blank line only separates
                tokens.extend(tokenizer.closing_for(ids))
            ends.append(len(tokens))
    return Chunk(np.asarray(tokens), np.array(ends, np.int64), np.array(responses, np.int64), size)


def _apart(tokenizer: Tokenizer, text: str) -> Sequence[int]:
    """For a cut that one token would span. After a sign that seldom merges, as a text's start may gain a space."""
    for sign in "\n\0":
        before, after = tokenizer.encode_bare([sign, sign + text])
        if after[: len(before)] == before:
            return after[len(before) :]
    return tokenizer.encode_bare([text])[0]
