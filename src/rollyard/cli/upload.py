"""Sending tasks from this machine to a job."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

from rollyard.cli.output import note
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Task
from rollyard.tasks.rows import in_parts

_LOOK_SECONDS = 2


def checked_now(tasks: Iterator[Task]) -> Iterator[Task]:
    """A source checks all its rows before it yields one, so taking the first brings any error forward."""
    return chain(list(islice(tasks, 1)), tasks)


def upload(store: RolloutStore, job_id: str, tasks: Iterator[Task], *, keep_open: bool) -> None:
    with _showing_message(store, job_id):
        for part in in_parts(tasks):
            store.add_tasks(job_id, part)
    if not keep_open:
        store.close_job(job_id)


@contextmanager
def _showing_message(store: RolloutStore, job_id: str) -> Iterator[None]:
    """`add_tasks` waits in silence while Redis has no room. The job's message says why."""
    done = threading.Event()

    def watch() -> None:
        shown = None
        with suppress(RollyardError):
            while not done.wait(_LOOK_SECONDS):
                message = store.get_job(job_id).message
                if message and message != shown:
                    note(message)
                    shown = message

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
