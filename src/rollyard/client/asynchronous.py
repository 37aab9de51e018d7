"""The client. `RolloutStore` is derived from it."""

import os
import secrets
import uuid
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any, Self, Unpack

from rollyard.client import lookups
from rollyard.client.batches import Batches
from rollyard.client.checks import checked
from rollyard.client.credentials import default_key
from rollyard.client.deadline import Deadline, backlog
from rollyard.client.runner import RunnerClient
from rollyard.client.sandbox import Owner, PendingSandbox, SandboxOptions
from rollyard.client.sandbox.background import Call
from rollyard.client.transport import Transport, path
from rollyard.client.weights import updating
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.groups import DropReason, GroupBatch, OnFailure, Take
from rollyard.schemas.jobs import AddedGroup, Job, JobChange, NewJob, Task, TaskBatch
from rollyard.schemas.keys import KEY_ID, CreatedKey, KeySettings, TeamKey, TeamRole, claimed_id
from rollyard.schemas.queries import Exclusion, Filters, RolloutIds, Snapshot
from rollyard.schemas.records import AttemptRecord, Rollout, RolloutPage
from rollyard.schemas.registry import Model, PolicyVersion, UpdateEnd
from rollyard.schemas.spec import JobSpec
from rollyard.schemas.summary import Summary

DEFAULT_PATIENCE = 600.0
_CHUNK_BYTES = 1 << 20
_CHUNK_TASKS = 1000


