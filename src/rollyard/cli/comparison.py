"""A rescoring's rewards, beside those of the job that it came from."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from rollyard.cli.summary import cut, reward_text
from rollyard.common.rewards import same_reward
from rollyard.schemas.records import Rollout

_CHANGES_SHOWN = 3


class Change(BaseModel):
    rollout_id: str
    task_id: str
    old: float
    new: float

    @property
    def size(self) -> float:
        return abs(self.new - self.old)


class Comparison(BaseModel):
    """The means and the changes are of the rollouts that have a reward in both jobs."""

    old_mean: float | None = None
    new_mean: float | None = None
    higher: int = 0
    lower: int = 0
    same: int = 0
    only_old: int = 0
    only_new: int = 0
    largest_changes: list[Change] = []

    @property
    def in_both(self) -> int:
        return self.higher + self.lower + self.same

    def add(self, change: Change) -> None:
        if same_reward(change.old, change.new):
            self.same += 1
        else:
            if change.new > change.old:
                self.higher += 1
            else:
                self.lower += 1
            self.largest_changes = sorted([*self.largest_changes, change], key=lambda c: -c.size)[:_CHANGES_SHOWN]
        self.old_mean = _mean_with(self.old_mean, change.old, self.in_both)
        self.new_mean = _mean_with(self.new_mean, change.new, self.in_both)

    def rows(self) -> Iterator[tuple[str, str]]:
        if self.in_both:
            means = f"mean {reward_text(self.old_mean)} before, {reward_text(self.new_mean)} now"
            yield "Scored in both", f"{self.in_both:,} rollouts: {means}"
            yield "Rewards", f"{self.higher:,} higher, {self.lower:,} lower, {self.same:,} the same"
        else:
            yield "Scored in both", "none"
        if self.only_old:
            yield "Scored only before", f"{self.only_old:,}"
        if self.only_new:
            yield "Scored only now", f"{self.only_new:,}"
        for position, change in enumerate(self.largest_changes):
            title = "Largest changes" if position == 0 else ""
            rewards = f"{reward_text(change.old)} to {reward_text(change.new)}"
            yield title, f"{rewards} in task {cut(change.task_id)} ({change.rollout_id})"


def compare(olds: Iterable[Rollout], news: Iterable[Rollout]) -> Comparison:
    """A copy has its original's place in the job. The old job may have more."""
    comparison = Comparison()
    for old, new in zip(olds, news, strict=False):
        if old.reward is not None and new.reward is not None:
            comparison.add(Change(rollout_id=new.id, task_id=new.task_id, old=old.reward, new=new.reward))
        elif old.reward is not None:
            comparison.only_old += 1
        elif new.reward is not None:
            comparison.only_new += 1
    return comparison


def _mean_with(mean: float | None, value: float, count: int) -> float:
    """With no sum, which could be past the range of a float."""
    return value if mean is None else mean + (value / count - mean / count)
