"""`upload_tasks FILE JOB_ID SPEC`: add a task file's rows to a job."""

import asyncio
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.spec import JobSpec
from rollyard.tasks.files import read_tasks
from rollyard.tasks.rows import in_parts

BAD_TASKS_EXIT_CODE = 2
BAD_TASKS = (ErrorCode.INVALID, ErrorCode.TOO_LARGE)
# The operator posts the lines of the log that start with this as Events.
WARNING_PREFIX = "warning: "


async def add_all(store: AsyncRolloutStore, job_id: str, spec: JobSpec, tasks: Iterable[Task]) -> None:
    """Can be repeated from the start, since each task has the same `group_id` every time."""
    for part in in_parts(tasks):
        await store.add_tasks(job_id, part)
    if not spec.tasks.keep_open:
        await store.close_job(job_id)


async def main(file: str, job_id: str, spec_json: str) -> int:
    spec = JobSpec.model_validate_json(spec_json)

    def say(message: str) -> None:
        print(message.replace(file, spec.tasks.file or file), file=sys.stderr)

    try:
        async with AsyncRolloutStore.connect(os.environ["ROLLYARD_URL"], key=os.environ["ROLLYARD_TOKEN"]) as store:
            tasks = read_tasks(Path(file), spec, warn=lambda message: say(WARNING_PREFIX + message))
            await add_all(store, job_id, spec, tasks)
    except RollyardError as error:
        say(str(error))
        return BAD_TASKS_EXIT_CODE if error.code in BAD_TASKS else 1
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
