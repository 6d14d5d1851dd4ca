"""What the readers of all formats share: a record, the fields in it, and how it may be bad."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from raymoe.data.text import NOT_TEXT, ByteCounter, Extent

LARGEST_RECORD = 64 << 20  # characters of a JSON record, or of a value in a table
CHOOSE = "Choose with data.field, with data.messages_field, or with data.prompt_field and data.response_field"
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_KINDS |= dict.fromkeys((int, float), "a number")

Record = dict[str, Any]


class BadRecordError(Exception):
    """The cause, without the place. The records after it can still be read."""


class BadFileError(Exception):
    """The line or row, and a cause that leaves the rest of the file unreadable."""


Found = tuple[int | str, Record | BadRecordError]  # with the number of its line or row, or its place in words


class Columns(NamedTuple):
    """The fields to read. Unlike a JSON record, a table says at its start which it has."""

    required: tuple[str, ...]  # and they hold text
    optional: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)


class Lines:
    """An extent's lines, counted. If it is `lenient`, the reader must look for what is not text."""

    def __init__(self, extent: Extent, counter: ByteCounter, lenient: bool) -> None:
        self._lines = extent.read(counter, LARGEST_RECORD + 1, by_line=True, checked=not lenient)
        self.number = 0  # of the last one that was read

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            if len(line) > LARGEST_RECORD and not line.endswith("\n"):
                raise BadFileError(
                    self.number,
                    f"it is longer than the limit of {LARGEST_RECORD:,} characters."
                    " Put each record on its own line, and split long ones",
                )
            yield line


def not_text_in(text: str) -> BadRecordError | None:
    found = NOT_TEXT.search(text)
    return BadRecordError(f"it is not UTF-8 text: it has the byte {ord(found[0]) & 0xFF:#04x}") if found else None


def steps_of(field: str) -> list[str]:
    """`a.b[0]` is `a`, then `b`, then `0`."""
    return re.sub(r"\[(-?\d+)\]", r".\1", field).split(".")


def value_in(record: Record, field: str, noun: str = "field") -> Any:
    """A name that has dots in it goes before a path."""
    if field in record:
        return record[field]
    value: Any = record
    for depth, step in enumerate(steps := steps_of(field)):
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            outer = ".".join(steps[:depth])
            if isinstance(value, dict):
                has = f"The fields of {outer!r}" if depth else f"Its {noun}s"
                raise BadRecordError(f"it has no {noun} {field!r}. {has} are {names_of(value)}. {CHOOSE}")
            length = f" of {len(value)}" if isinstance(value, list) else ""
            raise BadRecordError(f"it has no {noun} {field!r}, since {outer!r} is {kind_of(value)}{length}")
    return value


def text_in(record: Record, field: str, noun: str = "field") -> str:
    value, named = value_in(record, field, noun), f"its {noun} {field!r}"
    if not isinstance(value, str):
        texts = names_of(name for name, other in record.items() if isinstance(other, str))
        way_out = f"Its text {noun}s are {texts}"
        if isinstance(value, dict) and value:
            way_out += f". For a nested one, write {field}.{next(iter(value))[:40]}"
        if isinstance(value, list) and value and isinstance(value[0], dict):
            way_out += f". For a conversation, set data.messages_field={field}"
        raise BadRecordError(f"{named} is {kind_of(value)}, not text. {way_out}")
    if len(value) > LARGEST_RECORD:
        raise BadRecordError(f"{named} is over the limit of {LARGEST_RECORD:,} characters. Split it")
    check_characters(value, named)
    return value


def check_characters(text: str, named: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError(
            f"{named} has the lone surrogate \\u{ord(text[error.start]):04x}, which is half a character. Remove it"
        ) from None


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), f"of type {type(value).__name__}")


def names_of(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(repr(name[:40]) for name in listed[:30]) + (", ..." if len(listed) > 30 else "") or "none"
