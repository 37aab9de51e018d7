"""A histogram of bounded size, for values whose range is not known in advance. Pure."""

from rollyard.schemas.summary import Bin, Histogram

_Cell = tuple[float, float, int, float]
"""Least value, greatest value, count and mean."""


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
        if _merge(self._cells, index, (value, value, 1, measure)):
            return
        while max(self._cells) - min(self._cells) >= self._most:
            finer, self._cells, self._exponent = self._cells, {}, self._exponent + 1
            for index, cell in finer.items():
                _merge(self._cells, index >> 1, cell)

    def histogram(self) -> Histogram:
        cells = sorted(self._cells.values())
        bins = [Bin(low=low, high=high, count=count, mean=mean) for low, high, count, mean in cells]
        return Histogram(width=2.0**self._exponent, bins=bins)


def _merge(cells: dict[int, _Cell], index: int, cell: _Cell) -> bool:
    """Returns whether the bin was there before."""
    if (old := cells.get(index)) is None:
        cells[index] = cell
        return False
    count = old[2] + cell[2]
    share = cell[2] / count
    # No sum is formed, which could overflow, and equal measures keep their exact mean.
    mean = old[3] if old[3] == cell[3] else old[3] * (1 - share) + cell[3] * share
    cells[index] = min(old[0], cell[0]), max(old[1], cell[1]), count, mean
    return True
