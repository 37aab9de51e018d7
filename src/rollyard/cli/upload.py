"""Sending tasks from this machine to a job."""

from collections.abc import Iterator
from itertools import chain, islice

from rollyard.client.blocking import RolloutStore
from rollyard.schemas.jobs import Task

_TASKS_PER_CALL = 10_000


def checked_now(tasks: Iterator[Task]) -> Iterator[Task]:
    """A source checks all its rows before it yields one, so taking the first brings any error forward."""
    return chain(list(islice(tasks, 1)), tasks)


def upload(store: RolloutStore, job_id: str, tasks: Iterator[Task], *, keep_open: bool) -> None:
    # In several calls, because each returns all of its groups.
    for first in tasks:
        store.add_tasks(job_id, chain([first], islice(tasks, _TASKS_PER_CALL - 1)))
    if not keep_open:
        store.close_job(job_id)
