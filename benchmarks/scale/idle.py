"""Many warm runners with nothing to do, on one server process. Each is a connection that polls as a worker does."""

import asyncio
import gc
import random
import resource
import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp

from benchmarks.harness import PATIENCE_SECONDS, markdown_table, say
from benchmarks.scale.rig import KEY, Rig, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.worker.loop import POLL_SECONDS

_CONNECTIONS_A_SECOND = 1000
_CONNECTED_AT_ONCE = 100
_TRICKLE_SECONDS = 10
_TASKS_A_SECOND = 20
_HEADER = ["Phase", "Seconds", "Server, cores", "Redis, cores", "Redis scripts a second"]


class _Runners:
    def __init__(self, session: aiohttp.ClientSession, job_url: str) -> None:
        self.started: asyncio.Queue[tuple[str, float]] = asyncio.Queue()
        """Each leased rollout's id, and when its lease arrived."""
        self.keep_attempts = False
        self._session = session
        self._job_url = job_url

    async def run(self, first_wait: float) -> None:
        """One runner with one place. It reports each attempt at once, until it is to keep one."""
        wait = first_wait
        while True:
            reply = await self._post("leases", id=uuid.uuid4().hex, limit=1, wait_seconds=wait)
            wait = POLL_SECONDS
            for lease in reply["leases"]:
                self.started.put_nowait((lease["rollout_id"], time.monotonic()))
                if self.keep_attempts:
                    return
                await self._post("reports", reports=[{"id": lease["id"], "exit_code": 0}])

    async def _post(self, leaf: str, **body: object) -> Any:
        async with self._session.post(f"{self._job_url}/{leaf}", json=body) as response:
            expect(response.status, 200, f"the status of {leaf}")
            return await response.json()


async def measure(rig: Rig, count: int) -> str:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # With so many tasks, this process's own collections would count as delay.
    gc.set_threshold(200_000)
    rows = []

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        say(name)
        started, before = time.monotonic(), [*rig.cpu_seconds(), rig.scripts_run()]
        yield
        seconds, after = time.monotonic() - started, [*rig.cpu_seconds(), rig.scripts_run()]
        server, redis, scripts = ((now - then) / seconds for now, then in zip(after, before, strict=True))
        rows.append([name, f"{seconds:.1f}", f"{server:.3f}", f"{redis:.3f}", f"{scripts:,.0f}"])

    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        job = await open_job(store, "idle", count)
        headers = {"authorization": f"Bearer {await RunnerClient(store, job).make_key('agent')}"}
        session = aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0))
        async with asyncio.timeout(PATIENCE_SECONDS), session, asyncio.TaskGroup() as running:
            runners = _Runners(session, f"{rig.url}/v1/jobs/{job}")
            await _connect(runners, running, count)
            with phase("Idle"):
                await asyncio.sleep(POLL_SECONDS)
            with phase(f"{_TASKS_A_SECOND} tasks a second, added one at a time"):
                delays = await _trickle(store, job, runners)
            runners.keep_attempts = True
            with phase("A task for every runner, added at once"):
                groups = await store.add_tasks(job, [{}] * count)
                leased = {(await runners.started.get())[0] for _ in groups}
            expect(len(leased - {group.rollout_ids[0] for group in groups}), 0, "the number of other rollouts leased")
            expect(len(leased), count, "the number of rollouts leased")
        expect((await store.get_job(job)).counts.succeeded, len(delays), "the number that succeeded")
        await store.delete_job(job)
    return (
        f"{markdown_table(_HEADER, rows)}\n\nWith {count:,} runners; the target is under 0.2 cores while idle. From "
        f"adding a task to its lease took {statistics.median(delays) * 1000:.1f} ms at the median, and at most "
        f"{max(delays) * 1000:.1f} ms."
    )


async def _connect(runners: _Runners, running: asyncio.TaskGroup, count: int) -> None:
    """Their first polls end at even intervals, and so do all that follow."""
    started = time.monotonic()
    for position in range(count):
        if position % _CONNECTED_AT_ONCE == 0:
            await asyncio.sleep(started + position / _CONNECTIONS_A_SECOND - time.monotonic())
        ends_at = started + POLL_SECONDS * position / count
        running.create_task(runners.run((ends_at - time.monotonic()) % POLL_SECONDS))
    await asyncio.sleep(1)


async def _trickle(store: AsyncRolloutStore, job: str, runners: _Runners) -> list[float]:
    delays = []
    started = time.monotonic()
    for position in range(_TRICKLE_SECONDS * _TASKS_A_SECOND):
        # Not at even intervals, which could always meet the server's batches of polls, or never.
        await asyncio.sleep(started + (position + random.random()) / _TASKS_A_SECOND - time.monotonic())
        added_at = time.monotonic()
        [group] = await store.add_tasks(job, [{}])
        rollout_id, leased_at = await runners.started.get()
        expect([rollout_id], group.rollout_ids, "the rollout leased")
        delays.append(leased_at - added_at)
    return delays
