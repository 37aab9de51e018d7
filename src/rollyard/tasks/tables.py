"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text, so that 007 is not 7."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from rollyard.common.limits import MAX_ROW_BYTES
from rollyard.tasks.csvlayout import delimiter_fit, header_line, sampled_records
from rollyard.tasks.csvrecords import Record, read_records
from rollyard.tasks.rows import Row, SourceError
from rollyard.tasks.text import text_pieces

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*')
_SAMPLE_LINES = 200


def table_rows(file: IO[bytes], usual_delimiter: str) -> Iterator[Row]:
    # The setting is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = text_pieces(file)
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (hint := _DELIMITER_HINT.fullmatch(sample[0])):
        delimiter = hint[1]
        sample[0] = "\n"
    else:
        delimiter = max(usual_delimiter + _DELIMITERS, key=lambda candidate: delimiter_fit(sample, candidate))
    sampled = sampled_records(sample, delimiter)
    header = header_line(sampled)
    # A header typed as "a, b, c" shows that the space after a delimiter is not part of a cell.
    later_names = next((record.cells[1:] for record in sampled if record.line >= header), [])
    spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    records = read_records(chain(sample, lines), delimiter, spaced)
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
            f"give every column a cell, and quote a cell that holds {delimiter!r}"
        )
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if number > 1 and not name and cell.strip():
            raise SourceError(f"line {record.line}: column {number} has no name; name every column in one header row")
    # An unnamed first column is a data frame's index.
    return {name or "column_1": cell for name, cell in zip(names, cells, strict=False) if name or cell.strip()}
