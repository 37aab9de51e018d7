"""The calls that the operator and the commands make on a job's behalf. Not public API."""

from typing import Protocol

from rollyard.client.lookups import by_job
from rollyard.client.transport import Transport, path
from rollyard.schemas.images import ImageFault, ImageFaults, NextImages
from rollyard.schemas.jobs import Job, JobNamespace, TaskSettings
from rollyard.schemas.queries import RolloutIds
from rollyard.schemas.runner import (
    MAX_BATCH,
    Heartbeat,
    JobFailure,
    Key,
    KeyRequest,
    Lease,
    LeaseRequest,
    Leases,
    LiveAttempts,
    Report,
    Reports,
    Scope,
    Waiting,
)


class _Store(Protocol):
    _transport: Transport


class RunnerClient:
    def __init__(self, store: _Store, job_id: str) -> None:
        self._transport = store._transport
        self._job_id = job_id

    @property
    def url(self) -> str:
        return self._transport.url

    async def lease(self, request: LeaseRequest) -> Leases:
        return await self._transport.fetch(Leases, "POST", self._path("leases"), request)

    async def live_leases(self) -> list[Lease]:
        """Every attempt that is live, whoever leased it."""
        return (await self._transport.fetch(Leases, "GET", self._path("leases"))).leases

    async def heartbeat(self, ids: list[str]) -> dict[str, float]:
        """Seconds to add to the timeout of each attempt that is still live."""
        held: dict[str, float] = {}
        for start in range(0, len(ids), MAX_BATCH):
            beat = Heartbeat(ids=ids[start : start + MAX_BATCH])
            held |= (await self._transport.fetch(LiveAttempts, "POST", self._path("heartbeats"), beat)).held_seconds
        return held

    async def finish(self, reports: list[Report]) -> None:
        for start in range(0, len(reports), MAX_BATCH):
            batch = Reports(reports=reports[start : start + MAX_BATCH])
            await self._transport.request("POST", self._path("reports"), batch)

    async def next_images(self, tasks: int) -> list[str]:
        """The distinct images of this many of the next queued tasks."""
        reply = await self._transport.fetch(NextImages, "GET", self._path("next-images"), query={"tasks": tasks})
        return reply.images

    async def report_image_faults(self, faults: list[ImageFault]) -> None:
        for start in range(0, len(faults), MAX_BATCH):
            batch = ImageFaults(faults=faults[start : start + MAX_BATCH])
            await self._transport.request("POST", self._path("image-faults"), batch)

    async def set_waiting(self, waiting: Waiting) -> Job:
        return await self._transport.fetch(Job, "PUT", self._path("waiting"), waiting)

    async def fail_job(self, message: str) -> Job:
        """End a job that cannot run. Its unfinished rollouts fail as `infrastructure`, with this message."""
        return await self._transport.fetch(Job, "POST", self._path("fail"), JobFailure(message=message))

    async def task_settings(self, rollout_ids: list[str]) -> list[TaskSettings]:
        """What each of these rollouts' tasks was added with."""
        found: list[TaskSettings] = []
        for _, ids in by_job(rollout_ids):
            found += await self._transport.fetch(
                list[TaskSettings], "POST", self._path("task-settings"), RolloutIds(ids=ids)
            )
        return found

    async def set_namespace(self, namespace: str) -> None:
        """Give the job a namespace, if it has none."""
        await self._transport.request("PUT", self._path("namespace"), JobNamespace(namespace=namespace))

    async def make_key(self, scope: Scope) -> str:
        """A key that is good only for this job and scope, and is the same each time."""
        return (await self._transport.fetch(Key, "POST", self._path("keys"), KeyRequest(scope=scope))).key

    def _path(self, leaf: str) -> str:
        return path("jobs", self._job_id, leaf)
