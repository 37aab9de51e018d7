"""Tallies of jobs' finished rollouts. Each server keeps its own, and adds only what has finished since."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, TypeVar

from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.rollouts.stored import StoredRollout

Tally = TypeVar("Tally")

_CACHED_JOBS = 32
_AT_ONCE = 250
_PER_REQUEST = 20_000


@dataclass
class _Progress(Generic[Tally]):
    tally: Tally
    added: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Follower(Generic[Tally]):
    def __init__(
        self,
        reader: Reader,
        new: Callable[[], Tally],
        add: Callable[[StoredJob, Tally, list[StoredRollout]], Awaitable[None]],
    ) -> None:
        """`add` must read all that it needs before it changes the tally, since a failed one is repeated."""
        self._reader = reader
        self._add = add
        # By secret, since a deleted job's id can be used again.
        self._progress: Callable[[bytes], _Progress[Tally]] = lru_cache(_CACHED_JOBS)(lambda _: _Progress(new()))

    async def catch_up(self, job: StoredJob) -> Tally:
        """One request adds only so many, so the tally may still be behind."""
        progress = self._progress(job.secret)
        async with progress.lock:
            for _ in range(_PER_REQUEST // _AT_ONCE):
                numbers = await self._reader.finished(job.id, progress.added, _AT_ONCE)
                if not numbers:
                    break
                await self._add(job, progress.tally, await self._reader.exactly(job, numbers))
                progress.added += len(numbers)
        return progress.tally
