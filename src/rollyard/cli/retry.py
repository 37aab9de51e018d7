"""`rollyard retry`."""

import asyncio
import secrets
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rollyard.cli.output import note, report
from rollyard.cli.server import Server
from rollyard.cli.submit import create, without_source
from rollyard.cli.summary import job_text
from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.blocking import RolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job, Task, TaskSettings
from rollyard.schemas.spec import Metadata, RolloutJob
from rollyard.tasks.jobfile import read_job_file


class _FailedTask(NamedTuple):
    task: Task
    settings: TaskSettings


def retry_job(server: Server, name: str, job_file: Path | None, as_json: bool) -> None:
    given = read_job_file(job_file) if job_file else None
    if given and server.is_cluster:
        server = server.for_manifest(given)
    with server.locate() as (url, key), RolloutStore(server.client(url, key)) as store:
        old = store.get_job(name)
        server = beside(server, old, given)
        if (given or old).spec.rescore_of:
            advice = "run `rollyard rescore` again, or name a job file with which to run the failed tasks' agents"
            raise RollyardError(f"a rescoring runs no agent, so it cannot be retried; {advice}")
        failed = asyncio.run(_failed_tasks(server.client(url, key), old))
        if not failed:
            raise RollyardError(f"no rollout of job {old.name} has failed, so there is nothing to retry")
        if not old.finished:
            note(f"warning: job {old.name} has not finished; only the tasks that have failed so far are retried")
        manifest = without_source(given or _manifest_of(old))
        # Each of these tasks has a failed rollout, so none could be kept.
        manifest.spec.keep_successes_of = None
        if server.is_cluster:
            # The old RolloutJob may still have the name. Elsewhere it is kept, for `run --resume` to find.
            manifest.metadata.name = f"{manifest.metadata.name[:52].rstrip('-.')}-retry-{secrets.token_hex(2)}"
        job_id = create(server, store, manifest)
        _add_again(store, job_id, old, failed)
        job = store.close_job(job_id)
    words = ("watch", job.name) if server.is_cluster else ("run", job_file or "JOB.yaml", "--resume")
    text = f"Job {job_text(job)} has the failed tasks, {len(failed):,} in all. Next:\n  {server.command(*words)}"
    report(as_json, job.model_dump(mode="json"), text)


def beside(server: Server, old: Job, given: RolloutJob | None) -> Server:
    """Where the new job goes: in the old one's namespace, if it has one."""
    if given:
        server = server.for_manifest(given)
    if old.namespace and server.namespace and old.namespace != server.namespace:
        raise RollyardError(f"the job file says namespace {server.namespace}, and job {old.name} is in {old.namespace}")
    return server.in_namespace(old.namespace or server.namespace)


async def _failed_tasks(store: AsyncRolloutStore, job: Job) -> list[_FailedTask]:
    """One for each group that had a failed rollout."""
    async with store:
        by_group = {each.group_id: each async for each in store.iter_rollouts(job.job_id, state="failed", steps=False)}
        rollouts = list(by_group.values())
        settings = await RunnerClient(store, job.job_id).task_settings([rollout.id for rollout in rollouts])
    return [
        _FailedTask(Task(input=rollout.input, task_id=rollout.task_id, group_id=rollout.group_id), own)
        for rollout, own in zip(rollouts, settings, strict=True)
    ]


def _add_again(store: RolloutStore, job_id: str, old: Job, failed: list[_FailedTask]) -> None:
    for settings, alike in groupby(failed, key=lambda each: each.settings):
        # A task with no number of its own follows the new job's, which a changed job file may set.
        samples = None if settings.samples == old.spec.samples_per_task else settings.samples
        store.add_tasks(
            job_id,
            [each.task for each in alike],
            samples=samples,
            sampling=settings.sampling,
            split=settings.split,
            priority=settings.priority,
        )


def _manifest_of(job: Job) -> RolloutJob:
    spec = job.spec.model_copy(update={"suspend": False})
    return RolloutJob(
        api_version="rollyard.dev/v1alpha1", kind="RolloutJob", metadata=Metadata(name=job.name), spec=spec
    )
