"""Reads the rows of Parquet and Arrow files through pyarrow, a few at a time."""

from collections.abc import Iterator
from typing import Any

from raymoe.config import ConfigError
from raymoe.data import record
from raymoe.data.files import PARQUET, format_of
from raymoe.data.record import CHOOSE, BadFileError, BadRecordError, Columns, Found, Record, names_of, steps_of
from raymoe.data.text import ByteCounter, Extent

BATCH_BYTES, BATCH_ROWS = 1 << 20, 256


def read_table(extent: Extent, wanted: Columns, counter: ByteCounter, _: bool) -> Iterator[Found]:
    import pyarrow

    kind, row = format_of(extent.file), 1
    try:
        for row, batch in (_parquet if kind == PARQUET else _arrow)(extent, wanted, counter):
            yield from enumerate(_rows(batch), row)
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise ConfigError(
            f"{extent.key}: {extent.file} is cut short, damaged or not {kind}, at or after row {row}"
            f" ({str(error).strip()}). Fetch it again, or leave it out with a glob."
        ) from error


def _parquet(extent: Extent, wanted: Columns, counter: ByteCounter) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    # Unbuffered, pyarrow would hold a whole row group, and many files have only one.
    with pyarrow.parquet.ParquetFile(extent.file, buffer_size=BATCH_BYTES, pre_buffer=False) as file:
        columns, row = _columns(file.schema_arrow, wanted), 1
        bytes_per_row = extent.file.stat().st_size / max(file.metadata.num_rows, 1)
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            if not (metadata.num_rows and extent.start <= (row - 1) * bytes_per_row < extent.stop):
                row += metadata.num_rows
                continue
            for batch in file.iter_batches(_batch_rows(metadata, columns, row), [group], columns, use_threads=False):
                counter.size += round(len(batch) * bytes_per_row)
                yield row, batch
                row += len(batch)


def _arrow(extent: Extent, wanted: Columns, counter: ByteCounter) -> Iterator[tuple[int, Any]]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    import pyarrow

    with pyarrow.OSFile(str(extent.file)) as file:
        is_stream = file.read_at(6, 0) != b"ARROW1"
        file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        columns, row, left = _columns(reader.schema, wanted), 1, extent.stop
        for whole in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            counter.size, left = counter.size + min(whole.nbytes, left), max(left - whole.nbytes, 0)
            batch = whole.select(columns)
            batch.validate(full=True)  # a bad offset would abort the process
            for at in range(0, len(batch), BATCH_ROWS):
                yield row + at, batch.slice(at, BATCH_ROWS)
            row += len(batch)


def _columns(schema: Any, wanted: Columns) -> list[str]:
    """Those that are the wanted fields, or hold them."""
    columns = {field: field if field in schema.names else steps_of(field)[0] for field in wanted.names}
    present = [column for column in dict.fromkeys(columns.values()) if column in schema.names]
    for field, column in columns.items():
        count = schema.names.count(column)
        if count > 1 or (not count and (field in wanted.required or not present)):
            how_many = "several columns" if count else "no column"
            raise BadFileError(1, f"it has {how_many} {column!r}. Its columns are {names_of(schema.names)}. {CHOOSE}")
        if field == column and field in wanted.required and not _is_text(kind := schema.field(field).type):
            texts = names_of(each.name for each in schema if _is_text(each.type))
            raise BadFileError(1, f"its column {field!r} is {kind}, not text. Its text columns are {texts}. {CHOOSE}")
    return present


def _is_text(kind: Any) -> bool:
    import pyarrow

    plain = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
    return plain in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _batch_rows(group: Any, columns: list[str], row: int) -> int:
    leaves, starts = map(group.column, range(group.num_columns)), tuple(f"{column}." for column in columns)
    sizes = (leaf.total_uncompressed_size for leaf in leaves if f"{leaf.path_in_schema}.".startswith(starts))
    mean = max(sizes, default=0) / group.num_rows
    if mean > record.LARGEST_RECORD + BATCH_BYTES:  # page headers count too
        cause = f"it, or a later row of its group, is over the limit of {record.LARGEST_RECORD:,} bytes. Split it"
        raise BadFileError(row, cause)
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(mean, 1))))


def _rows(batch: Any) -> list[Record | BadRecordError]:
    try:
        rows = batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            return [BadRecordError(f"it is not UTF-8 text: it has the byte {error.object[error.start]:#04x}")]
        return [row for at in range(len(batch)) for row in _rows(batch.slice(at, 1))]
    return [{name: _without_nulls(value) for name, value in row.items()} for row in rows]


def _without_nulls(value: Any) -> Any:
    """A column gives each of its objects the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
