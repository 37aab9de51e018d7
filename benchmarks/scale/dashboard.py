"""How long the dashboard's pages take in Chromium for a large job, beside the same pages for a small one."""

import statistics
import time
from typing import TYPE_CHECKING

from benchmarks.harness import markdown_table, say
from benchmarks.scale import long_rollout
from benchmarks.scale.browser import SHOWS, open_page, time_to_show
from benchmarks.scale.rig import KEY, Rig, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import MAX_BATCH, LeaseRequest, Report

if TYPE_CHECKING:
    from playwright.async_api import Page

_SMALL = 1000
_SAMPLES = 4
_FAILS_EVERY = 20
_REPEATS = 5


async def measure(rig: Rig, total: int, turns: int) -> str:
    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        jobs = {size: await _finished_job(store, size // _SAMPLES) for size in (_SMALL, total)}
    async with open_page(rig) as page:
        small, large = [await _pages(page, job, size // _SAMPLES) for size, job in jobs.items()]
    rows = [[name, f"{small[name]:,.0f}", f"{ms:,.0f}", f"{ms / small[name]:.1f}"] for name, ms in large.items()]
    pages = markdown_table(["Page", f"{_SMALL:,} rollouts, ms", f"{total:,}, ms", "Ratio"], rows)
    return f"{pages}\n\n{await long_rollout.measure(rig, turns)}"


async def _finished_job(store: AsyncRolloutStore, tasks: int) -> str:
    say(f"Running {tasks * _SAMPLES:,} rollouts")
    job = await open_job(store, "shown", MAX_BATCH, maxAttempts=1)
    await store.add_tasks(job, ({"question": f"{n} " * 100} for n in range(tasks)), samples=_SAMPLES)
    await store.close_job(job)
    runner = RunnerClient(store, job)
    while leases := (await runner.lease(LeaseRequest(limit=MAX_BATCH))).leases:
        await runner.finish([_report(lease.id, int(lease.rollout_id.partition(".")[2])) for lease in leases])
    return job


def _report(attempt_id: str, number: int) -> Report:
    if number % _FAILS_EVERY:
        return Report(id=attempt_id, exit_code=0, result=f'{{"reward": {number % 97 / 96}}}')
    return Report(id=attempt_id, exit_code=1, log=f"KeyError: {number}")


async def _pages(page: "Page", job: str, tasks: int) -> dict[str, float]:
    first = await time_to_show(page, f"jobs/{job}", "Compare")
    started = time.monotonic()
    await page.evaluate(SHOWS, ["Compare", "What follows covers"])
    found = {
        "A job that this server has not read yet": first,
        "The same, until its charts cover every rollout": first + 1000 * (time.monotonic() - started),
    }
    last = f"{job}.{tasks * _SAMPLES - 1}"
    for name, (link, text) in {
        "All jobs": ("", "Mean reward"),
        "A job": (f"jobs/{job}", "Compare"),
        "Its failed rollouts": (f"jobs/{job}?state=failed", "Compare"),
        "Its last rollouts": (f"jobs/{job}?descending=true", "Compare"),
        "A search for its last task": (f"jobs/{job}?task_id={tasks - 1}", "Compare"),
        "A group": (f"groups/{last}", "Sample 3"),
        "A rollout": (f"rollouts/{last}", "Attempts"),
    }.items():
        say(name)
        found[name] = statistics.median([await time_to_show(page, link, text) for _ in range(_REPEATS)])
    return found
