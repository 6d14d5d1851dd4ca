"""Reads JSON records one at a time: from lines, or from an array of any size."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raymoe.data import record
from raymoe.data.record import BadFileError, BadRecordError, Columns, Found, Lines, Record, kind_of, not_text_in
from raymoe.data.text import CHUNK, ByteCounter, Extent

TOO_DEEP = "it is nested too deeply. Keep a record within 500 levels"
ONE_OBJECT = 'must be one whole object, as in {"text": "..."}'
LONGEST_WORD = 16  # characters of a value that is no string. An error nearer to the end of what was read may be a cut
_SIGN = re.compile(r"[^ \t\r\n\ufeff]")
# Python refuses very long integers. A raw tab in a string can only mean a tab.
DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits), strict=False)


def read_json(extent: Extent, _: Columns, counter: ByteCounter, lenient: bool) -> Iterator[Found]:
    if is_array(extent):
        yield from _Array(extent, counter).records()
        return
    for line in (lines := Lines(extent, counter, lenient)):
        if line := line.removeprefix("\ufeff").rstrip():  # files joined by `cat` have a mark at each seam
            yield lines.number, (lenient and not_text_in(line)) or _parse(line)


def is_array(extent: Extent) -> bool:
    parts = () if extent.start else extent.read(ByteCounter(), 1 << 12, checked=False)
    return next((found[0] for part in parts if (found := _SIGN.search(part))), None) == "["


def looks_like_jsonl(key: str, file: Path) -> bool:
    whole = Extent(key, file, 0, file.stat().st_size)
    if next(whole.read(ByteCounter(), 1), "") != "{":
        return False
    first = _parse(next(whole.read(ByteCounter(), record.LARGEST_RECORD, by_line=True)))
    return isinstance(first, dict) and bool(first)


def _parse(line: str) -> Record | BadRecordError:
    try:
        value = DECODER.decode(line)
    except RecursionError:
        return BadRecordError(TOO_DEEP)
    except json.JSONDecodeError as error:
        way_out = ". Records that span lines must be in an array: `jq -s .` makes one" if line.strip() == "{" else ""
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadRecordError(f"it is not JSON ({cause}). Each line {ONE_OBJECT}{way_out}")
    return value if isinstance(value, dict) else BadRecordError(f"it is {kind_of(value)}. Each line {ONE_OBJECT}")


class _Array:
    """`json.load` would hold the whole file, so this hands the decoder one element at a time."""

    def __init__(self, extent: Extent, counter: ByteCounter) -> None:
        self._parts = extent.read(counter, CHUNK)
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Found]:
        self._take("[")
        number = 0
        while not self._take("]"):
            if number and not self._take(","):
                found = repr(self._peek()) if self._peek() else "the end of the file"
                raise BadFileError(self._line, f"it is not JSON: {found} comes after record {number}, and not , or ]")
            number += 1
            self._peek()
            place, value = f"line {self._line}, record {number}", self._value(number)
            yield (
                place,
                value if isinstance(value, dict) else BadRecordError(f"it is {kind_of(value)}, and {ONE_OBJECT}"),
            )
        if self._peek():
            raise BadFileError(self._line, f"more follows the array. Give one array, or lines: each {ONE_OBJECT}")

    def _value(self, number: int) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise BadFileError(self._line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if (error.pos > len(self._text) - LONGEST_WORD or "Unterminated" in error.msg) and self._read_more():
                    continue
                line = self._line + error.doc.count("\n", self._at, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise BadFileError(line, f"record {number} is not JSON ({cause})") from None
            if end < len(self._text) - LONGEST_WORD or not self._read_more():  # a number may go on
                self._move_to(end)
                return value

    def _peek(self) -> str:
        """The next sign that is no whitespace, or nothing at the end."""
        while not (found := _SIGN.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        self._at += found
        return found

    def _move_to(self, at: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, at), at

    def _read_more(self) -> bool:
        """As much again as is held, so that a long record is parsed only a few times."""
        held = len(self._text) - self._at
        if held > record.LARGEST_RECORD:
            raise BadFileError(self._line, f"a record is longer than the limit of {record.LARGEST_RECORD:,} characters")
        more = "".join(next(self._parts, "") for _ in range(held // CHUNK + 1))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
