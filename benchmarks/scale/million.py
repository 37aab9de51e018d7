"""One large job from submission to deletion, and the longest that Redis was held up in each phase."""

import asyncio
import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

from benchmarks.harness import markdown_table, say, wait_until
from benchmarks.scale.rig import KEY, Rig, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import MAX_BATCH, LeaseRequest, Report

_QUESTION = "x" * 600
_SAMPLES = 4
_TASKS_PER_CALL = 10_000
_SHARE_RUN = 0.02
_WATCH_SECONDS = 0.004
_HEADER = [
    "Phase",
    "Server CPU per rollout, µs",
    "Redis CPU per rollout, µs",
    "Longest stretch of CPU, ms",
    "Longest command, ms",
    "Longest fork, ms",
    "Longest log write or sync, ms",
]


async def measure(rig: Rig, total: int) -> str:
    tasks = math.ceil(total / _SAMPLES)
    total = tasks * _SAMPLES
    rows: list[list[str]] = []

    @contextmanager
    def phase(name: str, count: int) -> Iterator[None]:
        say(name)
        rig.redis.execute_command("LATENCY RESET")
        before = rig.cpu_seconds()
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            stretch = pool.submit(_longest_stretch, rig, over)
            try:
                yield
            finally:
                over.set()
        rows.append([name, *rig.micros_each(before, count), f"{stretch.result() * 1000:.0f}", *_longest_events(rig)])
        say(" | ".join(rows[-1]))

    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        job = await open_job(store, "million", MAX_BATCH)
        empty = rig.used_memory()
        ran = max(1, int(total * _SHARE_RUN))
        with phase(f"Submit {total:,}", total):
            for start in range(0, tasks, _TASKS_PER_CALL):
                numbers = range(start, min(tasks, start + _TASKS_PER_CALL))
                await store.add_tasks(job, ({"n": n, "question": _QUESTION} for n in numbers), samples=_SAMPLES)
        queued = rig.used_memory()
        with phase(f"Run {ran:,}", ran):
            await _run(RunnerClient(store, job), ran)
        with phase("Search all, and list those that ran", total):
            listed = [rollout.id async for rollout in store.iter_rollouts(job, state="succeeded")]
            expect(len(listed), ran, "the number listed")
        with phase("Cancel the rest", max(1, total - ran)):
            await store.cancel_job(job)
        counts = (await store.get_job(job)).counts
        expect((counts.succeeded, counts.cancelled), (ran, total - ran), "the number succeeded and cancelled")
        peak = rig.used_memory()
        await asyncio.to_thread(_wait_for_rewrite, rig)
        with phase("Rewrite the log", total):
            rig.redis.bgrewriteaof()
            await asyncio.to_thread(_wait_for_rewrite, rig)
        with phase("Delete", total):
            await store.delete_job(job)
            wait_until(lambda: not rig.redis.info("memory")["lazyfree_pending_objects"], "memory to be freed")
        expect(rig.redis.keys(f"*{job}*"), [], "what is left of the job")

    memory = (
        f"Redis memory: {(queued - empty) / total:,.0f} bytes per queued rollout, {peak / total:,.0f} once all had "
        f"ended, and {rig.used_memory() / 2**20:,.0f} MiB in all after the deletion."
    )
    return f"{markdown_table(_HEADER, rows)}\n\n{memory}"


async def _run(runner: RunnerClient, count: int) -> None:
    for start in range(0, count, MAX_BATCH):
        reply = await runner.lease(LeaseRequest(limit=min(MAX_BATCH, count - start)))
        await runner.finish([Report(id=lease.id, exit_code=0, result='{"reward": 1}') for lease in reply.leases])


def _wait_for_rewrite(rig: Rig) -> None:
    def done() -> bool:
        info = rig.redis.info("persistence")
        return not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])

    wait_until(done, "the log's rewrite")


def _longest_stretch(rig: Rig, over: threading.Event) -> float:
    """The most CPU that Redis used between two answers to us. Unlike a command's duration, it leaves out preemption."""

    def used() -> float:
        info = rig.redis.info("cpu")
        return float(info["used_cpu_user_main_thread"] + info["used_cpu_sys_main_thread"])

    readings = [used()]
    while not over.wait(_WATCH_SECONDS):
        readings.append(used())
    return max(later - earlier for earlier, later in pairwise([*readings, used()]))


def _longest_events(rig: Rig) -> list[str]:
    events = rig.redis.execute_command("LATENCY LATEST")
    cells = []
    for kind in (b"command", b"fork", b"aof"):
        longest = [longest_ms for name, _at, _latest_ms, longest_ms, *_ in events if kind in name]
        cells.append(str(max(longest)) if longest else "")
    return cells
