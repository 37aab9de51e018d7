"""Summaries of jobs. Each server keeps its own, and adds only the rollouts that have finished since."""

import asyncio
from collections.abc import Callable
from functools import lru_cache

from rollyard.schemas.summary import Summary
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.totals import Totals

_CACHED_JOBS = 32
_AT_ONCE, _PER_REQUEST = 250, 20_000


class Summaries:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # By secret, since a deleted job's id can be used again.
        self._totals: Callable[[bytes], tuple[Totals, asyncio.Lock]] = lru_cache(_CACHED_JOBS)(
            lambda _: (Totals(), asyncio.Lock())
        )

    async def of(self, job: StoredJob) -> Summary:
        totals, lock = self._totals(job.secret)
        async with lock:
            for _ in range(_PER_REQUEST // _AT_ONCE):
                if not (numbers := await self._reader.finished(job.id, totals.rollouts, _AT_ONCE)):
                    break
                await self._add(job, totals, await self._reader.exactly(job, numbers))
            return totals.summary()

    async def _add(self, job: StoredJob, totals: Totals, rollouts: list[StoredRollout]) -> None:
        unnamed = {r.state["split"]: r for r in rollouts if r.state["split"] not in totals.split_names}
        await self._reader.fill(job.id, list(unnamed.values()), StoredRollout.label_fields)
        totals.split_names |= {split: rollout.labels["split"] for split, rollout in unnamed.items()}
        errors = await self._reader.errors(job.id, rollouts)
        for rollout in rollouts:
            totals.add(rollout)
        for number, error in errors.items():
            totals.add_failure(keys.rollout_id(job.id, number), error)
