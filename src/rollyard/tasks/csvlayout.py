"""Finding a table's delimiter and header from its first lines."""

import re
import statistics
from contextlib import suppress
from typing import NamedTuple

from rollyard.tasks.csvrecords import Record, read_records
from rollyard.tasks.rows import SourceError

_DELIMITERS = ",;\t|"
# The csv module needs a delimiter even for one column, so it gets one that text does not hold.
_NO_DELIMITER = "\uffff"
# Any text with no `=` and no open bracket. Code such as `x = 1`, or the halves of `f(a,b)`, do not match.
_COLUMN_NAME = re.compile(r"([^=()\[\]{}]|\([^()]*\)|\[[^\[\]]*\]){0,80}")
_SHORT_NAME = re.compile(r"[^\s#`?=]+( [^\s?=]+){0,2}")


class Layout(NamedTuple):
    delimiter: str
    header_line: int = 0
    """Rows above this line are titles."""
    warning: str | None = None


def find_layout(sample: list[str], usual_delimiter: str, *, fixed: bool) -> Layout:
    """With `fixed`, no delimiter but the usual one is tried."""
    candidates = list(usual_delimiter if fixed else usual_delimiter + _DELIMITERS)
    readings = {candidate: sampled_records(sample, candidate) for candidate in candidates}
    candidates.sort(key=lambda candidate: _fit(readings[candidate]), reverse=True)
    best = candidates[0]
    records = readings[best]
    header = _header(records)
    if header and _has_title(records, header, is_usual=best == usual_delimiter):
        warning = (
            f"line {records[0].line} is skipped as a title, and the table starts on line {header.line}; "
            f"if the file has one column, quote each cell that holds {best!r}"
        )
        return Layout(best, header.line, warning)
    # The first row is the header, so a delimiter must split it, however well another one splits the rows below.
    for candidate in candidates:
        if readings[candidate] and len(readings[candidate][0].cells) > 1:
            return Layout(candidate)
    if header and (best == usual_delimiter or _holds_names(header)):
        warning = (
            f"line {records[0].line} is taken as the header of one column, though line {header.line} holds {best!r}; "
            "if it is a title, remove it, and otherwise quote the cells to end this warning"
        )
        return Layout(_NO_DELIMITER, warning=warning)
    if records and not _names_one_column(records):
        warning = (
            f"line {records[0].line}, {records[0].cells[0]!r:.40}, is taken as the header of one column; "
            "if it is a title, remove it, and if it is a task, put a header above it"
        )
        return Layout(_NO_DELIMITER, warning=warning)
    return Layout(_NO_DELIMITER)


def sampled_records(sample: list[str], delimiter: str) -> list[Record]:
    records: list[Record] = []
    # The sample may end inside a cell. A real fault is reported when the file is read.
    with suppress(SourceError):
        records.extend(read_records(sample, delimiter))
    return records


def _fit(records: list[Record]) -> int:
    """How many rows have the commonest number of cells, among those that were split at all."""
    widths = [len(record.cells) for record in records if len(record.cells) > 1]
    return widths.count(statistics.mode(widths)) if widths else 0


def _header(records: list[Record]) -> Record | None:
    """The first row to fill several cells, if it is below rows that fill one, and at least half the rows are split."""
    above = next((index for index, record in enumerate(records) if record.filled > 1), 0)
    if above == 0:
        return None
    first = records[0]
    header = records[above]
    # An index column, as pandas writes it, has no name.
    if len(first.cells) == len(header.cells) and not first.cells[0].strip() and first.cells[-1].strip():
        return None
    unsplit = [record for record in records if len(record.cells) == 1]
    return header if len(unsplit) <= len(records) / 2 else None


def _has_title(records: list[Record], header: Record, *, is_usual: bool) -> bool:
    """Whether the rows above `header` are titles, and not the start of one column whose cells hold the delimiter."""
    index = records.index(header)
    if index == len(records) - 1:
        return False
    first = records[0]
    # A spreadsheet pads a title to the table's width.
    if len(first.cells) > 1:
        return any(record.filled > 1 for record in records[index + 1 :])
    if not _holds_names(header):
        return False
    blank_above = records[index - 1].line < header.line - 1
    blank_below = records[index + 1].line > header.line + 1
    if blank_above and not blank_below:
        return True
    # Prose has a space after its commas and semicolons.
    if any(cell.startswith(" ") for cell in header.cells):
        return False
    # One column would have had the usual delimiter quoted, and is seldom named by several words.
    return is_usual or len(first.cells[0].split()) > 1


def _names_one_column(records: list[Record]) -> bool:
    """Whether the first row is a short name, and not a few words that a blank line sets apart."""
    name = records[0].cells[0].strip()
    blank_below = len(records) > 1 and records[1].line > records[0].line + 1
    return _SHORT_NAME.fullmatch(name) is not None and not (" " in name and blank_below)


def _holds_names(record: Record) -> bool:
    has_letters = any(character.isalpha() for character in "".join(record.cells))
    return has_letters and all(_COLUMN_NAME.fullmatch(cell) for cell in record.cells)
