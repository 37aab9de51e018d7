"""Lines of CSV or TSV to cells."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rollyard.common.limits import MAX_ROW_BYTES, over_limit
from rollyard.tasks.rows import SourceError


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len([cell for cell in self.cells if cell.strip()])


def read_records(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Iterator[Record]:
    """Blank rows are left out."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            record = Record(line, cells)
            if record.filled:
                yield record
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise SourceError(f"line {line}: {over_limit('the row', MAX_ROW_BYTES)}, or a quote is left open") from None
        raise SourceError(
            f'line {line}: bad quoting ({error}); quote the whole cell, and write " in it as ""'
        ) from None
