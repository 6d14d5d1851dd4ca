"""Reads CSV and TSV as spreadsheets and pandas write them."""

import csv
import re
from collections.abc import Iterator

from raymoe.data import record
from raymoe.data.files import suffix_of
from raymoe.data.record import CHOOSE, BadFileError, BadRecordError, Columns, Found, Lines, names_of, not_text_in
from raymoe.data.text import ByteCounter, Extent

QUOTE = 'Put a value that has a delimiter, a quote or a line break in quotes, and write each quote in it as ""'
BEFORE_HEADER = re.compile(r'[\s,;"]*|"?sep=.*\s*')  # empty rows, and Excel's note of the delimiter


def read_csv(extent: Extent, wanted: Columns, counter: ByteCounter, lenient: bool) -> Iterator[Found]:
    csv.field_size_limit(max(csv.field_size_limit(), record.LARGEST_RECORD))
    lines, is_tsv = Lines(extent, counter, lenient), suffix_of(extent.file) == ".tsv"
    widths: set[int] = set()  # how many values the row's lines have as TSV with no quoting, which many programs write

    def measured() -> Iterator[str]:
        for line in lines:
            if not line.isspace():
                widths.add(line.count("\t") + 1)
            yield line

    if (line := next((line for line in lines if not BEFORE_HEADER.fullmatch(line)), None)) is None:
        return
    first = lines.number
    try:
        delimiter, header, columns = _header(line, first, wanted, "\t" if is_tsv else ",")
        first += 1
        bare = re.sub('"[^"]*"', "", line)
        spaced = len(header) > 1 and bare.count(f"{delimiter} ") >= len(header) - 1  # as in `id, text`
        for row in csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if is_tsv and lines.number > first and widths == {len(header)}:
                raise BadFileError(
                    first,
                    f"quotes join it to line {lines.number}, yet each of these lines is a whole row too."
                    f" If they are one row, name the file .csv. If not, quote the values. {QUOTE}",
                )
            widths.clear()
            if any(value.strip() for value in row):
                fault = not_text_in("".join(row)) if lenient else None
                if len(row) < len(header) or any(value.strip() for value in row[len(header) :]):
                    fault = BadRecordError(f"it has {len(row)} values, but the header has {len(header)}. {QUOTE}")
                yield first, fault or {name: row[column] for name, column in columns.items()}
            first = lines.number + 1
    except csv.Error as error:  # after a stray quote, nothing says where the next row starts
        raise BadFileError(first, f"it is not CSV ({error}). {QUOTE}") from None


def _header(line: str, number: int, wanted: Columns, usual: str) -> tuple[str, list[str], dict[str, int]]:
    """The delimiter is the one by which the header has the fields: spreadsheets write `;` in many countries."""
    headers = {sign: next(csv.reader([line], delimiter=sign, skipinitialspace=True)) for sign in usual + ",;\t|"}
    for sign, header in headers.items():
        while not header[-1].strip() and len(header) > 1:
            header.pop()
        found = {name: at[0] for name in wanted.names if len(at := _columns_named(header, name)) == 1}
        if found and found.keys() >= set(wanted.required):
            return sign, header, found
    header = max(headers.values(), key=len)
    field = next(field for field in wanted.names if len(_columns_named(header, field)) != 1)
    how_many = "several columns" if _columns_named(header, field) else "no column"
    cause = f"it must be the header, but has {how_many} {field!r}. Its columns are {names_of(header)}. {CHOOSE}"
    raise BadFileError(number, cause)


def _columns_named(header: list[str], field: str) -> list[int]:
    exact = [at for at, name in enumerate(header) if name == field]
    return exact or [at for at, name in enumerate(header) if name.strip().casefold() == field.casefold()]
