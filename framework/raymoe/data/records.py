"""Reads the records of a file of any format, and says where and why one is bad."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from raymoe.config import ConfigError
from raymoe.data.csv_records import read_csv
from raymoe.data.files import ARROW, CSV, JSONL, PARQUET, format_of
from raymoe.data.json_records import read_json
from raymoe.data.record import BadFileError, BadRecordError, Columns, Record, text_in
from raymoe.data.table_records import read_table
from raymoe.data.text import ByteCounter, Extent

READERS = {JSONL: read_json, CSV: read_csv, PARQUET: read_table, ARROW: read_table}
TABLES = (PARQUET, ARROW)
FIRST = 100  # records, among which one is sought that shows what a source holds

Value = TypeVar("Value")


class BadRecords:
    """Counts them up to `data.max_bad_records`, and refuses the next."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self._reports: list[str] = []

    def add(self, report: str) -> None:
        self.count += 1
        if self.count > self.limit > 0:
            raise ConfigError(f"{report} That is one bad record more than data.max_bad_records={self.limit}.")
        if not self.limit:
            raise ConfigError(f"{report} To skip bad records, set data.max_bad_records.")
        self._reports.append(report)

    def take(self) -> tuple[str, ...]:
        reports, self._reports = self._reports, []
        return tuple(reports)


def read_records(
    extent: Extent, wanted: Columns, convert: Callable[[Record], Value], counter: ByteCounter, bad: BadRecords
) -> Iterator[Value]:
    """`convert` may raise BadRecordError."""
    kind, before = format_of(extent.file), functools.cache(extent.lines_before)

    def report(place: int | str, cause: object) -> str:
        if isinstance(place, int):
            place = f"row {place}" if kind in TABLES else f"line {before() + place}"
        return f"{extent.key}: {extent.file}, {place}: {cause}."

    try:
        for place, found in READERS[kind](extent, wanted, counter, bad.limit > 0):
            try:
                if isinstance(found, BadRecordError):
                    raise found
                yield convert(found)
            except BadRecordError as error:
                bad.add(report(place, error))
    except BadFileError as error:
        raise ConfigError(report(*error.args)) from None


def read_texts(extent: Extent, fields: tuple[str, ...], counter: ByteCounter, bad: BadRecords) -> Iterator[list[str]]:
    noun = "field" if format_of(extent.file) == JSONL else "column"
    return read_records(extent, Columns(fields), lambda each: [text_in(each, at, noun) for at in fields], counter, bad)


def first_fields(key: str, files: list[Path], names: tuple[str, ...]) -> set[str]:
    """Those of `names` that the first record with any of them has. Whatever is wrong is reported on reading."""
    with suppress(ConfigError, BadFileError, OSError):
        extents = (Extent(key, file, 0, file.stat().st_size) for file in files)
        readers = (READERS[format_of(each.file)](each, Columns((), names), ByteCounter(), True) for each in extents)
        for _, found in itertools.islice(itertools.chain.from_iterable(readers), FIRST):
            if isinstance(found, dict) and (present := {name for name in names if found.get(name) is not None}):
                return present
    return set()
