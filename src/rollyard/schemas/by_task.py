"""A job's finished rollouts by task, and two jobs compared on the tasks that they share."""

from typing import Literal

from pydantic import Field, FiniteFloat

from rollyard.schemas.base import Namespace, Reply, Request
from rollyard.schemas.queries import MAX_PAGE
from rollyard.schemas.spec import Text

Outcome = Literal["always", "mixed", "never", "no_reward"]
"""Whether all, some or none of a task's rewards count as solved, or it has none."""
Unrewarded = Literal["failed", "cancelled", "unscored", "excluded"]
"""Why a finished rollout has no reward that counts. An unscored one succeeded without a reward."""
Change = Literal["better", "worse", "same"]
TaskOrder = Literal["task_id", "outcome", "solved", "mean_reward", "change", "unrewarded", "groups"]


class SplitPaging(Request):
    namespace: Namespace | None = None
    split: Text | None = None
    """By default `train`, or else the first by name."""
    offset: int = Field(0, ge=0)
    limit: int = Field(50, ge=1, le=MAX_PAGE)


class TaskQuery(SplitPaging):
    solved_reward: FiniteFloat | None = None
    """The least reward that is solved. By default 1, or the split's highest if that is outside -1 to 1.

    If all the rewards are one negative number, the default stays 1.
    """
    outcome: Outcome | None = None
    search: Text | None = None
    """A part of the task's id."""
    sort: TaskOrder = "task_id"
    """Tasks that have no such value come last."""
    descending: bool = False


class GroupQuery(SplitPaging):
    task_id: Text


class ComparisonQuery(SplitPaging):
    other: Text
    """The id or the name of the job to compare with."""
    match: Literal["input", "id"] = "input"
    """What makes two tasks the same. An id alone may be only a position in a file."""
    change: Change | None = None


class GroupSummary(Reply):
    rollout_id: str
    """Of its first sample."""
    samples: int
    rewarded: int
    unrewarded: dict[Unrewarded, int]
    mean_reward: float | None
    policy_version: int | None
    """The oldest that answered its finished rollouts."""


class TaskSummary(Reply):
    task_id: str
    input: str
    """The start of its input's values, without one that only repeats its id."""
    rewarded: int
    unrewarded: dict[Unrewarded, int]
    mean_reward: float | None
    change: float | None
    """The mean reward of its last group less that of its first, among the groups that have one."""
    groups: int
    latest_groups: list[GroupSummary]
    """In the order in which they were added."""


class JudgedTask(TaskSummary):
    outcome: Outcome
    solved: int


class Covered(Reply):
    rollouts: int
    """How many of the job's finished rollouts it covers. One request adds only so many, so ask again for more."""
    split: str
    splits: list[str]
    matching: int
    """How many rows there are on all the pages."""


class TaskPage(Covered):
    solved_reward: float
    outcomes: dict[Outcome, int]
    """Of all the split's tasks."""
    tasks: list[JudgedTask]


class GroupPage(Covered):
    task: TaskSummary | None
    """None until one of its rollouts has finished."""
    groups: list[GroupSummary]


class Interval(Reply):
    low: float
    high: float
    widened: bool
    """Few tasks stand apart from the rest, so it may be wider than Student's paired interval."""


class TaskPair(Reply):
    task: TaskSummary
    other: TaskSummary
    difference: float


class JobComparison(Covered):
    """Each task counts once, with the mean of its rewards. A difference is this job's less the other's."""

    other_rollouts: int
    changes: dict[Change, int]
    """Of the shared tasks that have a reward in both jobs. The means and the interval are of these too."""
    mean_reward: float | None
    other_mean_reward: float | None
    difference: float | None
    interval: Interval | None
    """Of 95%, on the mean difference. None for one task, or if no task differs."""
    only_here: int
    only_other: int
    unrewarded: int
    """Shared tasks that lack a reward in one job or both."""
    different_input: int
    """Ids that both jobs have, for different inputs. They are compared only with `match=id`."""
    pairs: list[TaskPair]
    """The largest differences first."""
