"""Runs a job's attempts on this machine, with a worker in a subprocess."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.local.children import Program, failure, owned, python_module
from rollyard.local.journal import new_journal, release_abandoned
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.spec import RESERVED_ENV_PREFIX, JobSpec

_PYTHONS = ("python", "python3")
_STOP_SECONDS = 15
_LAST_RELEASE_SECONDS = 3


@dataclass(frozen=True)
class LocalRunner:
    _worker: subprocess.Popen[bytes]
    _log: Path

    def check(self) -> None:
        """Raise if the worker has died. Its ending with the job is no error."""
        if code := self._worker.returncode:
            raise failure(f"the worker stopped with exit code {code}", self._log, keep=False)


@asynccontextmanager
async def local_runner(store: AsyncRolloutStore, job: Job, workdir: Path) -> AsyncIterator[LocalRunner]:
    """Run both stages of the job while entered. Leaving stops every attempt and gives it back to the queue."""
    client = RunnerClient(store, job.job_id)
    key = await client.make_key("runner")
    secrets = {model.api_key_env for model in await store.list_models()}
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in secrets and not name.startswith(RESERVED_ENV_PREFIX)
    }
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_release_once, client, job.job_id)
        held = ExitStack()
        stack.push_async_callback(asyncio.to_thread, held.close)
        folder, journal = held.enter_context(new_journal(job.job_id))
        env |= _proxy_exemption(client.url) | {
            "PATH": os.pathsep.join([*_python_shims(folder), _search_path()]),
            "ROLLYARD_URL": client.url,
            "ROLLYARD_JOB_ID": job.job_id,
            "ROLLYARD_WORKER_KEY": key,
            "ROLLYARD_SCRATCH": str(folder),
            "ROLLYARD_JOURNAL_FD": str(journal),
        }
        program = Program(python_module("rollyard.worker"), env, workdir, [journal], _STOP_SECONDS)
        log = folder / "worker.log"
        try:
            worker = held.enter_context(owned(program, log))
        except OSError as error:
            raise RollyardError(f"cannot start the worker in {workdir}: {error.strerror}") from None
        stack.callback(asyncio.create_task(_keep_releasing(client, job.job_id)).cancel)
        yield LocalRunner(worker, log)


def check_runnable(spec: JobSpec, workdir: Path) -> None:
    """Refuse a job whose every attempt would fail on this machine."""
    if spec.tasks.image_field:
        raise RollyardError("tasks.imageField needs a cluster: a local run uses no images. Apply the job with kubectl")
    for field, program in (("config.command", spec.config), ("verifier.command", spec.verifier)):
        if program and program.command and (problem := _why_not_runnable(program.command, program.env, workdir)):
            raise RollyardError(f"{field}: {problem}")


def _why_not_runnable(command: list[str], env: dict[str, str], workdir: Path) -> str | None:
    name, *arguments = command
    if os.sep in name:
        if not (workdir / name).is_file():
            return f"{name!r} was not found. Paths start from {workdir}"
        return None if os.access(workdir / name, os.X_OK) else f"{name!r} is not executable: chmod +x it"
    if name in _PYTHONS:
        if arguments and arguments[0].endswith(".py") and not (workdir / arguments[0]).exists():
            return f"the script {arguments[0]!r} was not found. Paths start from {workdir}"
        return None
    folders = env.get("PATH", _search_path()).split(os.pathsep)
    if shutil.which(name, path=os.pathsep.join(str(workdir / folder) for folder in folders)):
        return None
    if (workdir / name).is_file():
        return f"{name!r} was not found on PATH: for the file in {workdir}, write {'./' + name!r}"
    return f"{name!r} was not found on PATH: install it, or correct the command, which is a list of words"


def _search_path() -> str:
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def _python_shims(folder: Path) -> list[str]:
    """A folder for PATH, if the interpreter's own does not offer it under the usual names."""
    ours = Path(sys.executable)
    if all((other := ours.with_name(name)).exists() and other.samefile(ours) for name in _PYTHONS):
        return []
    shims = folder / "bin"
    shims.mkdir()
    for name in _PYTHONS:
        # Through a symbolic link, Python would not find its virtual environment.
        (shims / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (shims / name).chmod(0o700)
    return [str(shims)]


def _proxy_exemption(url: str) -> dict[str, str]:
    """Keeps agents' calls to the server away from a proxy, which could not reach this machine's loopback."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = "*" if exempt == "*" else ",".join(filter(None, [exempt, urlsplit(url).hostname]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


async def _keep_releasing(client: RunnerClient, job_id: str) -> None:
    # More than once, since the worker of a run that was just killed may still be stopping its attempts.
    while True:
        with suppress(RollyardError):
            await release_abandoned(client, job_id)
        await asyncio.sleep(0.5)


async def _release_once(client: RunnerClient, job_id: str) -> None:
    # On failure the journal stays, for the run that resumes the job.
    with suppress(RollyardError, TimeoutError):
        await asyncio.wait_for(release_abandoned(client, job_id), _LAST_RELEASE_SECONDS)
