"""Cuts documents into short pieces: a tokenizer needs some hundred bytes of memory for each character it is given."""

import codecs
import re
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from raymoe.data.tokenizer import DOCUMENT_END, Tokenizer

PIECE = 1 << 13  # characters
CONTEXT = 64
# Places where a token ends, the surest first: between two words, after a word, and before any other sign.
CUTS = [re.compile(rf".*[^\W_](?={after})", re.DOTALL) for after in (r" [^\W_]", r"\s", r"\W")]
# For text with no spaces: before a line's end, after it, and anywhere. Only a tokenizer can say which of them is safe.
MORE_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?=\n)", r".*\n(?=\S)", r".+(?=.)")]
TRIES = 4  # of each kind


class Piece(NamedTuple):
    context: str  # the text just before, so that the piece is not encoded as the start of one. Empty at a start
    text: str
    opens: bool = False  # a document
    responds: bool = False  # opens the response of a pair
    closes: bool = False
    last: bool = False  # in the last file of a source


def record_pieces(records: Iterable[list[str]], tokenizer: Tokenizer) -> Iterator[Piece]:
    """A record is one text, or a prompt and a response. One with nothing but whitespace is no document."""
    for record in records:
        if all(text.isspace() or not text for text in record):
            continue
        for place, text in enumerate(record):
            rest = Piece(record[0][-CONTEXT:] if place else "", text, place == 0, place == 1, place == len(record) - 1)
            yield (yield from _shorten(rest, PIECE, tokenizer)) if len(text) > PIECE else rest


def text_pieces(parts: Iterable[bytes], tokenizer: Tokenizer | None) -> Iterator[Piece]:
    """Gives the pieces of `record_pieces`, for a stream of documents of any length that each end in an empty line."""
    rest = Piece("", "", opens=True)
    for part in codecs.iterdecode(parts, "utf-8"):
        *whole, last = (rest.text + part).split(DOCUMENT_END)
        for text in whole:
            piece = Piece(rest.context, text, rest.opens, False, True)
            yield (yield from _shorten(piece, PIECE, tokenizer)) if len(text) > PIECE else piece
            rest = Piece("", "", opens=True)
        rest = yield from _shorten(rest._replace(text=last), PIECE + 1, tokenizer)  # a newline may be half an end


def file_pieces(whole: Piece, parts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """The pieces of `whole`, whose text comes in `parts`. With no part there is no piece."""
    rest, part = whole, None
    for part in parts:
        rest = yield from _shorten(rest._replace(text=rest.text + part), PIECE, tokenizer)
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


def _shorten(piece: Piece, longest: int, tokenizer: Tokenizer | None) -> Generator[Piece, None, Piece]:
    """Yields pieces from the front until what is left, which it returns, is short. With no tokenizer, CUTS decide."""
    text, start = piece.text, 0
    while len(text) - start > longest + (margin(tokenizer) if tokenizer else 0):
        if tokenizer:
            stop = safe_cut(text, start + PIECE // 2, start + PIECE, tokenizer) or start + PIECE
        else:
            matches = (cut.match(text, start + PIECE // 2, start + PIECE) for cut in CUTS)
            stop = next((match.end() for match in matches if match), start + PIECE)
        yield piece._replace(text=text[start:stop], closes=False)
        piece, start = Piece(text[max(stop - CONTEXT, start) : stop], "", closes=piece.closes), stop
    return piece._replace(text=text[start:])
