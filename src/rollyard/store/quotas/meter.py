"""Adding up what each namespace's jobs hold.

On a Redis Cluster no script can see two jobs. So each job's scripts count its own bytes as they write, and the meter
tells every job what the others hold. A script then checks the quota with no further trip: exactly for its own job's
writes, and up to a round of the meter late for the others'.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.quotas import Quotas
from rollyard.store.quotas import accounts
from rollyard.store.quotas.accounts import Account
from rollyard.store.quotas.messages import no_memory, no_more_jobs
from rollyard.store.redis import keys
from rollyard.store.redis.apart import LastKnown
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.servers.shares import Shares

_SET = Script("quotas/set_quota")

_ROUND_SECONDS = 0.5
# With no quota, a round only takes away those that an earlier setting left.
_IDLE_ROUND_SECONDS = 60
# A finished job only shrinks, so while its namespace has room, an old reading will do.
_FINISHED_FRESH_SECONDS = 15
# How long to wait for a job's node, if there is an earlier reading to fall back on, and if there is none.
_NODE_SECONDS = 1
_FIRST_READ_SECONDS = 5

log = structlog.get_logger()


class Use(NamedTuple):
    memory: int = 0
    jobs: int = 0


class _Reading(NamedTuple):
    account: Account
    fresh_until: float


class Meter:
    def __init__(self, link: Link, shares: Shares, quotas: Quotas, default_namespace: str | None) -> None:
        self.quotas = quotas
        self._link = link
        self._shares = shares
        self._default_namespace = default_namespace
        self._index = LastKnown(link, "ZRANGE", keys.JOB_INDEX, 0, -1)
        self._readings: dict[str, _Reading] = {}
        self._creating: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def measure(self) -> dict[str, Use]:
        """By namespace."""
        entries = await self._link.call("ZRANGE", keys.JOB_INDEX, 0, -1)
        return _totals(await self._read([entry.decode() for entry in entries]))

    @asynccontextmanager
    async def admitting(self, namespace: str | None) -> AsyncIterator[dict[str, str | int]]:
        """To create a job in. Refuses if its namespace has no room, and otherwise gives the fields to store it with."""
        quota = self.quotas.of(namespace) if namespace else None
        if not namespace or not quota or (quota.memory is None and quota.jobs is None):
            yield {}
            return
        async with self._creating[namespace]:
            use = (await self.measure()).get(namespace, Use())
            if quota.jobs is not None and use.jobs >= quota.jobs:
                raise RollyardError(no_more_jobs(namespace, quota.jobs), ErrorCode.LIMIT_REACHED)
            if quota.memory and use.memory >= quota.memory:
                raise RollyardError(no_memory(namespace, quota.memory), ErrorCode.LIMIT_REACHED)
            yield {"quota": int(quota.memory), "others_bytes": use.memory} if quota.memory else {}

    async def run_forever(self) -> None:
        while True:
            pause: float = _ROUND_SECONDS
            if self._shares.has("upkeep", "quotas"):
                await self._tell_jobs(await self._read(await self._index.members()))
                if not self.quotas.limits_memory:
                    pause = _IDLE_ROUND_SECONDS
            await asyncio.sleep(pause)

    async def _read(self, entries: list[str]) -> dict[str, _Reading]:
        """The jobs of these entries of the index. One whose node does not answer counts as it last did."""
        job_ids = [entry.split()[2] for entry in entries]
        readings = {job_id: self._readings[job_id] for job_id in job_ids if job_id in self._readings}
        full = {name for name, use in _totals(readings).items() if use.memory >= (self._memory_of(name) or math.inf)}
        now = time.monotonic()
        fresh = {id_ for id_, (account, until) in readings.items() if now < until and account.namespace not in full}

        async def read(job_id: str) -> None:
            if found := await self._link.fields(job_id, "job", accounts.FIELDS):
                account = Account.parse({name: value.decode() for name, value in found.items()})
                account = account._replace(namespace=account.namespace or self._default_namespace)
                readings[job_id] = _Reading(account, now + _FINISHED_FRESH_SECONDS if account.is_finished else 0)
            else:
                readings.pop(job_id, None)

        seconds = _NODE_SECONDS if len(readings) == len(job_ids) else _FIRST_READ_SECONDS
        await _on_nodes_that_answer((read(job_id) for job_id in job_ids if job_id not in fresh), seconds)
        self._readings = readings
        return readings

    async def _tell_jobs(self, readings: dict[str, _Reading]) -> None:
        totals = _totals(readings)
        quotas = {namespace: self._memory_of(namespace) for namespace in totals}
        changes = []
        for job_id, (old, _) in readings.items():
            if not old.namespace:
                continue
            quota = quotas[old.namespace]
            new = old._replace(quota=quota, others_bytes=totals[old.namespace].memory - old.own_bytes if quota else 0)
            # Of a finished job only the archiver asks, and only whether to hurry.
            if new.is_full != old.is_full or (new != old and not old.is_finished):
                changes.append(self._link.run(_SET, job_id, new.quota, new.others_bytes))
                readings[job_id] = _Reading(old, fresh_until=0)
        await _on_nodes_that_answer(changes, _NODE_SECONDS)

    def _memory_of(self, namespace: str) -> int:
        return int(self.quotas.of(namespace).memory or 0)


def _totals(readings: dict[str, _Reading]) -> dict[str, Use]:
    totals: dict[str, Use] = {}
    for account, _ in readings.values():
        if account.namespace:
            use = totals.get(account.namespace, Use())
            totals[account.namespace] = Use(use.memory + account.own_bytes, use.jobs + 1)
    return totals


async def _on_nodes_that_answer(calls: Iterable[Awaitable[None]], seconds: float) -> None:
    """One node that is away must not keep the jobs of the others from being counted."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, Exception) and not isinstance(result, RollyardError):
                    log.warning("quota_round_failed", error=str(result))
