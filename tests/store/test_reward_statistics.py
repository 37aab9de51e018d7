"""The interval on the difference between two jobs."""

import random

import pytest

from rollyard.store.summaries.reward_statistics import interval_of_mean, t_quantile


def test_the_quantiles_are_students():
    # From scipy.stats.t.ppf(0.975, degrees).
    table = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706, 6: 2.4469, 30: 2.0423, 1000: 1.9623}
    assert {degrees: t_quantile(degrees) for degrees in table} == pytest.approx(table, rel=1e-4)


@pytest.mark.parametrize(
    ("differences", "low", "high", "widened"),
    [
        # From scipy.stats.ttest_1samp. If widened: the outer ends of its intervals with and without the two more.
        ([n / 50 - 0.3 for n in range(40)], 0.0152, 0.1648, False),
        ([0.5, 0.25, 0, -0.25, 0.5], -0.2313, 0.6047, True),
        ([1, 0], -5.8531, 6.8531, True),
        ([1] * 4, -0.1902, 1.5235, True),
        ([0.25] * 100, 0.2354, 0.2548, True),
        ([0] * 99 + [1], -0.0240, 0.0436, True),
    ],
)
def test_the_interval_is_students_with_two_more_tasks_if_few_stand_apart(differences, low, high, widened):
    interval = interval_of_mean(differences)
    assert (interval.low, interval.high) == pytest.approx((low, high), abs=1e-3)
    assert interval.widened == widened


@pytest.mark.parametrize("differences", [[], [1], [0] * 100])
def test_one_task_or_no_difference_gives_no_interval(differences):
    assert interval_of_mean(differences) is None


@pytest.mark.parametrize("tasks", [3, 10, 40, 150])
@pytest.mark.parametrize(("gains", "loses"), [(0.07, 0), (0.3, 0.05), (0.25, 0.25), (0.8, 0)])
def test_the_interval_holds_the_true_difference_about_95_times_in_100_or_more(tasks, gains, loses):
    chance = random.Random(0)
    trials = [chance.choices([1, -1, 0], [gains, loses, 1 - gains - loses], k=tasks) for _ in range(1000)]
    intervals = [interval for interval in map(interval_of_mean, trials) if interval]
    misses = [interval for interval in intervals if not interval.low <= gains - loses <= interval.high]
    assert len(misses) / len(trials) < 0.07
