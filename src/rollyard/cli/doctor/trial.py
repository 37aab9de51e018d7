"""Running one task of a job once, and leaving nothing behind."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from rollyard.cli.doctor.checks import engine_never_answered, examine, unusable_model
from rollyard.cli.doctor.report import say_report
from rollyard.cli.harbor import NEEDS_CLUSTER
from rollyard.cli.jobs import delete_everywhere
from rollyard.cli.models import ModelFlags
from rollyard.cli.output import note
from rollyard.cli.progress import progress
from rollyard.cli.server import Server
from rollyard.cli.submit import create, without_source
from rollyard.cli.upload import upload
from rollyard.client.blocking import RolloutStore
from rollyard.local.admin_key import AdminKey
from rollyard.local.runner import check_runnable
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job, Task
from rollyard.schemas.records import AttemptRecord, Rollout
from rollyard.schemas.registry import Model
from rollyard.schemas.spec import JobSpec, RolloutJob
from rollyard.tasks.jobfile import job_tasks, read_job_file

_LOOK_SECONDS = 0.25


def examine_job(
    server: Server, job_file: Path, task_file: Path | None, task_id: str | None, model: ModelFlags, as_json: bool
) -> int:
    """Returns the exit code."""
    manifest = read_job_file(job_file)
    server = server.for_manifest(manifest)
    spec = manifest.spec
    workdir = job_file.absolute().parent
    if spec.tasks.harbor and not server.is_cluster:
        raise RollyardError(NEEDS_CLUSTER)
    model.check(spec)
    if server.data_dir is None and (model.local or model.url):
        raise RollyardError("doctor changes no server's models: drop the model flags, or pass --data-dir")
    if not server.is_cluster:
        if spec.tasks.image_field:
            raise RollyardError("tasks.imageField needs a cluster: pass --context")
        check_runnable(spec, workdir)
    task = _choose_task(job_tasks(job_file, spec, task_file), task_id)

    note(f"Running task {task.task_id} of job {manifest.metadata.name} once...")
    attempts: list[AttemptRecord] = []
    with ExitStack() as held:
        used = held.enter_context(_scratch_copy(server)) if server.data_dir else server
        store = held.enter_context(used.store(create=True))
        try:
            held.enter_context(_usable_models(used, store, model, spec))
        except RollyardError as error:
            # A command in the error must name the user's directory, since ours is about to go.
            problem = str(error).replace(f"--data-dir {used.data_dir}", f"--data-dir {server.data_dir}")
            checks = [unusable_model(problem)]
        else:
            rollout, attempts = _run_once(used, store, _single_attempt(manifest), task, workdir)
            checks = examine(spec, rollout, attempts)
    return say_report(manifest.metadata.name, str(task.task_id), checks, attempts, as_json)


def _choose_task(tasks: Iterator[Task], task_id: str | None) -> Task:
    first = next(tasks, None)
    if first is None:
        raise RollyardError("the job has no tasks of its own; pass --tasks FILE, with a row such as its clients send")
    if task_id is None or first.task_id == task_id:
        return first
    for task in tasks:
        if task.task_id == task_id:
            return task
    raise RollyardError(f"no task has the id {task_id!r}; the first one's is {first.task_id!r}")


def _single_attempt(manifest: RolloutJob) -> RolloutJob:
    trial = without_source(manifest)
    trial.metadata.name = f"{manifest.metadata.name[:51].rstrip('-.')}-doctor-{secrets.token_hex(2)}"
    spec = trial.spec
    spec.samples_per_task = 1
    spec.parallelism = 1
    spec.suspend = False
    spec.keep_successes_of = None
    spec.config.max_attempts = 1
    spec.config.max_lost_attempts = 1
    if spec.verifier:
        spec.verifier.max_attempts = 1
    return trial


@contextmanager
def _scratch_copy(original: Server) -> Iterator[Server]:
    """A temporary data directory that has the models of the user's own, and none of its jobs."""
    models = _models_of(original)
    with TemporaryDirectory(prefix="rollyard-doctor-") as folder:
        scratch = Server(data_dir=Path(folder), namespace=original.namespace)
        try:
            with scratch.store(create=True) as store:
                for model in models:
                    store.add_model(model, check=False)
                yield scratch
        finally:
            AdminKey(Path(folder)).keep(None)


def _models_of(server: Server) -> list[Model]:
    if not server.exists:
        return []
    with server.store() as store:
        return store.list_models()


@contextmanager
def _usable_models(server: Server, store: RolloutStore, flags: ModelFlags, spec: JobSpec) -> Iterator[None]:
    """Raises at once for a model that an attempt would wait for."""
    with flags.provide(server, store, spec) if server.data_dir else nullcontext():
        registered = {model.name: model for model in store.list_models()}
        for name in spec.model_names:
            if name not in registered:
                raise RollyardError(f"the job's model {name!r} is not registered; add it with `rollyard model add`")
            if server.data_dir:
                # Adding it again has the server ask every endpoint for its models, and load the tokenizer.
                store.add_model(registered[name])
        yield


def _run_once(
    server: Server, store: RolloutStore, manifest: RolloutJob, task: Task, workdir: Path
) -> tuple[Rollout, list[AttemptRecord]]:
    job_id = create(server, store, manifest)
    rollout_id = f"{job_id}.0"
    try:
        upload(store, job_id, iter([task]), keep_open=False)
        with nullcontext() if server.is_cluster else store.running_here(job_id, workdir):
            job = _wait(store, job_id, rollout_id)
        rollout = store.get_rollout(rollout_id)
        if job.message and rollout.state != "succeeded" and not rollout.error:
            raise RollyardError(f"the job could not run: {job.message}")
        return rollout, store.list_attempts(rollout_id)
    finally:
        delete_everywhere(server, store, store.get_job(job_id))


def _wait(store: RolloutStore, job_id: str, rollout_id: str) -> Job:
    job = store.get_job(job_id)
    with progress(job.name) as show:
        while not job.finished:
            show(job)
            time.sleep(_LOOK_SECONDS)
            job = store.get_job(job_id)
            # Some agents retry a dead engine for many minutes.
            nothing_sampled = job.usage.model_calls and not job.usage.completion_tokens
            if not job.finished and nothing_sampled and engine_never_answered(store.get_rollout(rollout_id)):
                job = store.cancel_job(job_id)
    return job
