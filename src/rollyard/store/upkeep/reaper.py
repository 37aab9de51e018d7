"""Ending attempts whose leases have run out, and the rollouts of jobs that were stopped."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.attempts.leases import Attempts
from rollyard.store.jobs.lifecycle import Jobs
from rollyard.store.redis import keys
from rollyard.store.redis.apart import LastKnown, TasksByName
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
        self._active = LastKnown(link, "SMEMBERS", keys.ACTIVE_JOBS)
        self._ticks = TasksByName(self._tick)
        self._sweeps = TasksByName(self._sweep)
        self._logged_at = -math.inf

    async def run_forever(self) -> None:
        known: set[str] = set()
        try:
            while True:
                ours = {job_id for job_id in await self._active.members() if self._shares.has("upkeep", job_id)}
                if new := ours - known:
                    self._on_new_jobs(new)
                known = ours
                # A gap in the ticks is what gives attempts back the time for which the API was away.
                if self._shares.api_is_up:
                    self._ticks.start(ours)
                await asyncio.sleep(self._attempts.beat_seconds / 2)
        finally:
            self._ticks.cancel()
            self._sweeps.cancel()

    async def _tick(self, job_id: str) -> None:
        with self._logging_failure():
            need = await self._attempts.reap(job_id)
            if need == "nothing":
                await self._link.call("SREM", keys.ACTIVE_JOBS, job_id)
            elif need == "sweep":
                self._sweeps.start([job_id])

    async def _sweep(self, job_id: str) -> None:
        with self._logging_failure():
            await self._jobs.sweep(job_id)

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        """Once a beat at most, since an outage fails every job's tick."""
        try:
            yield
        except Exception as error:
            if time.monotonic() > self._logged_at + self._attempts.beat_seconds:
                self._logged_at = time.monotonic()
                passing = isinstance(error, RollyardError) and error.code == ErrorCode.UNAVAILABLE
                log.warning("reaper_tick_failed", error=str(error), exc_info=not passing)
