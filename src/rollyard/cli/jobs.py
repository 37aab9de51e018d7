"""`rollyard list`, `show`, `watch`, `logs`, `export`, `cancel` and `delete`."""

import json
import os
import time
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import cast

from pydantic import ValidationError

from rollyard import exports
from rollyard.cli.output import confirm, note, report, say_json, say_json_with_list, say_table
from rollyard.cli.progress import progress
from rollyard.cli.server import Server
from rollyard.cli.summary import duration_text, job_text, reward_text, say_job
from rollyard.cli.transcript import say_logs, say_rollout
from rollyard.client.blocking import RolloutStore
from rollyard.common.arrow import use_system_allocator
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import ROLLOUT_ID, Job
from rollyard.schemas.queries import Filters, RolloutQuery

_LOOK_SECONDS = 0.5
_STDIN = 0


def is_rollout_id(name: str) -> bool:
    return bool(ROLLOUT_ID.fullmatch(name))


def list_jobs(server: Server, as_json: bool) -> None:
    with server.store() as store:
        jobs = store.list_jobs()
    if as_json:
        say_json([job.model_dump(mode="json") for job in jobs])
    elif jobs:
        say_table(_job_table(jobs))
    else:
        note(f"No jobs in namespace {server.namespace}." if server.namespace else "No jobs.")


def _job_table(jobs: list[Job]) -> list[list[object]]:
    rows: list[list[object]] = [["NAME", "PHASE", "DONE", "FAILED", "REWARD", "AGE", "ID", "NAMESPACE"]]
    for job in jobs:
        done = f"{job.counts.finished}/{job.counts.total}"
        age = duration_text((datetime.now(UTC) - job.created_at).total_seconds())
        reward = reward_text(job.mean_reward)
        rows.append([job.name, job.phase, done, job.counts.failed, reward, age, job.job_id, job.namespace or "-"])
    if any(job.namespace for job in jobs):
        return rows
    return [row[:-1] for row in rows]


def show(server: Server, name: str, as_json: bool) -> None:
    with server.store() as store:
        if not is_rollout_id(name):
            server.wait_for_operator(name)
            say_job(store, store.get_job(name), as_json)
        elif as_json:
            rollout = store.get_rollout(name)
            steps = (step.model_dump(mode="json") for step in rollout.steps)
            say_json_with_list(rollout.model_dump(mode="json", exclude={"steps"}), "steps", steps)
        else:
            say_rollout(store.get_rollout(name), store.list_attempts(name))


def watch(server: Server, name: str, as_json: bool) -> int:
    """Returns the exit code."""
    with server.store() as store:
        server.wait_for_operator(name)
        return say_job(store, follow(store, store.get_job(name)), as_json)


def follow(store: RolloutStore, job: Job, expected: int = 0) -> Job:
    """Shows the job's progress until it has finished. `expected` is as for `progress`."""
    with progress(job.name, expected) as show_progress:
        while not job.finished:
            show_progress(job)
            time.sleep(_LOOK_SECONDS)
            job = store.get_job(job.job_id)
    return job


def logs(server: Server, name: str, limit: int, as_json: bool) -> None:
    with server.store() as store:
        ids = [name]
        if not is_rollout_id(name):
            job = store.get_job(name)
            failed = store.iter_rollouts(job.job_id, state="failed", steps=False)
            ids = [rollout.id for rollout in islice(failed, limit)]
            shown = f"Showing {len(ids)} of the {job.counts.failed:,} failed rollouts of job {job.name}."
            note(shown if ids else f"No rollout of job {job.name} has failed. Name one, such as {job.job_id}.0")
        found = {rollout_id: store.list_attempts(rollout_id) for rollout_id in ids}
    if as_json:
        fields = {"stage", "attempt", "exit_code", "error", "log"}
        listed = []
        for rollout_id, attempts in found.items():
            listed += [{"rollout_id": rollout_id} | attempt.model_dump(include=fields) for attempt in attempts]
        say_json(listed)
    else:
        for rollout_id, attempts in found.items():
            say_logs(rollout_id, attempts)


def checked_filters(**flags: object) -> Filters:
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        query = RolloutQuery.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        raise RollyardError(f"--{flag}: {problem['msg']}") from None
    for name, low, high in (
        ("reward", query.min_reward, query.max_reward),
        ("policy-version", query.min_policy_version, query.max_policy_version),
    ):
        if low is not None and high is not None and low > high:
            raise RollyardError(f"--min-{name} {low} is above --max-{name} {high}, so nothing could match")
    return cast(Filters, given)


def export_job(server: Server, name: str, out: Path, format_name: str, filters: Filters, as_json: bool) -> None:
    use_system_allocator()
    write = exports.writer_for(format_name)
    exports.check_writable(out, write)
    with server.store() as store:
        job = store.get_job(name)
        if not job.finished and "snapshot" not in filters:
            note(f"warning: job {job.name} has not finished; its rollouts are written as they stand")
        written = exports.export(store.iter_rollouts(job.job_id, **filters), out, write)
    summary = {"job_id": job.job_id, "out": str(out), "records": written.records} | written.figures
    if out != exports.STDOUT:
        report(as_json, summary, "\n".join([f"Wrote {written.records:,} records to {out}.", *written.remarks]))
    elif written.remarks:
        note(json.dumps(summary) if as_json else "\n".join(written.remarks))


def cancel(server: Server, name: str, as_json: bool) -> None:
    with server.store() as store:
        job = store.cancel_job(store.get_job(name).job_id)
    outcome = f"had already ended as {job.phase}" if job.phase in ("Complete", "Failed") else "is cancelled"
    report(as_json, job.model_dump(mode="json"), f"Job {job_text(job)} {outcome}. Its rollouts are kept.")


def delete(server: Server, name: str, yes: bool, as_json: bool) -> int:
    """Returns the exit code."""
    with server.store() as store:
        job = store.get_job(name)
        if not yes and os.isatty(_STDIN) and not _confirm_deletion(server, job):
            note("Nothing was deleted.")
            return 1
        delete_everywhere(server, store, job)
    text = f"Deleted job {job_text(job)} and its {job.counts.total:,} rollouts."
    report(as_json, {"deleted": job.job_id}, text)
    return 0


def delete_everywhere(server: Server, store: RolloutStore, job: Job) -> None:
    if server.is_cluster:
        from rollyard.kube.resources import delete_rollout_job

        # First, or the operator would create the job again.
        delete_rollout_job(job.name, job.job_id, server.context, job.namespace or server.namespace)
    store.delete_job(job.job_id)


def _confirm_deletion(server: Server, job: Job) -> bool:
    note(f"Job {job_text(job)} is {job.phase}, and was created {job.created_at:%Y-%m-%d %H:%M %Z}.")
    resource = ", with its RolloutJob if it has one" if server.is_cluster else ""
    return confirm(f"Delete it and its {job.counts.total:,} rollouts for good{resource}?")
