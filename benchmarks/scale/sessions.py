"""Trivial `Session` rollouts on loopback: what each process spends on one, and the rates that this allows."""

import os
import sys
import time
from typing import NamedTuple

from benchmarks.harness import PATIENCE_SECONDS, ROOT, background, markdown_table, say
from benchmarks.rollouts.rewards import check_rewards
from benchmarks.scale.rig import KEY, Rig, cpu_seconds_of, expect, open_job
from benchmarks.scale.session_floor import run_scripts
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient

_AGENT = ROOT / "benchmarks/rollouts/image/session_agent.py"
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


class Run(NamedTuple):
    """Rollouts a second, then what each one cost. CPU is in microseconds."""

    rate: float
    server: float
    redis: float
    agent: float
    uploader: float
    commands: float


async def measure(rig: Rig, count: int, at_once: int) -> str:
    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        runs = {size: await run_job(rig, store, size, at_once) for size in (count, count * _GROWTH)}
        floor = await run_scripts(rig, store, count) / count * 1e6
    rows = [[f"{size:,}", *(f"{figure:,.1f}" for figure in figures)] for size, figures in runs.items()]
    small, large = (run.server + run.redis for run in runs.values())
    growth = f"Server and Redis CPU for each rollout grew {large / small:.2f} times; the target is {_MAX_COST_GROWTH}."
    return f"{markdown_table(_HEADER, rows)}\n\n{growth}\n\n{_ceilings(runs[count], floor)}"


def _ceilings(run: Run, floor: float) -> str:
    """The rate at which each would be fully busy. Each process does its work on one core at a time."""
    cores = len(os.sched_getaffinity(0))
    limits = [
        ("All four processes", run.server + run.redis + run.agent + run.uploader, cores),
        ("The server", run.server, 1),
        ("Redis", run.redis, 1),
        ("The agent", run.agent, 1),
        ("Redis with only the scripts, in full batches", floor, 1),
    ]
    rows = [
        [who, f"{micros:,.1f}", str(has), f"{has * 1e6 / micros:,.0f}", f"{run.rate * micros / (has * 1e6):.0%}"]
        for who, micros, has in limits
        if micros  # A small job may take less than a tick of the clock.
    ]
    return markdown_table(["Limit", "CPU, µs", "Cores", "Allows, rollouts/s", "Reached"], rows)


async def run_job(rig: Rig, store: AsyncRolloutStore, count: int, at_once: int) -> Run:
    say(f"{count:,} rollouts")
    job = await open_job(store, "sessions", at_once)
    settings = {
        "ROLLYARD_URL": rig.url,
        "ROLLYARD_JOB_ID": job,
        "ROLLYARD_WORKER_KEY": await RunnerClient(store, job).make_key("agent"),
        "ROLLYARD_WORKER_SLOTS": str(at_once),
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
    return Run(rate, *costs)
