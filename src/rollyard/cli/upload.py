"""Sending tasks from this machine to a job."""

from collections.abc import Iterator
from itertools import chain, islice

from rollyard.client.blocking import RolloutStore
from rollyard.schemas.jobs import Task
from rollyard.tasks.rows import in_parts


def checked_now(tasks: Iterator[Task]) -> Iterator[Task]:
    """A source checks all its rows before it yields one, so taking the first brings any error forward."""
    return chain(list(islice(tasks, 1)), tasks)


def upload(store: RolloutStore, job_id: str, tasks: Iterator[Task], *, keep_open: bool) -> None:
    for part in in_parts(tasks):
        store.add_tasks(job_id, part)
    if not keep_open:
        store.close_job(job_id)
