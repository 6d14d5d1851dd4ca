"""Turns files into chunks of tokens, which join into the same tokens however the work was divided.

A tokenizer needs some hundred bytes of memory for each character, so it gets documents in short segments.
"""

import array
import codecs
import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from raymoe.data.chat_template import ChatTemplate, Rendered
from raymoe.data.conversations import columns_for, conversation_in
from raymoe.data.files import ARROW, CSV, JSONL, PARQUET, TEXT, compression_of, format_of
from raymoe.data.json_records import is_array
from raymoe.data.records import BadRecords, read_records, read_texts
from raymoe.data.text import ByteCounter, Extent, read_text, read_whole
from raymoe.data.tokenizer import DOCUMENT_END, ByteTokenizer, Tokenizer

SEGMENT = 1 << 13  # characters
CONTEXT = 64
# Places where a token ends, the surest first: between two words, after a word, and before any other sign.
CUTS = [re.compile(rf".*[^\W_](?={after})", re.DOTALL) for after in (r" [^\W_]", r"\s", r"\W")]
# For text with no spaces: before a line's end, after it, and anywhere. Only a tokenizer can say which of them is safe.
MORE_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?=\n)", r".*\n(?=\S)", r".+(?=.)")]
TRIES = 4  # of each kind
SEARCHED_AT_ONCE = 1 << 16  # bytes, for a place to split a file
LINE_END, CHARACTER = re.compile(r"\r\n?"), re.compile(r"\r\n|.", re.DOTALL)


class Segment(NamedTuple):
    context: str  # the text just before, so that the segment is not encoded as the start of one. Empty at a start
    text: str
    opens: bool = False  # a document
    responds: bool = False  # opens the response of a pair
    closes: bool = False
    last: bool = False  # in the last file of a source


def record_segments(records: Iterable[list[str]], tokenizer: Tokenizer) -> Iterator[Segment]:
    """A record is one text, or a prompt and a response. One with nothing but whitespace is no document."""
    for record in records:
        if all(text.isspace() or not text for text in record):
            continue
        for place, text in enumerate(record):
            rest = Segment(
                record[0][-CONTEXT:] if place else "", text, place == 0, place == 1, place == len(record) - 1
            )
            yield (yield from _shorten(rest, SEGMENT, tokenizer)) if len(text) > SEGMENT else rest


def text_segments(parts: Iterable[bytes], tokenizer: Tokenizer | None) -> Iterator[Segment]:
    """As `record_segments`, for a stream of documents of any length that each end in an empty line."""
    rest = Segment("", "", opens=True)
    for part in codecs.iterdecode(parts, "utf-8"):
        *whole, last = (rest.text + part).split(DOCUMENT_END)
        for text in whole:
            segment = Segment(rest.context, text, rest.opens, False, True)
            yield (yield from _shorten(segment, SEGMENT, tokenizer)) if len(text) > SEGMENT else segment
            rest = Segment("", "", opens=True)
        rest = yield from _shorten(rest._replace(text=last), SEGMENT + 1, tokenizer)  # a newline may be half an end


def file_segments(whole: Segment, parts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Segment]:
    """The segments of `whole`, whose text comes in `parts`. With no part there is no segment."""
    rest, part = whole, None
    for part in parts:
        rest = yield from _shorten(rest._replace(text=rest.text + part), SEGMENT, tokenizer)
    if part is not None:
        yield rest._replace(last=whole.last)


def margin(tokenizer: Tokenizer) -> int:
    """The characters that `safe_cut` must see on each side."""
    return max(CONTEXT, tokenizer.longest_added)


def safe_cut(text: str, start: int, stop: int, tokenizer: Tokenizer) -> int | None:
    """A late place between `start` and `stop` that no token spans."""
    reach = margin(tokenizer)
    for cut in (*CUTS, *MORE_CUTS):
        at = stop
        for _ in range(2 * reach if cut is MORE_CUTS[-1] else TRIES):  # enough to leave any added token
            if not (match := cut.match(text, start, at)):
                break
            at = match.end()
            before, around = text[max(at - reach, 0) : at], text[max(at - reach, 0) : at + reach]
            if cut in CUTS[:2] and not any(added in around for added in tokenizer.added):
                return at
            head, whole = tokenizer.encode_bare([before, around])
            if whole[: len(head)] == head:
                return at
    return None


