"""Rows from Parquet. Dates, times and decimals become text."""

from collections.abc import Iterator
from typing import IO

from pydantic_core import to_jsonable_python

from rollyard.tasks.rows import Row, SourceError

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    # Imported here because it is slow, and most task files are not Parquet.
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        if len(set(names)) < len(names):
            raise SourceError(f"two columns have the same name, among {names}")
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"row {number}", {name: _as_json(number, name, value) for name, value in row.items()}
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
        raise SourceError(f"cannot be read as Parquet: {error}") from None


def _as_json(number: int, column: str, value: object) -> object:
    try:
        return to_jsonable_python(value)
    except ValueError:
        raise SourceError(f"row {number}: column {column!r} holds binary data; drop it or encode it as text") from None
