"""The measurements. Each has a new server, since memory that an earlier one freed would hide a peak."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from benchmarks.episodes import jobs, readers
from benchmarks.episodes.memory import Rise
from benchmarks.gateway import load
from benchmarks.gateway.workload import MODEL, Call
from benchmarks.harness import ROOT
from benchmarks.scale.rig import KEY, RedisServer, Rig, expect, start_server
from rollyard import AsyncRolloutStore, Model
from rollyard.schemas import compact
from rollyard.schemas.errors import RollyardError
from rollyard.store.redis import keys

_SHORT_TURNS = 2
_ARCHIVED = 32


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """The server's and the client's together."""
    server_mebibytes: float
    client_mebibytes: float | None


@dataclass
class Bench:
    redis: RedisServer
    model_url: str
    seconds: float
    """How long a reader repeats its read."""

    async def record(self, turns: int) -> list[jobs.Episode]:
        async with self._server() as (rig, store):
            await store.add_model(Model(name=MODEL, endpoints=[f"{self.model_url}/v1"]))
            return await jobs.record(rig, store, turns)

    async def bytes_sent(self, episodes: list[jobs.Episode]) -> int:
        async with self._server() as (rig, store):
            job = await _finished(rig, store, episodes, jobs.GROUP_SIZE)
            return readers.download(f"{rig.url}/v1/rollouts/{job}.0", compact.MEDIA_TYPE)

    async def read(
        self, name: str, episodes: list[jobs.Episode], rollouts: int = jobs.GROUP_SIZE, calls: list[float] | None = None
    ) -> Cost:
        """Of one read. With `calls`, another job makes model calls meanwhile, and their times go there."""
        async with self._server() as (rig, store):
            short_job = await _finished(rig, store, _shortened(episodes), jobs.GROUP_SIZE)
            job = await _finished(rig, store, episodes, rollouts)
            arguments = [name, rig.url, short_job, job, str(self.seconds)]
            pipe = asyncio.subprocess.PIPE
            reader = await asyncio.create_subprocess_exec(
                sys.executable, "-m", readers.__name__, *arguments, stdin=pipe, stdout=pipe, cwd=ROOT
            )
            assert reader.stdout
            expect(await reader.stdout.readline(), b"ready\n", f"the first line of the reader {name}")
            async with _other_job(store, calls):
                rise = Rise(rig.pids[0])
                cpu_before = rig.cpu_seconds()[0]
                output, _ = await reader.communicate(b"\n")
            expect(reader.returncode, 0, f"the exit code of the reader {name}")
            client = json.loads(output)
            cpu_seconds = rig.cpu_seconds()[0] - cpu_before + client["cpu_seconds"]
            reads = client["reads"]
            return Cost(client["seconds"] / reads, cpu_seconds / reads, rise.mebibytes(), client["mebibytes"])

    async def archive(self, episodes: list[jobs.Episode], calls: list[float] | None = None) -> Cost:
        """The times are for one rollout of many."""
        with tempfile.TemporaryDirectory() as folder:
            async with self._server(ROLLYARD_ARCHIVE_URL=folder, ROLLYARD_ARCHIVE_AFTER_SECONDS="0") as (rig, store):
                short_job = await _finished(rig, store, _shortened(episodes), jobs.GROUP_SIZE)
                await _until_archived(rig, store, short_job)
                job = await jobs.copies(rig, store, episodes, _ARCHIVED)
                async with _other_job(store, calls):
                    rise = Rise(rig.pids[0])
                    cpu_before = rig.cpu_seconds()[0]
                    started = time.monotonic()
                    await job.finish()
                    await _until_archived(rig, store, job.id)
                seconds = time.monotonic() - started
                cpu_seconds = rig.cpu_seconds()[0] - cpu_before
                # Reading them back counts towards the memory.
                async for rollout in store.iter_rollouts(job.id):
                    expect(len(rollout.steps), len(episodes[0]), f"the count of steps of archived {rollout.id}")
                return Cost(seconds / _ARCHIVED, cpu_seconds / _ARCHIVED, rise.mebibytes(), None)

    async def rest(self, calls: list[float]) -> None:
        async with self._server() as (_, store), _other_job(store, calls):
            await asyncio.sleep(self.seconds)

    @asynccontextmanager
    async def _server(self, **settings: str) -> AsyncIterator[tuple[Rig, AsyncRolloutStore]]:
        with start_server(self.redis, **settings) as rig:
            async with AsyncRolloutStore.connect(rig.url, key=KEY, patience=5) as store:
                yield rig, store
                for job in await store.list_jobs():
                    await store.delete_job(job.job_id)


async def p99_meanwhile(measure: Callable[[list[float]], Awaitable[object]]) -> float:
    calls: list[float] = []
    await measure(calls)
    return statistics.quantiles(calls, n=100, method="inclusive")[-1]


@asynccontextmanager
async def _other_job(store: AsyncRolloutStore, calls: list[float] | None) -> AsyncIterator[None]:
    """One caller that makes small calls, one after another, for as long as the block lasts."""
    if calls is None:
        yield
        return
    job = await jobs.start(store, jobs.GROUP_SIZE)
    attempt = job.attempt(job.leases[0])
    numbers = count()
    over = False

    async def call(times: list[float]) -> None:
        await load.drive([load.Caller(attempt, [Call("small", next(numbers), 0) for _ in range(10)], times)], 1)

    async def keep_calling() -> None:
        while not over:
            await call(calls)

    await call([])  # The first connects the gateway to the model.
    calling = asyncio.create_task(keep_calling())
    try:
        yield
    finally:
        over = True
        await calling


async def _finished(rig: Rig, store: AsyncRolloutStore, episodes: list[jobs.Episode], rollouts: int) -> str:
    job = await jobs.copies(rig, store, episodes, rollouts)
    await job.finish()
    return job.id


def _shortened(episodes: list[jobs.Episode]) -> list[jobs.Episode]:
    return [entries[:_SHORT_TURNS] for entries in episodes]


async def _until_archived(rig: Rig, store: AsyncRolloutStore, job: str) -> None:
    while rig.redis.hlen(keys.key(job, "rollouts")):
        if rig.redis.hexists(keys.key(job, "job"), "archive_error"):
            raise RollyardError(f"the archive failed: {(await store.get_job(job)).message}")
        await asyncio.sleep(0.1)
