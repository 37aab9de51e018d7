"""Picking a job up where `rollyard run` left it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollyard.cli.upload import checked_now
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job, Task
from rollyard.schemas.spec import MUTABLE_FIELDS, JobSpec, Metadata, RolloutJob
from rollyard.tasks.jobfile import job_tasks

_SOURCE = {"file", "inline", "config_map", "limit", "keep_open"}
_START_AGAIN = "undo that, or drop --resume to start a new job, in which spec.keepSuccessesOf can name this one"


def find_job(
    store: RolloutStore, job_file: Path, manifest: RolloutJob, flag: str | None
) -> tuple[Job, Iterator[Task] | None]:
    """The job to continue, and the tasks that it has yet to be sent; None when they are not ours to send.

    `flag` is the value of --namespace.
    """
    spec = manifest.spec
    job = _newest(store, manifest.metadata, flag)
    source = job.spec.tasks
    submitted = source.keep_open and source.file is None and source.inline is None and source.config_map is None
    ignored = _SOURCE if submitted else {"inline"}
    if changed := changed_fields(job.spec, spec, ignored):
        fields = ", ".join(changed)
        raise RollyardError(f"{job_file} has changed in {fields} since job {job.name} started; {_START_AGAIN}")
    return job, None if submitted else _unsent(store, job, job_tasks(job_file, spec))


def changed_fields(old: JobSpec, new: JobSpec, ignored_in_tasks: set[str]) -> list[str]:
    """Those that differ, and cannot change on a live job."""
    return list(_differences(_fixed(old, ignored_in_tasks), _fixed(new, ignored_in_tasks), "spec"))


def _newest(store: RolloutStore, metadata: Metadata, flag: str | None) -> Job:
    name = metadata.name
    namespace = flag or metadata.namespace
    named = [job for job in store.list_jobs() if job.name == name]
    # An older `rollyard run` gave a job no namespace, whatever its file said.
    acceptable = [flag] if flag else [namespace, None]
    for wanted in acceptable:
        for job in named:
            if job.namespace == wanted:
                return job
    if named and namespace is None:
        # The server refuses the name if several namespaces have it.
        return store.get_job(name)
    where = f" in namespace {namespace}" if namespace else ""
    raise RollyardError(f"there is no job named {name}{where} to resume; drop --resume to start it")


def _fixed(spec: JobSpec, ignored_in_tasks: set[str]) -> dict[str, Any]:
    return spec.model_dump(exclude=MUTABLE_FIELDS) | {"tasks": spec.tasks.model_dump(exclude=ignored_in_tasks)}


def _differences(old: Any, new: Any, where: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{where}.{key}")
    elif old != new:
        yield where


def _unsent(store: RolloutStore, job: Job, tasks: Iterator[Task]) -> Iterator[Task]:
    """A group's id is a digest of its row, so comparing ids finds any edit."""
    changed = RollyardError(f"the tasks have changed since job {job.name} started; {_START_AGAIN}")
    for rollout in store.iter_rollouts(job.job_id, steps=False):
        if rollout.sample == 0:
            task = next(tasks, None)
            if task is None and job.spec.tasks.keep_open:
                break
            if task is None or task.group_id != rollout.group_id:
                raise changed
    if job.closed and job.phase not in ("Cancelled", "Failed") and next(tasks, None) is not None:
        raise changed
    return checked_now(tasks)
