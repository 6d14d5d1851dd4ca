"""Reads the chosen fields of each JSONL, CSV or Parquet record, and says where and why one is bad."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raymoe.config import ConfigError
from raymoe.data.files import suffix_of
from raymoe.data.text import ByteCounter, Extent

LARGEST_RECORD = 64 << 20  # characters of a JSONL line or a CSV value, or bytes of a Parquet value
BATCH_BYTES, BATCH_ROWS = 1 << 20, 256
JSON_TYPES = {dict: "an object", list: "a list", float: "a number", bool: "true or false", type(None): "null"}
CHOOSE = "Choose with data.field, or with data.prompt_field and data.response_field"
QUOTE = 'Put a value that has a delimiter, a quote or a line break in quotes, and write each quote in it as ""'
BEFORE_HEADER = re.compile(r'[\s,;"]*|"?sep=.*\s*')  # empty rows, and Excel's note of the delimiter
# Integers become floats, as Python refuses very long ones. A raw tab in a string can only mean a tab.
_DECODER = json.JSONDecoder(parse_int=float, strict=False)


class _BadRecordError(Exception):
    """The cause, without the place."""


class _Lines:
    """An extent's lines, counted."""

    def __init__(self, extent: Extent, counter: ByteCounter) -> None:
        self._extent, self._lines = extent, extent.read(counter, LARGEST_RECORD + 1, by_line=True)
        self.number = 0  # of the last one that was read

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            if len(line) > LARGEST_RECORD and not line.endswith("\n"):
                raise _BadRecordError(
                    f"it is longer than the limit of {LARGEST_RECORD:,} characters."
                    " Put each record on its own line, and split long ones"
                )
            yield line

    def refusal(self, number: int, cause: object) -> ConfigError:
        extent = self._extent
        return ConfigError(f"{extent.key}: {extent.file}, line {extent.lines_before() + number}: {cause}.")


def read_jsonl(extent: Extent, fields: tuple[str, ...], counter: ByteCounter) -> Iterator[list[str]]:
    lines = _Lines(extent, counter)
    try:
        for line in lines:
            if line := line.removeprefix("\ufeff").rstrip():  # files joined by `cat` have a mark at each seam
                record = _parse(line)
                yield [_text(record, field) for field in fields]
    except _BadRecordError as error:
        raise lines.refusal(lines.number, error) from None


def looks_like_jsonl(key: str, file: Path) -> bool:
    whole = Extent(key, file, 0, file.stat().st_size)
    try:
        opens = next(whole.read(ByteCounter(), 1), "") == "{"
        return opens and bool(_parse(next(iter(_Lines(whole, ByteCounter())))))
    except _BadRecordError:
        return False


def _parse(line: str) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except RecursionError:
        raise _BadRecordError("it is nested too deeply. Keep a record within 500 levels") from None
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    else:
        if isinstance(record, dict):
            return record
        cause = f"it is {JSON_TYPES.get(type(record), 'a string')}"
    way_out = ". `jq -c '.[]'` turns a JSON array into such lines" if line.lstrip().startswith("[") else ""
    raise _BadRecordError(f'{cause}. Each line must be one whole object, as in {{"text": "..."}}{way_out}')


def _text(record: dict[str, Any], field: str) -> str:
    if field not in record:
        raise _BadRecordError(f"it has no field {field!r}. Its fields are {_names(record)}. {CHOOSE}")
    value = record[field]
    if not isinstance(value, str):
        texts = _names(name for name, other in record.items() if isinstance(other, str))
        raise _BadRecordError(
            f"its field {field!r} is {JSON_TYPES[type(value)]}, not text. Its text fields are {texts}"
        )
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        raise _BadRecordError(
            f"its field {field!r} has the lone surrogate \\u{ord(value[error.start]):04x}, which is half a character."
            " Remove it"
        ) from None
    return value


