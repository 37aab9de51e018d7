"""The client. `RolloutStore` is derived from it."""

import os
import time
import uuid
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from rollyard.client.transport import Transport, path
from rollyard.client.weights import updating
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.schemas.jobs import Group, Job, JobChange, NewJob, Task, TaskBatch
from rollyard.schemas.records import AttemptRecord, Rollout, RolloutPage
from rollyard.schemas.registry import Model, PolicyVersion, UpdateEnd
from rollyard.schemas.runner import MAX_WAIT_SECONDS
from rollyard.schemas.spec import JobSpec

DEFAULT_PATIENCE = 600.0
_CHUNK_BYTES = 1 << 20
_CHUNK_TASKS = 1000

_JOBS = TypeAdapter(list[Job])
_GROUPS = TypeAdapter(list[Group])
_ATTEMPTS = TypeAdapter(list[AttemptRecord])
_MODELS = TypeAdapter(list[Model])


class AsyncRolloutStore:
    """Jobs, tasks and rollouts on a Rollyard server.

    Wherever a method takes `job`, it is a job's id, or a name, which means the newest job of that name.
    Every failure is a `RollyardError`. Use the store in `async with`, or await it and later `close` it.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @classmethod
    def connect(cls, url: str, *, key: str | None = None, patience: float = DEFAULT_PATIENCE) -> Self:
        """Use the server at `url`. `key` defaults to $ROLLYARD_ADMIN_KEY.

        Once the server has answered, a call waits out an outage of up to `patience` seconds.
        """
        address = (url, key or os.environ.get("ROLLYARD_ADMIN_KEY"))
        return cls(Transport(lambda: nullcontext(address), patience))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Use the data directory at `path`, starting its server or attaching to the one that is running."""
        from rollyard.local.embedded import embedded_server

        return cls(Transport(lambda: embedded_server(Path(path)), patience=60))

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """Let go of the server. An embedded one stops when its last user has."""
        await self._transport.close()

    async def create_job(self, name: str, spec: JobSpec | Mapping[str, Any], *, job_id: str | None = None) -> Job:
        """Create an empty, open job; `add_tasks` and `close_job` follow. Repeating a `job_id` changes nothing."""
        with _checked():
            new = NewJob(job_id=job_id or str(uuid.uuid4()), name=name, spec=JobSpec.model_validate(spec))
        return Job.model_validate_json(await self._transport.request("POST", path("jobs"), new))

    async def get_job(self, job: str) -> Job:
        return Job.model_validate_json(await self._transport.request("GET", path("jobs", job)))

    async def list_jobs(self) -> list[Job]:
        """Every job, newest first."""
        return _JOBS.validate_json(await self._transport.request("GET", path("jobs")))

    async def update_job(self, job: str, *, parallelism: int | None = None, suspend: bool | None = None) -> Job:
        """Change a live job. On a cluster, change the RolloutJob instead: the operator keeps the job to it."""
        with _checked():
            change = JobChange(parallelism=parallelism, suspend=suspend)
        return Job.model_validate_json(await self._transport.request("PATCH", path("jobs", job), change))

    async def close_job(self, job: str) -> Job:
        """Say that no more tasks will come, so that the job can complete."""
        return Job.model_validate_json(await self._transport.request("POST", path("jobs", job, "close")))

    async def cancel_job(self, job: str) -> Job:
        """Cancel every unfinished rollout. Finished ones are kept."""
        return Job.model_validate_json(await self._transport.request("POST", path("jobs", job, "cancel")))

    async def delete_job(self, job: str) -> None:
        """Delete the job and all its rollouts, for good."""
        # By id, since a repeated request by name would take the next older job too.
        await self._transport.request("DELETE", path("jobs", (await self.get_job(job)).job_id))

    async def wait_for_job(self, job: str, *, timeout: float | None = None) -> Job:
        """The job, once it has finished in whatever phase."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            wait = min(MAX_WAIT_SECONDS, max(0, deadline - time.monotonic()))
            reply = await self._transport.request("GET", path("jobs", job), query={"wait_seconds": wait})
            found = Job.model_validate_json(reply)
            if found.finished:
                return found
            if time.monotonic() >= deadline:
                left = f"{found.counts.queued} rollouts queued and {found.counts.running} running"
                raise RollyardError(
                    f"job {found.name} still has {left} after {timeout} s" + ", and is not closed" * (not found.closed),
                    ErrorCode.TIMEOUT,
                )
            job = found.job_id

    async def add_tasks(
        self,
        job: str,
        tasks: Iterable[Task | Mapping[str, Any]],
        *,
        samples: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        split: str = "train",
        priority: int = 0,
    ) -> list[Group]:
        """Add a group of rollouts for each task, which is a row or a `Task`. Higher `priority` runs first."""
        groups: list[Group] = []
        with _checked():
            options = TaskBatch(
                tasks=[], samples=samples, sampling=dict(sampling or {}), split=split, priority=priority
            )
            for chunk in _chunks(tasks):
                batch = options.model_copy(update={"tasks": chunk})
                groups += _GROUPS.validate_json(
                    await self._transport.request("POST", path("jobs", job, "tasks"), batch)
                )
                # Stay with this job even if a newer one takes its name meanwhile.
                job = groups[0].rollout_ids[0].partition(".")[0]
        return groups

    async def iter_rollouts(self, job: str, *, steps: bool = True) -> AsyncIterator[Rollout]:
        """Every rollout as it stands, in task then sample order."""
        route = path("jobs", (await self.get_job(job)).job_id, "rollouts")
        query: dict[str, Any] = {"steps": steps, "limit": 100 if steps else 500}
        while True:
            page = RolloutPage.model_validate_json(await self._transport.request("GET", route, query=query))
            for rollout in page.rollouts:
                yield rollout
            if page.cursor is None:
                return
            query["cursor"] = page.cursor

    async def get_rollout(self, rollout_id: str) -> Rollout:
        return Rollout.model_validate_json(await self._transport.request("GET", path("rollouts", rollout_id)))

    async def list_attempts(self, rollout_id: str) -> list[AttemptRecord]:
        """Every attempt at a rollout's stages, oldest first, each with its own steps and log."""
        return _ATTEMPTS.validate_json(await self._transport.request("GET", path("rollouts", rollout_id, "attempts")))

    async def get_artifact(self, rollout_id: str, name: str) -> bytes:
        """The content of one of the rollout's `artifacts`."""
        return await self._transport.request("GET", path("rollouts", rollout_id, "artifacts", name))

    async def add_model(self, model: Model, *, check: bool = True) -> None:
        """Register a model, replacing one of the same name. With `check`, the server must reach every endpoint."""
        await self._transport.request("POST", path("registry"), model, {"check": check})

    async def list_models(self) -> list[Model]:
        return _MODELS.validate_json(await self._transport.request("GET", path("registry")))

    async def remove_model(self, name: str) -> None:
        await self._transport.request("DELETE", path("registry", name))

    async def get_policy_version(self, model: str) -> int:
        """The last version that `updating_weights` committed, or 0."""
        reply = await self._transport.request("GET", path("registry", model, "version"))
        return PolicyVersion.model_validate_json(reply).version

    def updating_weights(
        self, model: str, *, version: int, timeout: float | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Load new weights inside this block. Calls to the model are held, and those in flight have ended.

        Leaving commits `version`. After an exception, or the trainer's death, calls go on but are untrainable until a
        version is committed. `timeout` bounds the wait to enter.
        """
        with _checked():
            return updating(self._transport, model, UpdateEnd(version=version), timeout)


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise RollyardError(explain(error.errors())) from None


def _chunks(tasks: Iterable[Task | Mapping[str, Any]]) -> Iterator[list[Task]]:
    """Each task gets its `group_id` before it is first sent, which is what makes a retry harmless."""
    chunk: list[Task] = []
    size = 0
    for position, given in enumerate(tasks):
        task = given if isinstance(given, Task) else Task.model_validate({"input": given})
        if task.group_id is None:
            task = task.model_copy(update={"group_id": uuid.uuid4().hex})
        try:
            task_size = len(task.model_dump_json())
        except ValueError as error:
            raise RollyardError(f"task {position} is not JSON: {error}") from None
        if chunk and (size + task_size > _CHUNK_BYTES or len(chunk) == _CHUNK_TASKS):
            yield chunk
            chunk, size = [], 0
        chunk.append(task)
        size += task_size
    if chunk:
        yield chunk
