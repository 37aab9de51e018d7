"""Finding a table's delimiter and header from its first lines."""

import statistics
from contextlib import suppress

from rollyard.tasks.csvrecords import Record, read_records
from rollyard.tasks.rows import SourceError


def sampled_records(sample: list[str], delimiter: str) -> list[Record]:
    records: list[Record] = []
    # The sample may end inside a cell. A real fault is reported when the file is read.
    with suppress(SourceError):
        records.extend(read_records(sample, delimiter))
    return records


def _width(records: list[Record]) -> int:
    """The commonest number of cells; in a tie, the earliest."""
    return statistics.mode(len(record.cells) for record in records) if records else 0


def delimiter_fit(sample: list[str], delimiter: str) -> int:
    """How many rows this delimiter splits into the commonest number of cells."""
    records = sampled_records(sample, delimiter)
    width = _width(records)
    if width <= 1:
        return 0
    return len([record for record in records if len(record.cells) == width])


def header_line(records: list[Record]) -> int:
    """The header's line. Rows above it that fill a single cell of a wider table are titles."""
    wide = [record for record in records if record.filled > 1]
    if not wide or _width(records) == 1 or len(wide) == 1:
        return 0
    first = records[0]
    # An index column, as pandas writes it, has no name.
    if len(first.cells) == len(wide[0].cells) and not first.cells[0].strip() and first.cells[-1].strip():
        return 0
    return wide[0].line
