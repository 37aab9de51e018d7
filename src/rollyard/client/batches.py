"""The batches that one client holds. Each is renewed until it is acknowledged or released, or the client dies."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from rollyard.client import lookups
from rollyard.client.deadline import Deadline
from rollyard.client.transport import Transport, path
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.groups import (
    Checkpoint,
    CheckpointName,
    GroupBatch,
    NewCheckpoint,
    Receipts,
    Rewind,
    RolloutGroup,
    Take,
    Taken,
)

_RELEASE_SECONDS = 3


class _Held(NamedTuple):
    route: str
    renewing: asyncio.Task[None]


class Batches:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._held: dict[str, _Held] = {}
        self._rewind_ids: dict[tuple[str, str], str | None] = {}
        """By job and consumer: the first that this client heard of, or that of its own latest rewind."""

    async def take(self, job_id: str, consumer: str, asked: Take, deadline: Deadline, steps: bool) -> GroupBatch | str:
        """A batch, or what was missing when the time was up."""
        route = path("jobs", job_id, "consumers", consumer, "batches")
        try:
            while True:
                rewind_id = self._rewind_ids.get((job_id, consumer))
                update = {"wait_seconds": deadline.wait_seconds, "holding": list(self._held), "rewind_id": rewind_id}
                taken = await self._transport.fetch(Taken, "POST", route, asked.model_copy(update=update))
                self._rewind_ids.setdefault((job_id, consumer), taken.rewind_id)
                if taken.groups or taken.exhausted:
                    break
                if deadline.passed:
                    return taken.missing or ""
            if taken.groups:
                own = f"{route}/{asked.id}"
                self._held[asked.id] = _Held(own, asyncio.create_task(self._keep_renewing(own, taken.renew_seconds)))
            groups = await self._read(taken, steps)
        except BaseException:
            await self._release(asked.id, f"{route}/{asked.id}")
            raise
        receipts = [group.receipt for group in taken.groups]
        return GroupBatch(
            id=asked.id, job_id=job_id, consumer=consumer, groups=groups, receipts=receipts, rewind_id=taken.rewind_id
        )

    async def acknowledge(self, batch: GroupBatch) -> None:
        route = path("jobs", batch.job_id, "consumers", batch.consumer, "acknowledgements")
        await self._transport.request("POST", route, Receipts(receipts=batch.receipts, rewind_id=batch.rewind_id))
        self._forget(batch.id)

    async def checkpoint(self, job_id: str, consumer: str) -> str:
        route = path("jobs", job_id, "consumers", consumer, "checkpoints")
        asked = NewCheckpoint(rewind_id=self._rewind_ids.get((job_id, consumer)))
        saved = await self._transport.fetch(Checkpoint, "POST", route, asked)
        self._rewind_ids.setdefault((job_id, consumer), saved.rewind_id)
        return saved.checkpoint

    async def rewind(self, checkpoint: str) -> None:
        job_id, consumer, digest = CheckpointName.parse(checkpoint)
        route = path("jobs", job_id, "consumers", consumer)
        held_before = [batch_id for batch_id, held in self._held.items() if held.route.startswith(f"{route}/")]
        asked = Rewind(digest=digest)
        await self._transport.request("POST", f"{route}/rewinds", asked)
        self._rewind_ids[job_id, consumer] = asked.id
        for batch_id in held_before:
            self._forget(batch_id)

    async def release(self, batch: GroupBatch) -> None:
        await self._release(batch.id, path("jobs", batch.job_id, "consumers", batch.consumer, "batches", batch.id))

    async def release_all(self) -> None:
        await asyncio.gather(*(self._release(batch_id, held.route) for batch_id, held in self._held.items()))

    async def _read(self, taken: Taken, steps: bool) -> list[RolloutGroup]:
        ids = [rollout_id for group in taken.groups for rollout_id in group.rollout_ids]
        found = iter(await lookups.finished(self._transport, ids, None, steps))
        groups = []
        for group in taken.groups:
            rollouts = [next(found) for _ in group.rollout_ids]
            first = rollouts[0]
            groups.append(
                RolloutGroup(
                    group_id=first.group_id,
                    task_id=first.task_id,
                    split=first.split,
                    rollouts=rollouts,
                    rerun_of=group.rerun_of,
                )
            )
        return groups

    async def _keep_renewing(self, route: str, pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            with suppress(RollyardError):
                await self._transport.request("PUT", route)

    async def _release(self, batch_id: str, route: str) -> None:
        self._forget(batch_id)
        # Only to free the groups sooner than the batch's lapse would.
        with suppress(RollyardError, TimeoutError):
            await asyncio.wait_for(self._transport.request("DELETE", route), _RELEASE_SECONDS)

    def _forget(self, batch_id: str) -> None:
        if held := self._held.pop(batch_id, None):
            held.renewing.cancel()
