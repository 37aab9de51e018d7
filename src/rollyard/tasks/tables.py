"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text, so that 007 is not 7."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from rollyard.common.limits import MAX_ROW_BYTES
from rollyard.tasks.csvlayout import find_layout, sampled_records
from rollyard.tasks.csvrecords import Record, read_records
from rollyard.tasks.rows import Row, SourceError, SourceWarning
from rollyard.tasks.text import text_pieces
from rollyard.tasks.totals import Totals

_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*')
_SAMPLE_LINES = 200


def table_rows(file: IO[bytes], usual_delimiter: str) -> Iterator[Row | SourceWarning]:
    # The setting is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = text_pieces(file)
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (hint := _DELIMITER_HINT.fullmatch(sample[0])):
        sample[0] = "\n"
        layout = find_layout(sample, hint[1], fixed=True)
    else:
        layout = find_layout(sample, usual_delimiter, fixed=False)
    if layout.warning:
        yield SourceWarning(layout.warning)
    table = [record for record in sampled_records(sample, layout.delimiter) if record.line >= layout.header_line]
    spaced = bool(table) and _is_spaced(table[0])
    records = read_records(chain(sample, lines), layout.delimiter, spaced)
    below_titles = (record for record in records if record.line >= layout.header_line)
    yield from _with_totals_warning(_rows(below_titles, layout.delimiter))


def _is_spaced(header: Record) -> bool:
    """A header typed as "a, b, c" shows that the space after a delimiter is not part of a cell."""
    return len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:])


def _rows(records: Iterator[Record], delimiter: str) -> Iterator[Row]:
    header = next(records, None)
    if header is None:
        return
    names = _names(header)
    for record in records:
        if [cell.strip() for cell in record.cells] == names:
            raise SourceError(f"line {record.line}: the header is repeated; remove this line")
        yield f"line {record.line}", _row(names, record, delimiter)


def _with_totals_warning(rows: Iterator[Row]) -> Iterator[Row | SourceWarning]:
    """The warning comes before its row, since that row may well be refused for its id."""
    last = next(rows, None)
    if last is None:
        return
    totals = Totals()
    for row in rows:
        yield last
        totals.add(last[1])
        last = row
    place, cells = last
    if totals.look_like(cells):
        yield SourceWarning(f"{place} looks like a row of totals, but counts as a task; remove it if it is not one")
    yield last


def _names(header: Record) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise SourceError(f"line {header.line}: the header has {count} columns named {name!r}")
    return names


def _row(names: list[str], record: Record, delimiter: str) -> dict[str, str]:
    cells = record.cells
    if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
        raise SourceError(
            f"line {record.line}: the header has {len(names)} columns and this row has {len(cells)}; "
            f"give every column a cell, quote a cell that holds {delimiter!r}, and remove any title above the header"
        )
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if number > 1 and not name and cell.strip():
            raise SourceError(f"line {record.line}: column {number} has no name; name every column in one header row")
    # An unnamed first column is a data frame's index.
    return {name or "column_1": cell for name, cell in zip(names, cells, strict=False) if name or cell.strip()}
