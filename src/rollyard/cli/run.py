"""`rollyard run`: the server, the model and the worker on this machine."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollyard import exports
from rollyard.cli.models import ModelFlags
from rollyard.cli.output import note
from rollyard.cli.progress import progress
from rollyard.cli.resume import find_job
from rollyard.cli.server import PATIENCE, Server
from rollyard.cli.summary import say_job
from rollyard.cli.upload import checked_now, upload
from rollyard.client.asynchronous import DEFAULT_PATIENCE, AsyncRolloutStore
from rollyard.client.blocking import RolloutStore
from rollyard.local.runner import check_runnable, local_runner
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.spec import JobSpec
from rollyard.tasks.jobfile import job_tasks, read_job_file
from rollyard.tasks.shards import would_read

_LOOK_SECONDS = 0.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_job(server: Server, job_file: Path, model: ModelFlags, out: Path | None, resume: bool, as_json: bool) -> int:
    """Returns the exit code."""
    manifest = read_job_file(job_file)
    namespace = server.for_manifest(manifest).namespace
    spec = manifest.spec
    workdir = job_file.absolute().parent
    check_runnable(spec, workdir)
    model.check(spec)
    if out:
        _check_out(out, job_file, spec)
    tasks = None if resume else checked_now(job_tasks(job_file, spec))
    _warn_of_readable_answers(spec)
    job: Job | None = None
    try:
        with (
            server.locate(create=not resume) as (url, key),
            # With no namespace, so that the jobs of them all share a model that this run registers.
            RolloutStore(server.in_namespace(None).client(url, key)) as store,
        ):
            if resume:
                job, tasks = find_job(store, job_file, manifest, server.namespace)
            if job is None or not job.finished:
                beside_job = server.in_namespace(job.namespace if job else namespace)
                with model.provide(beside_job, store, spec, awaits_trainer=_awaits_trainer(spec, job)):
                    job = job or store.create_job(manifest.metadata.name, spec, namespace=namespace)
                    if tasks is not None and not job.closed:
                        upload(store, job.job_id, tasks, keep_open=spec.tasks.keep_open)
                    job = store.update_job(job.job_id, parallelism=spec.parallelism, suspend=spec.suspend)
                    job = work_here(server, url, key, job, workdir)
            if out:
                exports.export(store.iter_rollouts(job.job_id), out, exports.FORMATS["jsonl"])
            export = server.command("export", job.job_id, "--out", "rollouts.jsonl")
            where = {"records": str(out) if out else None, "export": None if out else export}
            return say_job(store, job, as_json, None, **where, dashboard=server.command("ui", job.job_id))
    except (KeyboardInterrupt, asyncio.CancelledError):
        again = resume_command()
        note(f"Interrupted. Finished rollouts are kept. Continue with:\n  {again}" if job else "Interrupted.")
        return 128 + signal.SIGINT


def resume_command() -> str:
    """The command line of this process, with --resume."""
    words = sys.argv[1:]
    return shlex.join(["rollyard", *words] if "--resume" in words else ["rollyard", *words, "--resume"])


def work_here(server: Server, url: str, key: str | None, job: Job, workdir: Path, expected: int = 0) -> Job:
    """Runs the job's attempts until it has finished. `expected` is as for `progress`."""
    _note_waiting(job, url)
    patience = DEFAULT_PATIENCE if server.url else PATIENCE
    return asyncio.run(_work(server.client(url, key, patience), job, workdir, expected))


def _awaits_trainer(spec: JobSpec, job: Job | None) -> bool:
    """Whether nothing can run until a client sends tasks, so that a model which is down fails no rollout."""
    source = spec.tasks
    has_own_tasks = any(each is not None for each in (source.file, source.inline, source.config_map, source.harbor))
    return not has_own_tasks and (job is None or job.counts.finished == job.counts.total)


def _check_out(out: Path, job_file: Path, spec: JobSpec) -> None:
    if out == exports.STDOUT:
        raise RollyardError("--out needs a file, since the summary goes to standard output; `rollyard export` can pipe")
    if out.resolve() == job_file.resolve() or (spec.tasks.file and would_read(job_file.parent / spec.tasks.file, out)):
        raise RollyardError(f"--out {out} would replace or join the job's own files; name another")
    exports.check_writable(out)


def _warn_of_readable_answers(spec: JobSpec) -> None:
    if spec.tasks.file and spec.tasks.hidden_fields:
        note(
            f"warning: an agent can still read the hidden fields in {spec.tasks.file}; "
            "on a cluster, keep that file out of the image and send it with `rollyard submit`"
        )


def _note_waiting(job: Job, url: str) -> None:
    if not job.closed and not job.spec.rescore_of:
        note(f"Job {job.name} takes more tasks at {url}, and runs until a client closes it.")
    if job.spec.suspend:
        note(f"Job {job.name} has suspend: true, so no attempt starts until that is changed.")


async def _work(store: AsyncRolloutStore, job: Job, workdir: Path, expected: int) -> Job:
    with _cancelled_by_signals():
        async with store, local_runner(store, job, workdir) as runner:
            with progress(job.name, expected) as show:
                while not job.finished:
                    runner.check()
                    show(job)
                    await asyncio.sleep(_LOOK_SECONDS)
                    job = await store.get_job(job.job_id)
    return job


@contextmanager
def _cancelled_by_signals() -> Iterator[None]:
    """Cancels the current task once, so that a second Ctrl-C does not cut short the stopping of its attempts."""
    work = asyncio.current_task()
    loop = asyncio.get_running_loop()

    def cancel() -> None:
        if work and not work.cancelling():
            work.cancel()

    stops = [stop for stop in _STOP_SIGNALS if signal.getsignal(stop) != signal.SIG_IGN]
    before = {stop: signal.getsignal(stop) for stop in stops}
    for stop in stops:
        signal.signal(stop, lambda *_: loop.call_soon_threadsafe(cancel))
    try:
        yield
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
