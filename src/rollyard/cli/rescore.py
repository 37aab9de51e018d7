"""`rollyard rescore`."""

import asyncio
import signal
from pathlib import Path

from rollyard.cli.comparison import compare
from rollyard.cli.jobs import follow
from rollyard.cli.models import ModelFlags
from rollyard.cli.output import note, say, say_table
from rollyard.cli.rescore_spec import check_same_tasks, read_rescore_file, rescoring_of
from rollyard.cli.resume import changed_fields
from rollyard.cli.retry import beside
from rollyard.cli.run import resume_command, work_here
from rollyard.cli.server import Server
from rollyard.cli.submit import create
from rollyard.cli.summary import job_text, say_job
from rollyard.client.blocking import RolloutStore
from rollyard.local.runner import check_runnable
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.spec import RolloutJob


def rescore_job(server: Server, name: str, job_file: Path, model: ModelFlags, resume: bool, as_json: bool) -> int:
    """Returns the exit code."""
    given = read_rescore_file(job_file)
    _check_flags(server, given, model)
    if server.is_cluster:
        server = server.for_manifest(given)
    workdir = job_file.absolute().parent
    job: Job | None = None
    try:
        # With no namespace, so that the jobs of them all share a model that this run registers.
        with server.locate() as (url, key), RolloutStore(server.in_namespace(None).client(url, key)) as store:
            with RolloutStore(server.client(url, key)) as in_namespace:
                old, job = _find_jobs(in_namespace, name, given, resume)
            server = beside(server, job or old, given)
            if old.namespace is None and not server.is_cluster:
                # A job can copy only from its own namespace, whichever the file names.
                server = server.in_namespace(None)
            manifest = rescoring_of(old, given, job_file, on_cluster=server.is_cluster)
            spec = manifest.spec
            if job:
                _check_unchanged(job, manifest, job_file)
            else:
                check_same_tasks(store, old, given, job_file)
                _note_what_to_expect(old, manifest)
            if server.is_cluster:
                job = job or store.get_job(create(server, store, manifest))
                note(f"Job {job_text(job)} runs on the cluster. Ctrl-C leaves it running.")
                job = follow(store, job, old.counts.total)
            elif job is None or not job.finished:
                check_runnable(spec, workdir)
                model.check(spec)
                with model.provide(server, store, spec):
                    job = job or store.get_job(create(server, store, manifest))
                    job = store.update_job(job.job_id, parallelism=spec.parallelism, suspend=spec.suspend)
                    job = work_here(server, url, key, job, workdir, old.counts.total)
            return _say_result(server, store, job, as_json)
    except (KeyboardInterrupt, asyncio.CancelledError):
        note(
            f"Interrupted. The scores so far are kept. Continue with:\n  {resume_command()}" if job else "Interrupted."
        )
        return 128 + signal.SIGINT


def _check_flags(server: Server, given: RolloutJob, model: ModelFlags) -> None:
    if not (model.local or model.url or model.engine):
        return
    if server.is_cluster:
        raise RollyardError("a cluster's models are registered with `rollyard model add`, so drop the model flags")
    if not (given.spec.verifier and given.spec.verifier.model):
        raise RollyardError("the model flags are for verifier.model, which the file does not set. No policy is called")


def _find_jobs(store: RolloutStore, name: str, given: RolloutJob, resume: bool) -> tuple[Job, Job | None]:
    """The job whose episodes are scored, and the rescoring to continue. That stands in for a deleted old job."""
    new_name = given.metadata.name
    named = _find(store, name) if resume else store.get_job(name)
    # A rescoring that took the old job's name is what that name now means.
    if named and name == new_name and named.spec.rescore_of and (resume or not named.finished):
        named = _find(store, named.spec.rescore_of) or named
    earlier = [job for job in store.list_jobs() if job.name == new_name and job.spec.rescore_of]
    if named:
        earlier = [job for job in earlier if named.job_id in (job.spec.rescore_of, job.job_id)]
    else:
        earlier = [job for job in earlier if not _find(store, str(job.spec.rescore_of))]
    if named and not resume:
        if earlier and not earlier[0].finished:
            note(f"Job {job_text(earlier[0])} is an unfinished rescoring of the same job, which --resume continues.")
        return named, None
    if not earlier:
        raise RollyardError(f"there is no rescoring of {name} named {new_name} to resume; drop --resume to start it")
    return named or earlier[0], earlier[0]


def _find(store: RolloutStore, name: str) -> Job | None:
    try:
        return store.get_job(name)
    except RollyardError as error:
        if error.code != ErrorCode.NOT_FOUND:
            raise
        return None


def _check_unchanged(job: Job, manifest: RolloutJob, job_file: Path) -> None:
    spec = manifest.spec.model_copy(update={"rescore_of": job.spec.rescore_of})
    if changed := changed_fields(job.spec, spec, set()):
        advice = "undo that, or drop --resume to score every episode anew"
        raise RollyardError(f"{job_file} has changed in {', '.join(changed)} since job {job.name} started; {advice}")


def _note_what_to_expect(old: Job, new: RolloutJob) -> None:
    if not old.finished:
        note(
            f"warning: job {old.name} has not finished. Tasks that it gets from now on are left out, "
            "and a rollout whose agent has not ended is copied as cancelled"
        )
    if old.spec.shares_container:
        kept = ", ".join(old.spec.config.artifacts) or "it kept none"
        note(
            f"warning: job {old.name}'s containers are gone. "
            f"This verifier gets only each task, the agent's output, its transcript and its artifacts ({kept})"
        )
    if old.spec.model and not new.spec.model_names:
        note("The verifier is given no model, since the file sets no verifier.model.")
    if old.name == new.metadata.name:
        note(f"The name {old.name} will mean the new job. The old one keeps its id, {old.job_id}.")


def _say_result(server: Server, store: RolloutStore, job: Job, as_json: bool) -> int:
    old = _find(store, str(job.spec.rescore_of))
    comparison = None
    if old:
        comparison = compare(store.iter_rollouts(old.job_id, steps=False), store.iter_rollouts(job.job_id, steps=False))
    export = server.command("export", job.job_id, "--out", "rollouts.jsonl")
    figures = {"comparison": comparison.model_dump() if comparison else None}
    say_job(store, job, as_json, figures, export=export, dashboard=server.command("ui", job.job_id))
    if comparison and not as_json:
        say()
        say_table(comparison.rows())
    return 0 if _scored_all_that_it_could(store, job) else 1


def _scored_all_that_it_could(store: RolloutStore, job: Job) -> bool:
    """A rollout that no verifier was given had failed in the old job."""
    if job.phase != "Complete" or (job.counts.total and not job.counts.succeeded):
        return False
    failed = store.iter_rollouts(job.job_id, state="failed", steps=False)
    return not any(attempt.stage == "verifier" for rollout in failed for attempt in store.list_attempts(rollout.id))