def _names(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(repr(name[:40]) for name in listed[:30]) + (", ..." if len(listed) > 30 else "") or "none"


def read_csv(extent: Extent, fields: tuple[str, ...], counter: ByteCounter) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    lines, first, is_tsv = _Lines(extent, counter), 1, suffix_of(extent.file) == ".tsv"
    widths: set[int] = set()  # how many values the row's lines have as TSV with no quoting, which many programs write

    def measured() -> Iterator[str]:
        for line in lines:
            if not line.isspace():
                widths.add(line.count("\t") + 1)
            yield line

    try:
        if (line := next((line for line in lines if not BEFORE_HEADER.fullmatch(line)), None)) is None:
            return
        first = lines.number
        delimiter, header, columns = _header(line, fields, "\t" if is_tsv else ",")
        first += 1
        bare = re.sub('"[^"]*"', "", line)
        spaced = len(header) > 1 and bare.count(f"{delimiter} ") >= len(header) - 1  # as in `id, text`
        for row in csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if is_tsv and lines.number > first and widths == {len(header)}:
                raise _BadRecordError(
                    f"quotes join it to line {lines.number}, yet each of these lines is a whole row too."
                    f" If they are one row, name the file .csv. If not, quote the values. {QUOTE}"
                )
            widths.clear()
            if any(value.strip() for value in row):
                if len(row) < len(header) or any(value.strip() for value in row[len(header) :]):
                    raise _BadRecordError(f"it has {len(row)} values, but the header has {len(header)}. {QUOTE}")
                yield [row[column] for column in columns]
            first = lines.number + 1
    except csv.Error as error:
        raise lines.refusal(first, f"it is not CSV ({error}). {QUOTE}") from None
    except _BadRecordError as error:
        raise lines.refusal(first, error) from None


def _header(line: str, fields: tuple[str, ...], usual: str) -> tuple[str, list[str], list[int]]:
    """The delimiter is the one by which the header has the fields: spreadsheets write `;` in many countries."""
    headers = {sign: next(csv.reader([line], delimiter=sign, skipinitialspace=True)) for sign in usual + ",;\t|"}
    for sign, header in headers.items():
        while not header[-1].strip() and len(header) > 1:
            header.pop()
        columns = [_columns_named(header, field) for field in fields]
        if all(len(found) == 1 for found in columns):
            return sign, header, [found[0] for found in columns]
    header = max(headers.values(), key=len)
    field = next(field for field in fields if len(_columns_named(header, field)) != 1)
    how_many = "several columns" if _columns_named(header, field) else "no column"
    raise _BadRecordError(
        f"it must be the header, but has {how_many} {field!r}. Its columns are {_names(header)}. {CHOOSE}"
    )


def _columns_named(header: list[str], field: str) -> list[int]:
    exact = [at for at, name in enumerate(header) if name == field]
    return exact or [at for at, name in enumerate(header) if name.strip().casefold() == field.casefold()]


def read_parquet(extent: Extent, fields: tuple[str, ...], counter: ByteCounter) -> Iterator[list[str]]:
    import pyarrow
    import pyarrow.parquet

    row = 1
    try:
        # Unbuffered, pyarrow would hold a whole row group, and many files have only one.
        with pyarrow.parquet.ParquetFile(extent.file, buffer_size=BATCH_BYTES, pre_buffer=False) as file:
            _check_columns(file.schema_arrow, fields)
            bytes_per_row = extent.file.stat().st_size / max(file.metadata.num_rows, 1)
            for group in range(file.num_row_groups):
                metadata = file.metadata.row_group(group)
                if not (metadata.num_rows and extent.start <= (row - 1) * bytes_per_row < extent.stop):
                    row += metadata.num_rows
                    continue
                for batch in file.iter_batches(_batch_rows(metadata, fields), [group], fields, use_threads=False):
                    counter.size += round(len(batch) * bytes_per_row)
                    columns = [batch[field].cast(pyarrow.large_binary()).to_pylist() for field in fields]
                    for values in zip(*columns, strict=True):
                        yield [_decoded(value, field) for value, field in zip(values, fields, strict=True)]
                        row += 1
    except _BadRecordError as error:
        raise ConfigError(f"{extent.key}: {extent.file}, row {row}: {error}.") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise ConfigError(
            f"{extent.key}: {extent.file} is cut short, damaged or not Parquet, at or after row {row}"
            f" ({str(error).strip()}). Fetch it again, or leave it out with a glob."
        ) from error


def _check_columns(schema: Any, fields: tuple[str, ...]) -> None:
    for field in fields:
        if schema.names.count(field) != 1:
            how_many = "several columns" if field in schema.names else "no column"
            raise _BadRecordError(f"it has {how_many} {field!r}. Its columns are {_names(schema.names)}. {CHOOSE}")
        if not _is_text(kind := schema.field(field).type):
            texts = _names(column.name for column in schema if _is_text(column.type))
            raise _BadRecordError(f"its column {field!r} is {kind}, not text. Its text columns are {texts}")


def _is_text(kind: Any) -> bool:
    import pyarrow

    plain = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
    return plain in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _batch_rows(group: Any, fields: tuple[str, ...]) -> int:
    columns = (group.column(index) for index in range(group.num_columns))
    mean = max(column.total_uncompressed_size for column in columns if column.path_in_schema in fields) / group.num_rows
    if mean > LARGEST_RECORD + BATCH_BYTES:  # page headers count too
        raise _BadRecordError(
            f"it, or a later row of its group, is over the limit of {LARGEST_RECORD:,} bytes. Split it"
        )
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(mean, 1))))


def _decoded(value: bytes | None, field: str) -> str:
    if value is None:
        raise _BadRecordError(f"its column {field!r} is null, not text. Drop such rows")
    if len(value) > LARGEST_RECORD:
        raise _BadRecordError(f"its column {field!r} is over the limit of {LARGEST_RECORD:,} bytes. Split it")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise _BadRecordError(f"its column {field!r} is not UTF-8: it has the byte {value[error.start]:#04x}") from None
