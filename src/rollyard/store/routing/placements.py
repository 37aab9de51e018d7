"""Reading and changing which endpoints a job's live attempts use. An endpoint is named by a short id.

A placement is part of its attempt's state, so a call's admission brings it along, and it ends with the attempt.
"""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.schemas.base import Stage
from rollyard.schemas.errors import RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.apart import LastKnown, TasksByName
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Link, with_retries
from rollyard.store.redis.scripts import Script

_READ = Script("routing/read_placements")
_PLACE = Script("routing/place")
_OTHER_JOBS_CACHE_SECONDS = 0.25


@dataclass(slots=True)
class Placement:
    """Where one attempt's calls to one model go."""

    attempt: AttemptId
    auxiliary: str
    """The model's name, or nothing if it is the attempt's own."""
    endpoint: str
    """Empty until one has been chosen."""


class Sample(NamedTuple):
    """A live attempt, and its placement."""

    group: int
    attempt: AttemptId
    endpoint: str
    has_called: bool


class Snapshot(NamedTuple):
    version: int
    running: int
    """How many attempts the job has in this stage."""
    samples: list[Sample]
    """Group by group."""
    loads: dict[str, int]
    """How many of the job's attempts use each endpoint."""
    other_loads: dict[str, int]
    """The same for all other jobs, a moment ago."""


class Placements:
    """Both methods wait out an outage of Redis."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._loads: dict[str, dict[str, int]] = {}
        """By job."""
        self._loads_read_at = -math.inf
        self._reading = asyncio.Lock()
        self._active = LastKnown(link, "SMEMBERS", keys.ACTIVE_JOBS)
        self._reads_of_loads = TasksByName(self._read_loads)

    async def read(self, job_id: str, stage: Stage, auxiliary: str, attempts: list[AttemptId]) -> Snapshot:
        """Of the groups of these attempts."""
        await self._read_all_loads()
        numbers = [attempt.number for attempt in attempts]
        reply = await with_retries(self._link.run, _READ, job_id, stage, auxiliary, *numbers)
        version, running, found, loads = reply
        samples = [
            Sample(group, AttemptId(job_id, number, fence), endpoint, has_called)
            for group, number, fence, endpoint, has_called in jsontext.loads(found)
        ]
        other_loads: Counter[str] = Counter()
        for other_id, others in self._loads.items():
            if other_id != job_id:
                other_loads.update(others)
        return Snapshot(version, running, samples, jsontext.loads(loads), other_loads)

    async def write(self, job_id: str, auxiliary: str, moves: dict[Sample, str], version: int | None) -> bool:
        """False if one of these samples has moved since it was read or, given the snapshot's version, if any has."""
        rows = [(sample.attempt.number, sample.attempt.fence, sample.endpoint, new) for sample, new in moves.items()]
        expected = "" if version is None else version
        loads = await with_retries(self._link.run, _PLACE, job_id, auxiliary, expected, jsontext.dumps(rows))
        if loads is None:
            return False
        self._loads[job_id] = jsontext.loads(loads)
        return True

    async def _read_all_loads(self) -> None:
        """On a Redis Cluster other jobs are on other nodes. If one of those is away, its last figures will do."""
        async with self._reading:
            if time.monotonic() < self._loads_read_at + _OTHER_JOBS_CACHE_SECONDS:
                return
            active = await self._active.members()
            self._loads = {job_id: self._loads.get(job_id, {}) for job_id in active}
            await self._reads_of_loads.run(active)
            self._loads_read_at = time.monotonic()

    async def _read_loads(self, job_id: str) -> None:
        with suppress(RollyardError):
            self._loads[job_id] = jsontext.loads(
                await self._link.call("HGET", keys.key(job_id, "job"), "loads") or b"{}"
            )