def _shorten(segment: Segment, longest: int, tokenizer: Tokenizer | None) -> Generator[Segment, None, Segment]:
    """Yields segments from the front until what is left, which it returns, is short. With no tokenizer, CUTS decide."""
    text, start = segment.text, 0
    while len(text) - start > longest + (margin(tokenizer) if tokenizer else 0):
        if tokenizer:
            stop = safe_cut(text, start + SEGMENT // 2, start + SEGMENT, tokenizer) or start + SEGMENT
        else:
            matches = (cut.match(text, start + SEGMENT // 2, start + SEGMENT) for cut in CUTS)
            stop = next((match.end() for match in matches if match), start + SEGMENT)
        yield segment._replace(text=text[start:stop], closes=False)
        segment, start = Segment(text[max(stop - CONTEXT, start) : stop], "", closes=segment.closes), stop
    return segment._replace(text=text[start:])


def split_extent(whole: Extent, size: int, documents: str | None, tokenizer: Tokenizer) -> Iterator[Extent]:
    """Spans of about `size` bytes that give the same tokens.

    A compressed or Arrow file has no place to start in, and in CSV or a JSON array a line may lie inside a record.
    """
    start, kind = whole.start, format_of(whole.file)
    indivisible = compression_of(whole.file) or kind in (CSV, ARROW) or (kind == JSONL and is_array(whole))
    while not indivisible and (stop := _next_start(whole, start + size, documents, tokenizer)) < whole.stop:
        yield dataclasses.replace(whole, start=start, stop=stop, closes=False)
        start = stop
    yield dataclasses.replace(whole, start=start)


def _next_start(whole: Extent, position: int, documents: str | None, tokenizer: Tokenizer) -> int:
    if format_of(whole.file) == PARQUET:
        return position
    boundary = re.compile(rb"\n" if format_of(whole.file) == JSONL or documents == "line" else rb"\n\r?\n")
    with open(whole.file, "rb") as stream:
        for offset in range(position, whole.stop, SEARCHED_AT_ONCE):
            stream.seek(offset)
            block = stream.read(SEARCHED_AT_ONCE)
            if documents == "file":
                if len(block) < SEARCHED_AT_ONCE:  # too little to find a sure cut in
                    break
                # The block's ends may halve a character, and the file may have CRLF where the tokenizer sees LF.
                raw, edge = block.decode(errors="surrogateescape"), margin(tokenizer) + 4
                text = LINE_END.sub("\n", raw).encode(errors="replace").decode()
                if cut := safe_cut(text, edge, len(text) - edge, tokenizer):
                    return offset + len("".join(CHARACTER.findall(raw)[:cut]).encode(errors="surrogateescape"))
            elif found := boundary.search(block):
                return offset + found.end()
    return whole.stop


BATCH = 1 << 19  # characters that the tokenizer's threads share
SEGMENT_COST = 64  # what a segment weighs beside its text, in characters
AHEAD = 2  # batches that are encoded while the next is read
NONE = np.zeros(0, np.int64)
T = TypeVar("T")


class Chunk(NamedTuple):
    """It may begin and end inside a document. Positions count from its first token, and may lie past its last."""

    tokens: np.ndarray
    ends: np.ndarray  # just past the last token of each document that ends here
    responses: np.ndarray  # the first token of each response that starts here
    size: int  # bytes of the source that it accounts for
    skipped: tuple[str, ...] = ()  # a report for each bad record
    learned: np.ndarray = NONE  # from here on, only of conversations. True for each token of an assistant's turn
    conversations: np.ndarray = NONE  # as `ends`
    spelling: int = 0  # how many spell a special token


@dataclass(frozen=True)
class Job:
    """A source to tokenise. It pickles, so any machine that sees the files can do a part."""

    extents: tuple[Extent, ...]
    fields: tuple[str, ...]
    tokenizer: Tokenizer
    documents: str | None  # what one is in plain text
    max_bad_records: int = 0
    template: ChatTemplate | None = None  # where the records are conversations

    @property
    def size(self) -> int:
        return sum(extent.stop - extent.start for extent in self.extents)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tokenizer.vocab - 1)


Tokenize = Callable[[Job], Iterator[Chunk]]  # gives a job's chunks in order, from wherever it had them made


def tokenize_here(job: Job) -> Iterator[Chunk]:
    """On all of this machine's cores: `tokenizers` has its own threads."""
    counter, bad = ByteCounter(), BadRecords(job.max_bad_records)
    if job.template:
        yield from _chats(job, job.template, counter, bad)
        return
    if isinstance(job.tokenizer, ByteTokenizer) and format_of(job.extents[0].file) == TEXT:
        yield from (_files_as_bytes if job.documents == "file" else _text_as_bytes)(job, counter)
        return
    pending: collections.deque[Future[Chunk]] = collections.deque()
    with ThreadPoolExecutor(AHEAD) as pool:
        segments = (segment for extent in job.extents for segment in _segments(job, extent, counter, bad))
        for batch in _batches(segments, lambda each: len(each.text) + SEGMENT_COST):
            pending.append(pool.submit(_encode, job, batch, counter.take(), bad.take()))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def special_at_the_start(job: Job) -> str | None:
    """A special token that the first document spells, and that stays text. A template is in every one."""
    if job.template or job.tokenizer.matches_specials or isinstance(job.tokenizer, ByteTokenizer):
        return None
    first = next(_segments(job, job.extents[0], ByteCounter(), BadRecords(job.max_bad_records)), None)
    return job.tokenizer.special_in(first.text) if first else None


def _files_as_bytes(job: Job, counter: ByteCounter) -> Iterator[Chunk]:
    for extent in job.extents:
        text = None
        for text in read_whole(extent, counter):
            yield Chunk(np.frombuffer(text.encode(), np.uint8), NONE, NONE, counter.take())
        if text is not None and extent.closes:
            closing = np.array([] if extent.last else job.tokenizer.closing, np.uint8)
            yield Chunk(closing, np.array([len(closing)]), NONE, 0)


def _text_as_bytes(job: Job, counter: ByteCounter) -> Iterator[Chunk]:
    """The text already is the tokens, so no work need be done for each document."""
    last = b" "
    for part in itertools.chain.from_iterable(
        read_text(extent, counter, job.documents == "line") for extent in job.extents
    ):
        joined = np.frombuffer(last + part, np.uint8)  # a document's two newlines may lie in two parts
        newline = joined == ord("\n")
        yield Chunk(joined[1:], np.flatnonzero(newline[:-1] & newline[1:]) + 1, NONE, counter.take())
        last = part[-1:] or last


def _chats(job: Job, template: ChatTemplate, counter: ByteCounter, bad: BadRecords) -> Iterator[Chunk]:
    def rendered(record: dict[str, object]) -> Rendered:
        return template.render(conversation_in(record, job.fields[0]))

    wanted = columns_for(job.fields[0])
    chats = (each for extent in job.extents for each in read_records(extent, wanted, rendered, counter, bad))
    for batch in _batches(chats, lambda each: sum(len(sample.text) + SEGMENT_COST for sample in each.samples)):
        yield _encode_chats(job, template, batch, counter.take(), bad.take())


def _encode_chats(job: Job, template: ChatTemplate, batch: list[Rendered], size: int, bad: tuple[str, ...]) -> Chunk:
    tokens, learned, ends, responses = array.array(job.dtype.char), bytearray(), [], []
    for ids, mask in template.encode([sample for each in batch for sample in each.samples]):
        responses.append(len(tokens) + (int(mask.argmax()) if mask.any() else len(ids)))
        tokens.extend(ids)
        learned += mask.tobytes()
        ends.append(len(tokens))
    positions, lasts = np.array(ends, np.int64), np.cumsum([len(each.samples) for each in batch], dtype=np.int64) - 1
    chunk = Chunk(np.asarray(tokens), positions, np.array(responses, np.int64), size, bad, np.frombuffer(learned, bool))
    return chunk._replace(conversations=positions[lasts], spelling=sum(each.spells_a_token for each in batch))


def _segments(job: Job, extent: Extent, counter: ByteCounter, bad: BadRecords) -> Iterator[Segment]:
    if format_of(extent.file) != TEXT:
        return record_segments(read_texts(extent, job.fields, counter, bad), job.tokenizer)
    if job.documents != "file":
        lines = job.documents == "line"  # the cuts of `paragraph` are fixed, since stored runs depend on them
        return text_segments(read_text(extent, counter, lines), job.tokenizer if lines else None)
    whole = Segment(extent.text_before(CONTEXT), "", opens=not extent.start, closes=extent.closes, last=extent.last)
    return file_segments(whole, read_whole(extent, counter), job.tokenizer)


def _batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(job: Job, segments: list[Segment], size: int, skipped: tuple[str, ...]) -> Chunk:
    tokenizer, tokens, ends, responses = job.tokenizer, array.array(job.dtype.char), [], []
    texts = [segment.context + segment.text for segment in segments] + [
        segment.context for segment in segments if segment.context
    ]
    encoded = tokenizer.encode_bare(texts)
    contexts = iter(encoded[len(segments) :])
    for segment, ids in zip(segments, encoded, strict=False):
        if segment.context:
            before = next(contexts)
            ids = ids[len(before) :] if ids[: len(before)] == before else _apart(tokenizer, segment.text)
        if segment.opens:
            tokens.extend(tokenizer.opening_for(ids))
        if segment.responds:
            responses.append(len(tokens))
        tokens += array.array(tokens.typecode, ids)
        if segment.closes:
            if not segment.last or tokenizer.eos is not None:  # a blank line only separates
                tokens.extend(tokenizer.closing_for(ids))
            ends.append(len(tokens))
    return Chunk(np.asarray(tokens), np.array(ends, np.int64), np.array(responses, np.int64), size, skipped)


def _apart(tokenizer: Tokenizer, text: str) -> Sequence[int]:
    """For a cut that one token would span. After a sign that seldom merges, as a text's start may gain a space."""
    for sign in "\n\0":
        before, after = tokenizer.encode_bare([sign, sign + text])
        if after[: len(before)] == before:
            return after[len(before) :]
    return tokenizer.encode_bare([text])[0]
