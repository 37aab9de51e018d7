"""Telling a spreadsheet's row of totals from a task."""

import math
import re

_LABEL = re.compile(r"((grand |sub-?)?totals?|sum)( \(.*\))?:?", re.IGNORECASE)


class Totals:
    """Is shown every row but the last, and then asked about that one."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums: dict[str, float] = {}
        self._ever_blank: set[str] = set()

    def add(self, row: dict[str, str]) -> None:
        self._rows += 1
        for name, cell in row.items():
            if cell.strip():
                self._sums[name] = self._sums.get(name, 0.0) + _number(cell)
            else:
                self._ever_blank.add(name)

    def look_like(self, row: dict[str, str]) -> bool:
        filled = {name: cell.strip() for name, cell in row.items() if cell.strip()}
        if self._rows > 0 and any(_LABEL.fullmatch(cell) for cell in list(filled.values())[:2]):
            return True
        # A sum alone proves little: the ids 1, 2 and 3 end in one.
        has_new_gap = any(name not in filled and name not in self._ever_blank for name in row)
        sums = {name: total for name, total in self._sums.items() if name in filled and total != 0}
        has_sum = any(math.isclose(_number(filled[name]), total) for name, total in sums.items())
        return self._rows > 1 and has_new_gap and has_sum


def _number(cell: str) -> float:
    """NaN for text, so that a column with text in it has no sum."""
    try:
        return float(cell)
    except ValueError:
        return math.nan
