"""Two jobs' rewards on the tasks that they share. Pure."""

from collections import Counter
from typing import NamedTuple

from rollyard.schemas.by_task import Change, ComparisonQuery, JobComparison, TaskPair
from rollyard.store.summaries.reward_statistics import difference, interval_of_mean, mean
from rollyard.store.summaries.task_pages import default_split
from rollyard.store.summaries.task_tally import Task, TaskTally


class _Compared(NamedTuple):
    task: Task
    other: Task
    reward: float
    other_reward: float
    difference: float

    @property
    def change(self) -> Change:
        if self.difference == 0:
            return "same"
        return "better" if self.difference > 0 else "worse"


def compare(job_id: str, tally: TaskTally, other_id: str, other: TaskTally, query: ComparisonQuery) -> JobComparison:
    splits = tally.splits | other.splits
    split = query.split or default_split((tally.splits & other.splits) or splits)
    ours, theirs = tally.tasks(split), other.tasks(split)
    same_id = {task: theirs[task.id] for task in ours.values() if task.id in theirs}
    shared = same_id if query.match == "id" else _same_input(ours, theirs, same_id)
    compared = _with_rewards(shared)
    reward = mean([each.reward for each in compared])
    other_reward = mean([each.other_reward for each in compared])
    changes = Counter(each.change for each in compared)
    matching = [each for each in compared if query.change in (None, each.change)]
    matching.sort(key=lambda each: (-abs(each.difference), each.task.id_order))
    pairs = [
        TaskPair(task=each.task.summary(job_id), other=each.other.summary(other_id), difference=each.difference)
        for each in matching[query.offset : query.offset + query.limit]
    ]
    return JobComparison(
        rollouts=tally.rollouts,
        other_rollouts=other.rollouts,
        split=split,
        splits=sorted(splits),
        matching=len(matching),
        changes={"better": changes["better"], "worse": changes["worse"], "same": changes["same"]},
        mean_reward=reward,
        other_mean_reward=other_reward,
        difference=None if reward is None or other_reward is None else difference(reward, other_reward),
        interval=interval_of_mean([each.difference for each in compared]),
        only_here=len(ours) - len(shared),
        only_other=len(theirs) - len(shared),
        unrewarded=len(shared) - len(compared),
        different_input=sum(task.input_digests != namesake.input_digests for task, namesake in same_id.items()),
        pairs=pairs,
    )


def _same_input(ours: dict[str, Task], theirs: dict[str, Task], same_id: dict[Task, Task]) -> dict[Task, Task]:
    """Tasks of one job that have the same input are told apart by their ids."""
    pairs = {task: other for task, other in same_id.items() if task.input_digests == other.input_digests}
    their_inputs = _by_unique_input(theirs)
    for digests, task in _by_unique_input(ours).items():
        if digests in their_inputs:
            pairs[task] = their_inputs[digests]
    return pairs


def _by_unique_input(tasks: dict[str, Task]) -> dict[tuple[int, ...], Task]:
    uses = Counter(task.input_digests for task in tasks.values())
    return {task.input_digests: task for task in tasks.values() if uses[task.input_digests] == 1}


def _with_rewards(pairs: dict[Task, Task]) -> list[_Compared]:
    return [
        _Compared(task, other, task.mean_reward, other.mean_reward, difference(task.mean_reward, other.mean_reward))
        for task, other in pairs.items()
        if task.mean_reward is not None and other.mean_reward is not None
    ]
