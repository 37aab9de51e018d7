"""Summaries of jobs. Each server keeps its own, and adds only the rollouts that have finished since."""

import asyncio
from collections.abc import Callable
from functools import lru_cache

from rollyard.schemas.summary import Summary
from rollyard.store import keys
from rollyard.store.jobs import StoredJob
from rollyard.store.reader import Reader
from rollyard.store.rollout import StoredRollout
from rollyard.store.tally import Tally

_CACHED_JOBS = 32
_AT_ONCE, _PER_REQUEST = 250, 20_000


class Summaries:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # By secret, since a deleted job's id can be used again.
        self._tally: Callable[[bytes], tuple[Tally, asyncio.Lock]] = lru_cache(_CACHED_JOBS)(
            lambda _: (Tally(), asyncio.Lock())
        )

    async def of(self, job: StoredJob) -> Summary:
        tally, lock = self._tally(job.secret)
        async with lock:
            for _ in range(_PER_REQUEST // _AT_ONCE):
                if not (numbers := await self._reader.finished(job.id, tally.rollouts, _AT_ONCE)):
                    break
                await self._add(job, tally, await self._reader.exactly(job, numbers))
            return tally.summary()

    async def _add(self, job: StoredJob, tally: Tally, rollouts: list[StoredRollout]) -> None:
        unnamed = {r.state["split"]: r for r in rollouts if r.state["split"] not in tally.split_names}
        await self._reader.fill(job.id, list(unnamed.values()), StoredRollout.label_fields)
        tally.split_names |= {split: rollout.labels["split"] for split, rollout in unnamed.items()}
        errors = await self._reader.errors(job.id, rollouts)
        for rollout in rollouts:
            tally.add(rollout)
        for number, error in errors.items():
            tally.add_failure(keys.rollout_id(job.id, number), error)
