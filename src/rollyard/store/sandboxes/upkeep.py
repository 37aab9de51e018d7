"""Ending sandboxes whose owners have ended, and keeping warm pools full. One process at a time does both."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.spec import Sandboxes
from rollyard.store.jobs.lifecycle import Jobs
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.apart import LastKnown, TasksByName
from rollyard.store.redis.link import Link
from rollyard.store.redis.wakes import Wakes, wait_and_clear
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.sandboxes.records import Records
from rollyard.store.sandboxes.state import TAG, Owner
from rollyard.store.servers.shares import Shares

_OWNERS_SECONDS = 0.5
_POOLS_SECONDS = 1
# Reading every owner is only for those that ended with no report, so it gets a tenth of the time at most.
_REST_PER_SECOND_OF_READING = 9
_LONGEST_REST_SECONDS = 5

log = structlog.get_logger()


class SandboxUpkeep:
    def __init__(
        self,
        link: Link,
        records: Records,
        jobs: Jobs,
        reader: Reader,
        wakes: Wakes,
        shares: Shares,
        servers_own: Sandboxes,
        namespace: str | None,
    ) -> None:
        self._link = link
        self._records = records
        self._jobs = jobs
        self._reader = reader
        self._wakes = wakes
        self._shares = shares
        self._servers_own = servers_own
        self._namespace = namespace
        self._without_pools: set[str] = set()
        self._active = LastKnown(link, "SMEMBERS", keys.ACTIVE_JOBS)
        self._owners_by_job: dict[str, list[Owner]] = {}
        self._endings = TasksByName(self._end_owners_of)
        self._fillings = TasksByName(self._fill_pools_of)

    async def run_forever(self) -> None:
        # Apart, since a slow round of one must not look like an outage to the leases.
        await asyncio.gather(
            self._repeat(self._expire, self._records.tick_seconds, asyncio.Event()),
            self._repeat(self._end_owners, _OWNERS_SECONDS, asyncio.Event()),
            self._repeat(self._fill_pools, _POOLS_SECONDS, self._wakes.subscribe(TAG, "taken")),
        )

    async def _repeat(self, work: Callable[[], Awaitable[None]], seconds: float, sooner: asyncio.Event) -> None:
        while True:
            if self._shares.has("upkeep", TAG):
                with _logging_failure():
                    await work()
            await wait_and_clear(sooner, seconds)

    async def _expire(self) -> None:
        if self._shares.api_is_up:
            await self._records.expire()

    async def _end_owners(self) -> None:
        started = time.monotonic()
        by_job: defaultdict[str, list[Owner]] = defaultdict(list)
        for owner in await self._records.owners():
            if owner.kind != "client":
                by_job[owner.job_id].append(owner)
        self._owners_by_job = by_job
        await self._endings.run(by_job, patience_seconds=_LONGEST_REST_SECONDS / _REST_PER_SECOND_OF_READING)
        rest = min(_LONGEST_REST_SECONDS, _REST_PER_SECOND_OF_READING * (time.monotonic() - started))
        await asyncio.sleep(max(0, rest - _OWNERS_SECONDS))

    async def _end_owners_of(self, job_id: str) -> None:
        """A job whose Redis is away raises, so none of its sandboxes is ended."""
        owners = self._owners_by_job[job_id]
        with _logging_failure():
            pools = await self._pools(job_id) if any(owner.kind == "warm" for owner in owners) else {}
            numbers = {owner.number for owner in owners if owner.kind != "warm"}
            rollouts = {each.number: each for each in await self._reader.states(job_id, numbers, archived=False)}
            await self._records.end_owners(
                owner for owner in owners if owner not in pools and not _is_live(owner, rollouts.get(owner.number))
            )

    async def _fill_pools(self) -> None:
        active = set(await self._active.members())
        self._without_pools &= active
        await self._fillings.run(["", *(active - self._without_pools)])

    async def _fill_pools_of(self, job_id: str) -> None:
        with _logging_failure():
            for pool, (size, image, namespace) in (await self._pools(job_id)).items():
                await self._records.fill_pool(pool, size, image, namespace)

    async def _pools(self, job_id: str) -> dict[Owner, tuple[int, str, str | None]]:
        """The size, image and namespace of each pool that a job, or else the server, should have now."""
        allowed, namespace = self._servers_own, self._namespace
        if job_id:
            job = await self._jobs.by_id(job_id)
            if not job or not job.spec.sandboxes or not job.spec.sandboxes.warm or job.spec.shares_container:
                self._without_pools.add(job_id)
                return {}
            flags = await self._link.fields(job_id, "job", ["suspend", "stopped", "finished_at"])
            if flags != {"suspend": b"0"}:
                return {}
            allowed, namespace = job.spec.sandboxes, job.namespace
        sizes: Counter[str] = Counter()
        for warm in allowed.warm:
            sizes[warm.image] += warm.count
        template = allowed.pod_template
        return {
            Owner.warm(job_id, namespace, image, template): (size, image, namespace) for image, size in sizes.items()
        }


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The reaper logs an outage of Redis.
        if not isinstance(error, RollyardError) or error.code != ErrorCode.UNAVAILABLE:
            log.exception("sandbox_upkeep_failed")


def _is_live(owner: Owner, rollout: StoredRollout | None) -> bool:
    if rollout is None or "finished" in rollout.state:
        return False
    if owner.kind == "attempt":
        return rollout.is_live(owner.attempt_id())
    is_under_way = rollout.state["state"] == "running" or rollout.state["stage"] == "verifier"
    return owner.kind == "container" and is_under_way and owner.name == str(rollout.last_agent_try)
