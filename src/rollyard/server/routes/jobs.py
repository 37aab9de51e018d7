"""Jobs and their tasks."""

import asyncio
from typing import Annotated

from fastapi import Query

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import JOB_ID, AddedGroup, Job, JobChange, JobId, JobNamespace, NewJob, TaskBatch
from rollyard.schemas.runner import MAX_WAIT_SECONDS
from rollyard.server.access import ADMIN, READ, InNamespace, NamedJob, Shared, Team, router
from rollyard.server.team_jobs import check_team_job
from rollyard.store.jobs.add_tasks import add_groups

admin = router("jobs", ADMIN)
trainer = router("jobs", ADMIN, team="train")
reader = router("jobs", ADMIN, READ, team="read")
uploader = router("jobs", ADMIN, "tasks", team="train")
watcher = router("jobs", ADMIN, READ, "tasks", team="read")


@trainer.post("/jobs")
async def create_job(new: NewJob, team: Team, shared: Shared, namespace: InNamespace = None) -> Job:
    """Create an empty, open job. Inline rows are not added: send them as tasks."""
    if team:
        await check_team_job(new, team.namespace, shared)
    await shared.store.create_job(new, namespace, by_team=team is not None)
    return await shared.store.statuses.of(await shared.store.jobs.find(new.job_id, None))


@reader.get("/jobs")
async def list_jobs(shared: Shared, namespace: InNamespace = None) -> list[Job]:
    """Every job, or those of a namespace, newest first."""
    jobs = await shared.store.jobs.newest_first(namespace)
    listed = []
    for status in await asyncio.gather(*map(shared.store.statuses.of, jobs), return_exceptions=True):
        if isinstance(status, Job):
            listed.append(status)
        elif not (isinstance(status, RollyardError) and status.code == ErrorCode.NOT_FOUND):
            raise status
    return listed


@watcher.get("/jobs/{job}")
async def get_job(
    found: NamedJob, shared: Shared, wait_seconds: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0
) -> Job:
    """A job by its id, or the newest of a name in its namespace. Waits up to `wait_seconds` for it to finish."""
    async for _ in shared.store.wakes.on_change(found.id, "end", wait_seconds):
        status = await shared.store.statuses.of(found)
        if status.finished:
            break
    return status


@trainer.patch("/jobs/{job}")
async def update_job(found: NamedJob, change: JobChange, shared: Shared) -> Job:
    await shared.store.jobs.change(found, change)
    return await shared.store.statuses.of(found)


@trainer.delete("/jobs/{job}", status_code=204)
async def delete_job(job: str, team: Team, shared: Shared, namespace: InNamespace = None) -> None:
    """Delete a job and its rollouts. It takes the id and no name, so that a repeat cannot reach an older job."""
    if not JOB_ID.fullmatch(job):
        raise RollyardError("delete a job by its job_id, not its name")
    found = await shared.store.jobs.by_id(job)
    # To a team, another's job is as one that has been deleted already.
    if found and (team is None or found.namespace == team.namespace):
        found.check_namespace(namespace)
        await shared.store.copier.check_unneeded(found)
        await shared.store.archiver.delete(found)


@admin.put("/jobs/{job}/namespace", status_code=204)
async def set_namespace(job: JobId, given: JobNamespace, shared: Shared) -> None:
    """Give a namespace to a job that has none, by its id. Nothing happens if the job has been deleted."""
    await shared.store.jobs.set_namespace(job, given.namespace)


@uploader.post("/jobs/{job}/tasks")
async def add_tasks(found: NamedJob, batch: TaskBatch, shared: Shared) -> list[AddedGroup]:
    """Add a group of rollouts for each task. A task whose `group_id` is known is not added again."""
    if found.spec.rescore_of:
        raise RollyardError(
            f"job {found.name} runs no agent, so it takes no tasks: it has rescoreOf", ErrorCode.CONFLICT
        )
    return await add_groups(shared.store.link, found, batch)


@uploader.post("/jobs/{job}/close")
async def close_job(found: NamedJob, shared: Shared) -> Job:
    """Say that no more tasks will come. A job cannot complete before this. One with `rescoreOf` closes itself."""
    if not found.spec.rescore_of:
        await shared.store.jobs.close(found)
    return await shared.store.statuses.of(found)


@trainer.post("/jobs/{job}/cancel")
async def cancel_job(found: NamedJob, shared: Shared) -> Job:
    await shared.store.jobs.stop(found, "cancelled")
    return await shared.store.statuses.of(found)
