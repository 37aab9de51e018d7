"""A histogram of bounded size, for values whose range is not known in advance. Pure."""

from typing import NamedTuple

from rollyard.schemas.summary import Bin, Histogram


class _Cell(NamedTuple):
    low: float
    high: float
    size: int
    mean: float


class Bins:
    """Bins start `2 ** finest` wide, and merge in pairs whenever the values would span more than `most` of them."""

    def __init__(self, most: int, finest: int) -> None:
        self._most = most
        self._exponent = finest
        self._cells: dict[int, _Cell] = {}

    def add(self, value: float, measure: float) -> None:
        """Counts `value`, and averages `measure` into its bin."""
        # In integers, since a large value over a small width is too large for a float.
        numerator, denominator = value.as_integer_ratio()
        index = (numerator << max(-self._exponent, 0)) // (denominator << max(self._exponent, 0))
        is_new_bin = index not in self._cells
        _merge(self._cells, index, _Cell(low=value, high=value, size=1, mean=measure))
        if not is_new_bin:
            return
        while max(self._cells) - min(self._cells) >= self._most:
            finer = self._cells
            self._cells = {}
            self._exponent += 1
            for index, cell in finer.items():
                _merge(self._cells, index // 2, cell)

    def histogram(self) -> Histogram:
        cells = sorted(self._cells.values())
        bins = [Bin(low=low, high=high, count=count, mean=mean) for low, high, count, mean in cells]
        return Histogram(width=2.0**self._exponent, bins=bins)


def _merge(cells: dict[int, _Cell], index: int, cell: _Cell) -> None:
    old = cells.get(index)
    if old is None:
        cells[index] = cell
        return
    size = old.size + cell.size
    share = cell.size / size
    # No sum is formed, which could overflow, and equal measures keep their exact mean.
    mean = old.mean if old.mean == cell.mean else old.mean * (1 - share) + cell.mean * share
    cells[index] = _Cell(min(old.low, cell.low), max(old.high, cell.high), size, mean)
