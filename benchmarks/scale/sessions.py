"""Trivial `Session` rollouts on loopback: what each process spends on one, in a job and in one ten times larger."""

import os
import sys
import time

from benchmarks.harness import PATIENCE_SECONDS, ROOT, background, markdown_table, say
from benchmarks.rollouts.rewards import check_rewards
from benchmarks.scale.rig import KEY, Rig, cpu_seconds_of, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient

_AGENT = ROOT / "benchmarks/rollouts/image/session_agent.py"
_AT_ONCE = 256
_GROWTH = 10
_MAX_COST_GROWTH = 1.1
_WARM_UP = "warm-up"
_HEADER = [
    "Rollouts",
    "Rollouts/s",
    "Server CPU, µs",
    "Redis CPU, µs",
    "Agent CPU, µs",
    "Uploader CPU, µs",
    "Redis commands",
]


async def measure(rig: Rig, count: int) -> str:
    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        runs = {size: await run_job(rig, store, size) for size in (count, count * _GROWTH)}
    rows = [[f"{size:,}", *(f"{figure:,.1f}" for figure in figures)] for size, figures in runs.items()]
    small, large = (server + redis for _rate, server, redis, *_ in runs.values())
    growth = f"Server and Redis CPU for each rollout grew {large / small:.2f} times; the target is {_MAX_COST_GROWTH}."
    return f"{markdown_table(_HEADER, rows)}\n\n{growth}"


async def run_job(rig: Rig, store: AsyncRolloutStore, count: int) -> list[float]:
    """Rollouts a second, then what each one cost, in the order of the table's columns."""
    say(f"{count:,} rollouts")
    job = await open_job(store, "sessions", _AT_ONCE)
    settings = {
        "ROLLYARD_URL": rig.url,
        "ROLLYARD_JOB_ID": job,
        "ROLLYARD_WORKER_KEY": await RunnerClient(store, job).make_key("agent"),
        "ROLLYARD_WORKER_SLOTS": str(_AT_ONCE),
    }
    with background([sys.executable, _AGENT], env=os.environ | settings) as agent:
        await store.add_tasks(job, [{"number": 0}], split=_WARM_UP)
        await store.take_groups(job, _WARM_UP, 1, split=_WARM_UP, timeout=PATIENCE_SECONDS)

        def spent() -> list[float]:
            cpu = [*rig.cpu_seconds(), cpu_seconds_of(agent.pid), time.process_time()]
            return [*(seconds * 1e6 for seconds in cpu), rig.redis.info("stats")["total_commands_processed"]]

        before, started = spent(), time.monotonic()
        await store.add_tasks(job, ({"number": number} for number in range(count)))
        await store.close_job(job)
        counts = (await store.wait_for_job(job, timeout=PATIENCE_SECONDS)).counts
        rate = count / (time.monotonic() - started)
        costs = [(now - then) / count for now, then in zip(spent(), before, strict=True)]
    expect(counts.succeeded, count + 1, "the number that succeeded")
    rollouts = [each async for each in store.iter_rollouts(job, steps=False, split="train")]
    check_rewards("Rollyard", [(rollout.input["number"], rollout.reward) for rollout in rollouts], count)
    await store.delete_job(job)
    return [rate, *costs]
