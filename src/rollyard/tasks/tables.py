"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text, so that 007 is not 7."""

import csv
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, NamedTuple

from rollyard.common.limits import MAX_ROW_BYTES, over_limit
from rollyard.tasks.rows import Row, SourceError
from rollyard.tasks.text import text_pieces

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*')
_SAMPLE_LINES = 200


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len([cell for cell in self.cells if cell.strip()])


def table_rows(file: IO[bytes], usual_delimiter: str) -> Iterator[Row]:
    # The setting is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = text_pieces(file)
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (hint := _DELIMITER_HINT.fullmatch(sample[0])):
        delimiter = hint[1]
        sample[0] = "\n"
    else:
        delimiter = max(usual_delimiter + _DELIMITERS, key=lambda candidate: _fit(sample, candidate))
    sampled = _sampled(sample, delimiter)
    header = _header(sampled)
    # A header typed as "a, b, c" shows that the space after a delimiter is not part of a cell.
    later_names = next((record.cells[1:] for record in sampled if record.line >= header), [])
    spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    records = _records(chain(sample, lines), delimiter, spaced)
    names: list[str] = []
    for record in records:
        if record.line < header:
            warnings.warn(f"line {record.line} of the task file is taken as a title and skipped", stacklevel=1)
        elif not names:
            names = _names(record)
        elif [cell.strip() for cell in record.cells] == names:
            raise SourceError(f"line {record.line}: the header is repeated; remove this line")
        else:
            yield f"line {record.line}", _row(names, record, delimiter)


def _records(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Iterator[_Record]:
    """Blank rows are left out."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            record = _Record(line, cells)
            if record.filled:
                yield record
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise SourceError(f"line {line}: {over_limit('the row', MAX_ROW_BYTES)}, or a quote is left open") from None
        raise SourceError(
            f'line {line}: bad quoting ({error}); quote the whole cell, and write " in it as ""'
        ) from None


def _sampled(sample: list[str], delimiter: str) -> list[_Record]:
    records: list[_Record] = []
    # The sample may end inside a cell. A real fault is reported when the file is read.
    with suppress(SourceError):
        records.extend(_records(sample, delimiter))
    return records


def _width(records: list[_Record]) -> int:
    """The commonest number of cells; in a tie, the earliest."""
    return statistics.mode(len(record.cells) for record in records) if records else 0


def _fit(sample: list[str], delimiter: str) -> int:
    """How many rows this delimiter splits into the commonest number of cells."""
    records = _sampled(sample, delimiter)
    width = _width(records)
    if width <= 1:
        return 0
    return len([record for record in records if len(record.cells) == width])


def _header(records: list[_Record]) -> int:
    """The header's line. Rows above it that fill a single cell of a wider table are titles."""
    wide = [record for record in records if record.filled > 1]
    if not wide or _width(records) == 1 or len(wide) == 1:
        return 0
    first = records[0]
    # An index column, as pandas writes it, has no name.
    if len(first.cells) == len(wide[0].cells) and not first.cells[0].strip() and first.cells[-1].strip():
        return 0
    return wide[0].line


def _names(header: _Record) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise SourceError(f"line {header.line}: the header has {count} columns named {name!r}")
    return names


def _row(names: list[str], record: _Record, delimiter: str) -> dict[str, str]:
    cells = record.cells
    if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
        raise SourceError(
            f"line {record.line}: the header has {len(names)} columns and this row has {len(cells)}; "
            f"give every column a cell, and quote a cell that holds {delimiter!r}"
        )
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if number > 1 and not name and cell.strip():
            raise SourceError(f"line {record.line}: column {number} has no name; name every column in one header row")
    # An unnamed first column is a data frame's index.
    return {name or "column_1": cell for name, cell in zip(names, cells, strict=False) if name or cell.strip()}
