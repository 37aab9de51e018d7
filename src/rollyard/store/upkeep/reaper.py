"""Ending attempts whose leases have run out, and the rollouts of jobs that were stopped."""

import asyncio
from collections.abc import Callable

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.attempts.leases import Attempts
from rollyard.store.jobs.lifecycle import Jobs, active_job_ids
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.servers.shares import Shares

log = structlog.get_logger()


class Reaper:
    def __init__(
        self, link: Link, jobs: Jobs, attempts: Attempts, shares: Shares, on_new_jobs: Callable[[set[str]], None]
    ) -> None:
        """`on_new_jobs` is told of each job that becomes this process's, so that it need not look for them too."""
        self._link = link
        self._jobs = jobs
        self._attempts = attempts
        self._shares = shares
        self._on_new_jobs = on_new_jobs
        self._sweeps: dict[str, asyncio.Task[None]] = {}

    async def run_forever(self) -> None:
        known: set[str] = set()
        while True:
            try:
                active = await active_job_ids(self._link)
                ours = {job_id for job_id in active if self._shares.has("upkeep", job_id)}
                if new := ours - known:
                    self._on_new_jobs(new)
                known = ours
                # A gap in the ticks is what gives attempts back the time for which the API was away.
                if self._shares.api_is_up:
                    await asyncio.gather(*map(self._tick, ours))
            except Exception as error:
                passing = isinstance(error, RollyardError) and error.code == ErrorCode.UNAVAILABLE
                log.warning("reaper_tick_failed", error=str(error), exc_info=not passing)
            await asyncio.sleep(self._attempts.beat_seconds / 2)

    async def _tick(self, job_id: str) -> None:
        need = await self._attempts.reap(job_id)
        if need == "nothing":
            await self._link.call("SREM", keys.ACTIVE_JOBS, job_id)
        elif need == "sweep" and job_id not in self._sweeps:
            # Apart from the ticks, since a long sweep would look like an outage to every other job.
            self._sweeps[job_id] = asyncio.create_task(self._jobs.sweep(job_id))
            self._sweeps[job_id].add_done_callback(lambda _: self._sweeps.pop(job_id))
