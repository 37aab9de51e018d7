"""Sorting a job's finished rollouts into their tasks and groups, one at a time. Pure."""

import json
import re
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from rollyard.common import jsontext
from rollyard.common.rewards import without_rounding_error
from rollyard.schemas.base import JsonObject
from rollyard.schemas.by_task import GroupSummary, TaskSummary, Unrewarded
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.reward_statistics import difference, mean

_LATEST_GROUPS = 8
_INPUT_CHARACTERS = 120
_DIGITS = re.compile("[0-9]+")


class GroupFacts(NamedTuple):
    """What is kept of a group's labels and row."""

    split: str
    task_id: str
    input_start: str
    input_digest: int

    @classmethod
    def of(cls, rollout: StoredRollout) -> "GroupFacts":
        row: JsonObject = jsontext.loads(rollout.row)
        task_id = rollout.labels["task_id"]
        values = [value for value in row.values() if value != task_id]
        texts = (value if isinstance(value, str) else jsontext.dumps(value).decode() for value in values)
        start = " · ".join(texts)[:_INPUT_CHARACTERS]
        digest = xxh3_64_intdigest(json.dumps(row, sort_keys=True).encode())
        return cls(rollout.labels["split"], task_id, start, digest)


@dataclass(slots=True, eq=False)
class Group:
    task: "Task"
    first: int
    """The number of its first rollout."""
    input_digest: int
    results: list[float | Unrewarded | None]
    """For each sample: its reward, why it has none, or None until it has finished."""
    policy_version: int | None = None

    @property
    def rewards(self) -> list[float]:
        return [result for result in self.results if isinstance(result, float)]

    @property
    def unrewarded(self) -> list[Unrewarded]:
        return [result for result in self.results if isinstance(result, str)]

    def summary(self, job_id: str) -> GroupSummary:
        return GroupSummary(
            rollout_id=keys.rollout_id(job_id, self.first),
            samples=len(self.results),
            rewarded=len(self.rewards),
            unrewarded=Counter(self.unrewarded),
            mean_reward=mean(self.rewards),
            policy_version=self.policy_version,
        )


@dataclass(slots=True, eq=False)
class Task:
    id: str
    input_start: str
    id_order: str
    """Sorts task-9 before task-10."""
    groups: list[Group] = field(default_factory=list)
    """In the order in which they were added."""

    # The rest follow from the groups, and are set by `add_up`.
    rewards: tuple[float, ...] = ()
    """Lowest first."""
    mean_reward: float | None = None
    change: float | None = None
    unrewarded: int = 0
    input_digests: tuple[int, ...] = ()

    def add_up(self) -> None:
        by_group = [group.rewards for group in self.groups]
        means = [found for found in map(mean, by_group) if found is not None]
        self.rewards = tuple(sorted(reward for rewards in by_group for reward in rewards))
        self.mean_reward = mean(self.rewards)
        self.change = difference(means[-1], means[0]) if len(means) > 1 else None
        self.unrewarded = sum(len(group.unrewarded) for group in self.groups)
        self.input_digests = tuple(sorted({group.input_digest for group in self.groups}))

    def summary(self, job_id: str) -> TaskSummary:
        return TaskSummary(
            task_id=self.id,
            input=self.input_start,
            rewarded=len(self.rewards),
            unrewarded=Counter(reason for group in self.groups for reason in group.unrewarded),
            mean_reward=self.mean_reward,
            change=self.change,
            groups=len(self.groups),
            latest_groups=[group.summary(job_id) for group in self.groups[-_LATEST_GROUPS:]],
        )


class TaskTally:
    def __init__(self) -> None:
        self.rollouts = 0
        self.excluded: set[int] = set()
        self._splits: dict[str, dict[str, Task]] = {}
        self._group_of: dict[int, Group] = {}
        self._changed: set[Task] = set()

    @property
    def splits(self) -> set[str]:
        return set(self._splits)

    def tasks(self, split: str) -> dict[str, Task]:
        """By id."""
        while self._changed:
            self._changed.pop().add_up()
        return self._splits.get(split, {})

    def has_group_of(self, rollout: StoredRollout) -> bool:
        return rollout.number in self._group_of

    def add_group(self, rollout: StoredRollout, facts: GroupFacts) -> None:
        tasks = self._splits.setdefault(facts.split, {})
        if facts.task_id not in tasks:
            id_order = _DIGITS.sub(lambda digits: digits[0].zfill(12), facts.task_id)
            tasks[facts.task_id] = Task(facts.task_id, facts.input_start, id_order)
        task = tasks[facts.task_id]
        group = Group(task, rollout.state["group"], facts.input_digest, results=[None] * rollout.state["size"])
        insort(task.groups, group, key=lambda each: each.first)
        self._group_of |= dict.fromkeys(rollout.group_numbers, group)

    def add(self, rollout: StoredRollout) -> None:
        """Its group must have been added."""
        self.rollouts += 1
        group = self._group_of[rollout.number]
        group.results[rollout.sample] = self._result_of(rollout)
        versions = [version for version in (group.policy_version, rollout.policy_version) if version is not None]
        group.policy_version = min(versions, default=None)
        self._changed.add(group.task)

    def exclude(self, numbers: set[int]) -> None:
        """A rollout can be excluded before it finishes, or long after."""
        for number in numbers - self.excluded:
            group = self._group_of.get(number)
            if group and isinstance(group.results[number - group.first], float):
                group.results[number - group.first] = "excluded"
                self._changed.add(group.task)
        self.excluded |= numbers

    def _result_of(self, rollout: StoredRollout) -> float | Unrewarded:
        state = rollout.state["state"]
        if state == "failed" or state == "cancelled":
            return state
        if rollout.reward is None:
            return "unscored"
        return "excluded" if rollout.number in self.excluded else without_rounding_error(rollout.reward)