class AsyncRolloutStore:
    """Jobs, tasks and rollouts on a Rollyard server.

    Wherever a method takes `job`, it is a job's id, or a name, which means the newest job of that name.
    A store with a `namespace` finds, lists and creates jobs there. Without one, a name that several have is refused.
    Every failure is a `RollyardError`. Use the store in `async with`, or await it and later `close` it.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._batches = Batches(transport)
        self._sandboxes: Owner | None = None

    @classmethod
    def connect(
        cls, url: str, *, key: str | None = None, patience: float = DEFAULT_PATIENCE, namespace: str | None = None
    ) -> Self:
        """Use the server at `url`.

        `key` defaults to $ROLLYARD_ADMIN_KEY, then to the file that $ROLLYARD_KEY_FILE names, and then, if `url` is a
        Kubernetes Service's, to the pod's own token.

        Once the server has answered, a call waits out an outage of up to `patience` seconds.
        """
        address = (url, key or default_key(url))
        return cls(Transport(lambda: nullcontext(address), patience, namespace))

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, namespace: str | None = None) -> Self:
        """Use the data directory at `path`, starting its server or attaching to the one that is running."""
        # `local` is loaded on first use, since it needs POSIX and a client that only connects does not.
        from rollyard.local.embedded import check_alive, embedded_server

        data_dir = Path(path).absolute()
        return cls(
            Transport(
                lambda: embedded_server(data_dir),
                patience=60,
                namespace=namespace,
                check_alive=lambda: check_alive(data_dir),
            )
        )

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """Close the store's sandboxes, and let go of the server. An embedded one stops when its last user has."""
        if self._sandboxes:
            await self._sandboxes.close().result()
            await Call(self._sandboxes.transport.close()).result()
        await self._batches.release_all()
        await self._transport.close()

    def sandbox(self, image: str, **options: Unpack[SandboxOptions]) -> PendingSandbox:
        """A container of `image` to run commands in. Use it in `async with`, or await it and later `close` it.

        It also ends when the store is closed, or soon after this process dies.
        """
        self._sandboxes = self._sandboxes or Owner(self._transport.copy())
        return self._sandboxes.sandbox(image, **options)

    async def create_job(
        self, name: str, spec: JobSpec | Mapping[str, Any], *, job_id: str | None = None, namespace: str | None = None
    ) -> Job:
        """Create an empty, open job; `add_tasks` and `close_job` follow. Repeating a `job_id` changes nothing.

        `namespace` is for a store that has none of its own.
        """
        own = self._transport.namespace
        if own and namespace and own != namespace:
            raise RollyardError(f"this store is for namespace {own}, so it cannot create a job in {namespace}")
        with checked():
            new = NewJob(job_id=job_id or str(uuid.uuid4()), name=name, spec=JobSpec.model_validate(spec))
        return await self._transport.fetch(Job, "POST", path("jobs"), new, {"namespace": namespace or own})

    async def get_job(self, job: str) -> Job:
        return await self._transport.fetch(Job, "GET", path("jobs", job))

    async def get_summary(self, job: str) -> Summary:
        """Failures by cause, and pass@k, over the rollouts that have finished."""
        found = await self.get_job(job)
        while True:
            summary = await self._transport.fetch(Summary, "GET", path("jobs", found.job_id, "summary"))
            if summary.rollouts >= found.counts.finished:
                return summary
            # Raises if the job has been deleted meanwhile.
            await self.get_job(found.job_id)

    async def list_jobs(self) -> list[Job]:
        """The jobs of the store's namespace, or else every job, newest first."""
        return await self._transport.fetch(list[Job], "GET", path("jobs"))

    async def update_job(self, job: str, *, parallelism: int | None = None, suspend: bool | None = None) -> Job:
        """Change a live job. On a cluster, change the RolloutJob instead: the operator keeps the job to it."""
        with checked():
            change = JobChange(parallelism=parallelism, suspend=suspend)
        return await self._transport.fetch(Job, "PATCH", path("jobs", job), change)

    async def close_job(self, job: str) -> Job:
        """Say that no more tasks will come, so that the job can complete."""
        return await self._transport.fetch(Job, "POST", path("jobs", job, "close"))

    async def cancel_job(self, job: str) -> Job:
        """Cancel every unfinished rollout. Finished ones are kept."""
        return await self._transport.fetch(Job, "POST", path("jobs", job, "cancel"))

    async def delete_job(self, job: str) -> None:
        """Delete the job and all its rollouts, for good."""
        # By id, since a repeated request by name would take the next older job too.
        await self._transport.request("DELETE", path("jobs", (await self.get_job(job)).job_id))

    async def wait_for_job(self, job: str, *, timeout: float | None = None) -> Job:
        """The job, once it has finished in whatever phase."""
        deadline = Deadline(timeout)
        while True:
            query = {"wait_seconds": deadline.wait_seconds}
            found = await self._transport.fetch(Job, "GET", path("jobs", job), query=query)
            if found.finished:
                return found
            if deadline.passed:
                raise deadline.error(backlog(found))
            job = found.job_id

    def running_here(self, job: str, workdir: str | os.PathLike[str] = ".") -> AbstractAsyncContextManager[None]:
        """Run the job's attempts on this machine during the block, in `workdir`, as `rollyard run` does."""
        from rollyard.local.runner import running_here

        return running_here(self, job, Path(workdir))

    def _runner_client(self, job_id: str) -> RunnerClient:
        return RunnerClient(self, job_id)

    async def add_tasks(
        self,
        job: str,
        tasks: Iterable[Task | Mapping[str, Any]],
        *,
        samples: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        split: str = "train",
        priority: int = 0,
    ) -> list[AddedGroup]:
        """Add a group of rollouts for each task, which is a row or a `Task`. Higher `priority` runs first."""
        groups: list[AddedGroup] = []
        with checked():
            options = TaskBatch(
                tasks=[], samples=samples, sampling=dict(sampling or {}), split=split, priority=priority
            )
            for chunk in _chunks(tasks):
                batch = options.model_copy(update={"tasks": chunk})
                groups += await self._transport.fetch(list[AddedGroup], "POST", path("jobs", job, "tasks"), batch)
                # Stay with this job even if a newer one takes its name meanwhile.
                job = groups[0].rollout_ids[0].partition(".")[0]
        return groups

    async def get_rollout_page(
        self, job: str, *, cursor: str | None = None, limit: int = 100, steps: bool = True, **filters: Unpack[Filters]
    ) -> RolloutPage:
        """Up to `limit` of `iter_rollouts`' rollouts. Pass the page's `cursor` for the next, until it is None."""
        route = path("jobs", (await self.get_job(job)).job_id, "rollouts")
        return await self._page(route, {"cursor": cursor, "limit": limit, "steps": steps, **filters})

    async def iter_rollouts(
        self, job: str, *, steps: bool = True, **filters: Unpack[Filters]
    ) -> AsyncIterator[Rollout]:
        """Rollouts as they stand, in task then sample order.

        The filters are `task_id`, `state`, `split`, `min_policy_version`, `max_policy_version`, `min_reward`,
        `max_reward`, `search` and `snapshot`. Bounds are inclusive, and leave out rollouts that have no such value.
        """
        route = path("jobs", (await self.get_job(job)).job_id, "rollouts")
        query: dict[str, Any] = {"steps": steps, "limit": 100 if steps else 500, "cursor": "0", **filters}
        while query["cursor"]:
            page = await self._page(route, query)
            for rollout in page.rollouts:
                yield rollout
            query["cursor"] = page.cursor

    async def _page(self, route: str, query: dict[str, Any]) -> RolloutPage:
        """Empty only if it is the last."""
        while True:
            page = await self._transport.fetch(RolloutPage, "GET", route, query=query)
            if page.rollouts or page.cursor is None:
                return page
            query = query | {"cursor": page.cursor}

    async def iter_results(
        self, job: str, *, after: int = 0, timeout: float | None = None, steps: bool = True
    ) -> AsyncIterator[Rollout]:
        """Rollouts as they finish, until the job has. `after` is a `sequence` to go on from; `timeout` is for each."""
        job_id = (await self.get_job(job)).job_id
        deadline = Deadline(timeout)
        cursor: str | None = str(after)
        while cursor:
            query = {"cursor": cursor, "steps": steps, "wait_seconds": deadline.wait_seconds}
            page = await self._transport.fetch(RolloutPage, "GET", path("jobs", job_id, "results"), query=query)
            for rollout in page.rollouts:
                yield rollout
                deadline = Deadline(timeout)
            cursor = page.cursor
            if cursor and not page.rollouts and deadline.passed:
                raise deadline.error(backlog(await self.get_job(job_id)))

    async def wait_for_rollouts(
        self, rollout_ids: Iterable[str], *, timeout: float | None = None, steps: bool = True
    ) -> list[Rollout]:
        """The rollouts, in the order given, once each has succeeded, failed or been cancelled."""
        return await lookups.finished(self._transport, rollout_ids, timeout, steps)

    async def cancel_rollouts(self, rollout_ids: Iterable[str]) -> None:
        """Cancel those that have not finished."""
        for job_id, ids in lookups.by_job(rollout_ids):
            await self._transport.request("POST", path("jobs", job_id, "cancellations"), RolloutIds(ids=ids))

    async def exclude_rollout(self, rollout_id: str, reason: str) -> None:
        """Keep a rollout out of later batches and of the formats for training, for good. It stays readable."""
        with checked():
            await self._transport.request("PUT", path("rollouts", rollout_id, "exclusion"), Exclusion(reason=reason))

    async def get_snapshot(self, job: str) -> str:
        """A value for the filter `snapshot`: the rollouts that have finished so far, which will always read as now."""
        return (await self._transport.fetch(Snapshot, "GET", path("jobs", job, "snapshot"))).snapshot

    async def take_groups(
        self,
        job: str,
        consumer: str,
        groups: int,
        *,
        timeout: float | None = None,
        split: str = "train",
        max_staleness: int | None = None,
        drop_equal_rewards: bool = False,
        on_failure: OnFailure = "drop_group",
        max_unconsumed: int | None = None,
        straggler_seconds: float | None = None,
        rerun: Sequence[DropReason] = (),
        steps: bool = True,
    ) -> GroupBatch:
        """Wait for a batch of complete groups that `consumer` has not had, and hold it until `acknowledge`.

        If this client closes or dies first, the groups are given out again. Readers under one name share the groups,
        and each name gets them all. A finished job's last batch may be short, and the next is empty.
        docs/training.md describes the options.
        """
        with checked():
            asked = Take(
                groups=groups,
                split=split,
                max_staleness=max_staleness,
                drop_equal_rewards=drop_equal_rewards,
                on_failure=on_failure,
                max_unconsumed=max_unconsumed,
                straggler_seconds=straggler_seconds,
                rerun=rerun,
            )
        job_id = (await self.get_job(job)).job_id
        deadline = Deadline(timeout)
        batch = await self._batches.take(job_id, consumer, asked, deadline, steps)
        if isinstance(batch, str):
            raise deadline.error(f"{batch}; {backlog(await self.get_job(job_id))}")
        return batch

    async def acknowledge(self, batch: GroupBatch) -> None:
        """Say that the batch has been trained on, so that its consumer never gets those groups again."""
        await self._batches.acknowledge(batch)

    async def release(self, batch: GroupBatch) -> None:
        """Give the batch's groups back, to be taken again."""
        await self._batches.release(batch)

    async def checkpoint(self, job: str, consumer: str) -> str:
        """A short text that names where the consumer stands, to save with the weights and later give to `rewind`.

        Acknowledge first what the weights were trained on: batches that are still held count as not trained on.
        """
        return await self._batches.checkpoint((await self.get_job(job)).job_id, consumer)

    async def rewind(self, checkpoint: str) -> None:
        """Put a consumer back where it stood at `checkpoint`, so that every task it had not finished with comes once.

        A group that is still valid is given out again, and the task of one that was rolled back is run again.
        Batches from before the rewind no longer count, and other stores that had used the consumer are refused.
        """
        await self._batches.rewind(checkpoint)

    async def remove_consumer(self, job: str, consumer: str) -> None:
        """Forget what a consumer has acknowledged, and lift its `max_unconsumed`."""
        await self._transport.request("DELETE", path("jobs", job, "consumers", consumer))

    async def get_rollout(self, rollout_id: str) -> Rollout:
        return await self._transport.fetch(Rollout, "GET", path("rollouts", rollout_id))

    async def list_attempts(self, rollout_id: str) -> list[AttemptRecord]:
        """Every attempt at a rollout's stages, oldest first, each with its own steps and log."""
        return await self._transport.fetch(list[AttemptRecord], "GET", path("rollouts", rollout_id, "attempts"))

    async def get_artifact(self, rollout_id: str, name: str) -> bytes:
        """The content of one of the rollout's `artifacts`."""
        return await self._transport.request("GET", path("rollouts", rollout_id, "artifacts", name))

    async def create_key(self, name: str, *, role: TeamRole, namespace: str | None = None) -> CreatedKey:
        """Make a key that reaches one namespace, by default the store's. Keep its `key`, which is shown only once."""
        with checked():
            settings = KeySettings(name=name, role=role)
        query = {"namespace": namespace or self._transport.namespace}
        return await self._transport.fetch(CreatedKey, "POST", path("keys"), settings, query)

    async def list_keys(self) -> list[TeamKey]:
        """The keys of the store's namespace, or else every team's, oldest first."""
        return await self._transport.fetch(list[TeamKey], "GET", path("keys"))

    async def revoke_key(self, key_id: str) -> None:
        """End the key that has this `id`, or this key itself. Every server refuses it within a second."""
        # Whoever finds a leaked key has the key, which must not go into a URL.
        key_id = claimed_id(key_id)
        if not KEY_ID.fullmatch(key_id):
            raise RollyardError("that is neither a team's key nor the id of one; `rollyard key list` shows the ids")
        await self._transport.request("DELETE", path("keys", key_id))

    async def add_model(self, model: Model, *, check: bool = True) -> None:
        """Register a model, replacing one of the same name. With `check`, the server must reach every endpoint."""
        await self._transport.request("POST", path("registry"), model, {"check": check})

    async def list_models(self, *, namespace: str | None = None) -> list[Model]:
        """Those that a job of the namespace can call. Here and below, the default is the store's own namespace."""
        return await self._transport.fetch(list[Model], "GET", path("registry"), query=self._in(namespace))

    async def remove_model(self, name: str, *, namespace: str | None = None) -> None:
        await self._transport.request("DELETE", path("registry", name), query=self._in(namespace))

    async def get_policy_version(self, model: str, *, namespace: str | None = None) -> int:
        """The last version that `updating_weights` committed, or 0."""
        route = path("registry", model, "version")
        return (await self._transport.fetch(PolicyVersion, "GET", route, query=self._in(namespace))).version

    def _in(self, namespace: str | None) -> dict[str, str | None]:
        return {"namespace": namespace or self._transport.namespace}

    def updating_weights(
        self,
        model: str,
        *,
        version: int,
        rolled_back: bool = False,
        timeout: float | None = None,
        interrupt: bool = False,
        namespace: str | None = None,
    ) -> AbstractAsyncContextManager[None]:
        """Load new weights inside this block. Calls to the model are held, and those in flight have ended.

        Leaving commits `version`. After an exception, or the trainer's death, calls go on but are untrainable until a
        version is committed. `timeout` bounds the wait to enter. A lower version than the model's needs
        `rolled_back`, and consumers then drop the groups of the versions above it.

        With `interrupt`, generations in flight are stopped and not waited for. If the model has a `tokenizer`, each
        then goes on from its own tokens under the new weights. Otherwise it starts again.
        """
        with checked():
            end = UpdateEnd(version=version, rolled_back=rolled_back)
        return updating(self._transport, model, end, timeout, self._in(namespace), interrupt=interrupt)


def _chunks(tasks: Iterable[Task | Mapping[str, Any]]) -> Iterator[list[Task]]:
    """Each task gets its `group_id` before it is first sent, which is what makes a retry harmless."""
    chunk: list[Task] = []
    size = 0
    for position, given in enumerate(tasks):
        new_id = secrets.token_hex(16)
        task = given if isinstance(given, Task) else Task.model_validate({"input": given, "group_id": new_id})
        if task.group_id is None:
            task = task.model_copy(update={"group_id": new_id})
        try:
            task_size = len(task.model_dump_json())
        except ValueError as error:
            raise RollyardError(f"task {position} is not JSON: {error}") from None
        if chunk and (size + task_size > _CHUNK_BYTES or len(chunk) == _CHUNK_TASKS):
            yield chunk
            chunk = []
            size = 0
        chunk.append(task)
        size += task_size
    if chunk:
        yield chunk
