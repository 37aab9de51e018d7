"""`rollyard retry`."""

import secrets
from collections import defaultdict
from pathlib import Path

from rollyard.cli.output import note, report
from rollyard.cli.server import Server
from rollyard.cli.submit import create, without_source
from rollyard.cli.summary import job_text
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job, Task
from rollyard.schemas.spec import Metadata, RolloutJob
from rollyard.tasks.jobfile import read_job_file


def retry_job(server: Server, name: str, job_file: Path | None, as_json: bool) -> None:
    given = read_job_file(job_file) if job_file else None
    if given and server.is_cluster:
        server = server.for_manifest(given)
    with server.store() as store:
        old = store.get_job(name)
        server = _beside(server, old, given)
        if not (splits := _failed_tasks(store, old)):
            raise RollyardError(f"no rollout of job {old.name} has failed, so there is nothing to retry")
        if not old.finished:
            note(f"warning: job {old.name} has not finished; only the tasks that have failed so far are retried")
        manifest = without_source(given or _manifest_of(old))
        if server.is_cluster:
            # The old RolloutJob may still have the name. Elsewhere it is kept, for `run --resume` to find.
            manifest.metadata.name = f"{manifest.metadata.name[:52].rstrip('-.')}-retry-{secrets.token_hex(2)}"
        job_id = create(server, store, manifest)
        for split, tasks in splits.items():
            store.add_tasks(job_id, tasks.values(), split=split)
        job = store.close_job(job_id)
    words = ("watch", job.name) if server.is_cluster else ("run", job_file or "JOB.yaml", "--resume")
    count = sum(map(len, splits.values()))
    text = f"Job {job_text(job)} has the failed tasks, {count:,} in all. Next:\n  {server.command(*words)}"
    report(as_json, job.model_dump(mode="json"), text)


def _beside(server: Server, old: Job, given: RolloutJob | None) -> Server:
    """Where the new job goes: in the old one's namespace, if it has one."""
    if given:
        server = server.for_manifest(given)
    if old.namespace and server.namespace and old.namespace != server.namespace:
        raise RollyardError(f"the job file says namespace {server.namespace}, and job {old.name} is in {old.namespace}")
    return server.in_namespace(old.namespace or server.namespace)


def _failed_tasks(store: RolloutStore, job: Job) -> dict[str, dict[str, Task]]:
    """By split, then by the group that each failed in."""
    splits: defaultdict[str, dict[str, Task]] = defaultdict(dict)
    for rollout in store.iter_rollouts(job.job_id, state="failed", steps=False):
        task = Task(input=rollout.input, task_id=rollout.task_id, group_id=rollout.group_id)
        splits[rollout.split][rollout.group_id] = task
    return splits


def _manifest_of(job: Job) -> RolloutJob:
    spec = job.spec.model_copy(update={"suspend": False})
    return RolloutJob(
        api_version="rollyard.dev/v1alpha1", kind="RolloutJob", metadata=Metadata(name=job.name), spec=spec
    )
