"""Means and differences of rewards, and a confidence interval. Pure, and finite for any finite rewards."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

from rollyard.common.rewards import same_reward
from rollyard.schemas.by_task import Interval

_ENOUGH_TASKS = 30
_T_TABLE = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445, 5: 2.570582}


def mean(values: Sequence[float]) -> float | None:
    if not values:
        return None
    if min(values) == max(values):
        return values[0]
    # Halved, since a sum at the edge of a float's range could be rounded past it.
    return _finite(2 * math.fsum(value / (2 * len(values)) for value in values))


def difference(reward: float, baseline: float) -> float:
    return 0.0 if same_reward(reward, baseline) else _finite(reward - baseline)


def interval_of_mean(differences: Sequence[float]) -> Interval | None:
    """Student's 95% interval, given one difference for each task.

    That is too narrow when few tasks stand apart from the commonest difference, and has no width when none does.
    It is then stretched over the interval that two more tasks would give, one gaining and one losing as much as any
    did. For rewards of 0 and 1, those two are Bonett and Price's adjustment for paired proportions.
    """
    largest = max(map(abs, differences), default=0)
    if len(differences) < 2 or largest == 0:
        return None
    # As shares of the largest, so that no square overflows.
    shares = [each / largest for each in differences]
    commonest = max(Counter(round(share, 9) for share in shares).values())
    widened = len(shares) - commonest < _ENOUGH_TASKS
    ends = _students_interval(shares)
    if widened:
        ends += _students_interval([*shares, 1, -1])
    return Interval(low=_finite(min(ends) * largest), high=_finite(max(ends) * largest), widened=widened)


def _students_interval(values: list[float]) -> list[float]:
    centre = math.fsum(values) / len(values)
    variance = math.fsum((value - centre) ** 2 for value in values) / (len(values) - 1)
    margin = t_quantile(len(values) - 1) * math.sqrt(variance / len(values))
    return [centre - margin, centre + margin]


def t_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t: from its table, and past that by Fisher's series."""
    if degrees in _T_TABLE:
        return _T_TABLE[degrees]
    z = NormalDist().inv_cdf(0.975)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return math.fsum(term / degrees**power for power, term in enumerate(terms))


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(value, sys.float_info.max))
