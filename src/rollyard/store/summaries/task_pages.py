"""Pages of a job's tasks, and of one task's groups. Pure."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import Any, get_args

from rollyard.schemas.by_task import GroupPage, GroupQuery, JudgedTask, Outcome, TaskOrder, TaskPage, TaskQuery
from rollyard.store.summaries.task_tally import Task, TaskTally

_OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


def default_split(splits: set[str]) -> str:
    return "train" if "train" in splits else min(splits, default="train")


def task_page(job_id: str, tally: TaskTally, query: TaskQuery) -> TaskPage:
    split = query.split or default_split(tally.splits)
    tasks = tally.tasks(split).values()
    solved_reward = _default_solved_reward(tasks) if query.solved_reward is None else query.solved_reward
    outcomes = dict.fromkeys(_OUTCOMES, 0)
    matching = []
    for task in tasks:
        outcome = _outcome(task, solved_reward)
        outcomes[outcome] += 1
        if query.outcome in (None, outcome) and (query.search or "") in task.id:
            matching.append(task)
    ordered = _sorted(matching, _sort_key(query.sort, solved_reward), query.descending)
    rows = [
        JudgedTask(
            **dict(task.summary(job_id)), outcome=_outcome(task, solved_reward), solved=_solved(task, solved_reward)
        )
        for task in ordered[query.offset : query.offset + query.limit]
    ]
    return TaskPage(
        rollouts=tally.rollouts,
        split=split,
        splits=sorted(tally.splits),
        matching=len(matching),
        solved_reward=solved_reward,
        outcomes=outcomes,
        tasks=rows,
    )


def group_page(job_id: str, tally: TaskTally, query: GroupQuery) -> GroupPage:
    split = query.split or default_split(tally.splits)
    task = tally.tasks(split).get(query.task_id)
    groups = task.groups if task else []
    return GroupPage(
        rollouts=tally.rollouts,
        split=split,
        splits=sorted(tally.splits),
        matching=len(groups),
        task=task.summary(job_id) if task else None,
        groups=[group.summary(job_id) for group in groups[query.offset : query.offset + query.limit]],
    )


def _default_solved_reward(tasks: Collection[Task]) -> float:
    """1, as for a `TaskFeeder`, unless the rewards are plainly on another scale."""
    lowest = min((task.rewards[0] for task in tasks if task.rewards), default=0)
    highest = max((task.rewards[-1] for task in tasks if task.rewards), default=0)
    # Such as a cost for each step. If all are the same, nothing shows that any is a success.
    are_costs = lowest < highest < -1
    return highest if highest > 1 or are_costs else 1


def _solved(task: Task, solved_reward: float) -> int:
    return len(task.rewards) - bisect_left(task.rewards, solved_reward)


def _outcome(task: Task, solved_reward: float) -> Outcome:
    if not task.rewards:
        return "no_reward"
    if task.rewards[0] >= solved_reward:
        return "always"
    return "never" if task.rewards[-1] < solved_reward else "mixed"


def _sort_key(order: TaskOrder, solved_reward: float) -> Callable[[Task], Any]:
    keys: dict[TaskOrder, Callable[[Task], Any]] = {
        "task_id": lambda task: task.id_order,
        "outcome": lambda task: _OUTCOMES.index(_outcome(task, solved_reward)),
        "solved": lambda task: _solved(task, solved_reward) / len(task.rewards) if task.rewards else None,
        "mean_reward": lambda task: task.mean_reward,
        "change": lambda task: task.change,
        "unrewarded": lambda task: task.unrewarded,
        "groups": lambda task: len(task.groups),
    }
    return keys[order]


def _sorted(tasks: list[Task], key: Callable[[Task], Any], descending: bool) -> list[Task]:
    """Ties are in the order of their ids, and tasks with no value are last either way."""
    tasks = sorted(tasks, key=lambda task: task.id_order)
    with_value = [task for task in tasks if key(task) is not None]
    return sorted(with_value, key=key, reverse=descending) + [task for task in tasks if key(task) is None]
