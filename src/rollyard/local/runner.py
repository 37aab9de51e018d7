"""Runs a job's attempts on this machine: a worker for Pod and Process stages, and Session stages' own commands."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from rollyard.local.children import failure, python_module, search_path
from rollyard.local.journal import release_abandoned
from rollyard.local.protocols import JobClient, Store
from rollyard.local.workers import PYTHONS, Worker, keep_session_process, running, session_processes
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import LeaseRequest, Scope
from rollyard.schemas.spec import RESERVED_ENV_PREFIX, JobSpec
from rollyard.worker.forking.command import NotForkableError, parse
from rollyard.worker.workspace import why_not_copyable

_LAST_RELEASE_SECONDS = 3
_PRESENCE_SECONDS = 2


@dataclass
class LocalRunner:
    _worker: Worker | None = None
    _sessions: list[asyncio.Task[None]] = field(default_factory=list)

    def check(self) -> None:
        """Raise if the worker has died, or a Session stage cannot run. Their ending with the job is no error."""
        if self._worker and (code := self._worker.process.returncode):
            raise failure(f"the worker stopped with exit code {code}", self._worker.log, keep=False)
        for task in self._sessions:
            if task.done():
                task.result()

    async def _stop_sessions(self) -> None:
        for task in self._sessions:
            task.cancel()
        await asyncio.gather(*self._sessions, return_exceptions=True)


@asynccontextmanager
async def local_runner(store: Store, job: Job, workdir: Path) -> AsyncIterator[LocalRunner]:
    """Run both stages of the job while entered. Leaving stops every attempt and gives it back to the queue."""
    client = store._runner_client(job.job_id)
    models = [*await store.list_models(), *await store.list_models(namespace=job.namespace)]
    withheld = {"PATH", *(model.api_key_env for model in models)}
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not name.startswith(RESERVED_ENV_PREFIX)
    }

    async def environment(scope: Scope) -> dict[str, str]:
        ours = {"ROLLYARD_URL": client.url, "ROLLYARD_JOB_ID": job.job_id}
        return inherited | _proxy_exemption(client.url) | ours | {"ROLLYARD_WORKER_KEY": await client.make_key(scope)}

    in_sessions = [stage for stage in job.spec.stages if job.spec.isolation_of(stage) == "Session"]
    in_processes = [stage for stage in job.spec.stages if stage not in in_sessions]
    runner = LocalRunner()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_release_once, client, job.job_id)
        if in_processes:
            # Beside a Session stage, the worker's key must reach only the other stage.
            env = await environment(in_processes[0] if in_sessions else "runner")
            worker = running(job, _worker_command(job.spec), env, workdir)
            runner._worker = await stack.enter_async_context(worker)
        stack.push_async_callback(runner._stop_sessions)
        for stage in in_sessions:
            env = await environment(stage)
            for own in session_processes(job, stage):
                runner._sessions.append(
                    asyncio.create_task(keep_session_process(store, job, stage, env | own, workdir))
                )
        stack.callback(asyncio.create_task(_keep_releasing(client, job.job_id)).cancel)
        stack.callback(asyncio.create_task(_keep_present(client)).cancel)
        yield runner


def _worker_command(spec: JobSpec) -> list[str]:
    if spec.shares_container:
        return python_module("rollyard.same_container", "--local")
    return python_module("rollyard.worker")


@asynccontextmanager
async def running_here(store: Store, name: str, workdir: Path) -> AsyncIterator[None]:
    """`local_runner` for a caller that is busy elsewhere: if attempts cannot run, the job fails and says why."""
    job = await store.get_job(name)
    if not workdir.is_dir():
        raise RollyardError(f"there is no folder {workdir}")
    check_runnable(job.spec, workdir.absolute())

    async def watch() -> None:
        try:
            while True:
                await asyncio.sleep(0.5)
                runner.check()
        except RollyardError as error:
            await store._runner_client(job.job_id).fail_job(str(error))

    async with local_runner(store, job, workdir.absolute()) as runner:
        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()


def check_runnable(spec: JobSpec, workdir: Path) -> None:
    """Refuse a job whose every attempt would fail on this machine."""
    if spec.tasks.image_field:
        raise RollyardError("tasks.imageField needs a cluster: a local run uses no images. Apply the job with kubectl")
    if spec.tasks.harbor:
        raise RollyardError("tasks.harbor needs a cluster: a local run uses no images. Use `rollyard submit`")
    start, hint = workdir, ""
    if spec.config.workspace:
        start = workdir / spec.config.workspace
        if problem := why_not_copyable(start):
            raise RollyardError(f"config.workspace: {problem}")
        hint = ". Commands run in a copy of config.workspace; a shell finds the job's folder in $ROLLYARD_JOB_DIR"
    commands = []
    if "agent" in spec.stages:
        commands.append(("config.command", spec.config.command, spec.config.env))
        commands.append(("config.setup", spec.config.setup, spec.config.env))
    if spec.verifier:
        commands.append(("verifier.command", spec.verifier.command, spec.verifier.env))
    for setting, command, env in commands:
        if command and (problem := _why_not_runnable(command, env, start)):
            raise RollyardError(f"{setting}: {problem}{hint}")
    for stage in spec.stages:
        program = spec.program(stage)
        if program.preload and program.command:
            try:
                parse(program.command)
            except NotForkableError as error:
                raise RollyardError(f"the {stage}'s {error}") from None


def _why_not_runnable(command: list[str], env: dict[str, str], workdir: Path) -> str | None:
    name, *arguments = command
    if os.sep in name:
        if not (workdir / name).is_file():
            return f"{name!r} was not found. Paths start from {workdir}"
        return None if os.access(workdir / name, os.X_OK) else f"{name!r} is not executable: chmod +x it"
    if name in PYTHONS:
        if arguments and arguments[0].endswith(".py") and not (workdir / arguments[0]).exists():
            return f"the script {arguments[0]!r} was not found. Paths start from {workdir}"
        return None
    folders = env.get("PATH", search_path()).split(os.pathsep)
    if shutil.which(name, path=os.pathsep.join(str(workdir / folder) for folder in folders)):
        return None
    if (workdir / name).is_file():
        return f"{name!r} was not found on PATH: for the file in {workdir}, write {'./' + name!r}"
    return f"{name!r} was not found on PATH: install it, or correct the command, which is a list of words"


def _proxy_exemption(url: str) -> dict[str, str]:
    """Keeps agents' calls to the server away from a proxy, which could not reach this machine's loopback."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    ours = urlsplit(url).hostname or ""
    if not exempt:
        hosts = ours
    elif exempt == "*":
        hosts = exempt
    else:
        hosts = f"{exempt},{ours}"
    return {"no_proxy": hosts, "NO_PROXY": hosts}


async def _keep_releasing(client: JobClient, job_id: str) -> None:
    # More than once, since the worker of a run that was just killed may still be stopping its attempts.
    while True:
        with suppress(RollyardError):
            await release_abandoned(client, job_id)
        await asyncio.sleep(0.5)


async def _keep_present(client: JobClient) -> None:
    """Asks for no work, so that the job does not look abandoned while its agents are slow to start."""
    while True:
        # An older server refuses a limit of 0, and the job can run without this.
        with suppress(RollyardError):
            await client.lease(LeaseRequest(limit=0))
        await asyncio.sleep(_PRESENCE_SECONDS)


async def _release_once(client: JobClient, job_id: str) -> None:
    # On failure the journal stays, for the run that resumes the job.
    with suppress(RollyardError, TimeoutError):
        await asyncio.wait_for(release_abandoned(client, job_id), _LAST_RELEASE_SECONDS)
