"""How long the dashboard's pages take in Chromium for a large job, beside the same pages for a small one."""

import shutil
import statistics
import time
from typing import TYPE_CHECKING

from benchmarks.harness import markdown_table, say
from benchmarks.scale.rig import KEY, Rig, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.runner import MAX_BATCH, LeaseRequest, Report

if TYPE_CHECKING:
    from playwright.async_api import Page

_SMALL = 1000
_SAMPLES = 4
_FAILS_EVERY = 20
_REPEATS = 5
_LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
# Looks at every change of the page, since Playwright's own waits look only now and then.
_SHOWS = """([wanted, unwanted]) => new Promise((resolve) => {
  const look = () => {
    const text = document.body.textContent;
    if (text.includes(wanted) && !(unwanted && text.includes(unwanted))) requestAnimationFrame(resolve);
  };
  new MutationObserver(look).observe(document.body, { childList: true, subtree: true });
  look();
})"""


async def measure(rig: Rig, total: int) -> str:
    from playwright.async_api import async_playwright

    if not (program := shutil.which("chromium")):
        raise RollyardError("this part needs chromium on the PATH")
    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        jobs = {size: await _finished_job(store, size // _SAMPLES) for size in (_SMALL, total)}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_LOOPBACK_ONLY)
        page = await browser.new_page(base_url=f"{rig.url}/ui/")
        await _load(page, f"?key={KEY}", "Mean reward")
        small, large = [await _pages(page, job, size // _SAMPLES) for size, job in jobs.items()]
    rows = [[name, f"{small[name]:,.0f}", f"{ms:,.0f}", f"{ms / small[name]:.1f}"] for name, ms in large.items()]
    return markdown_table(["Page", f"{_SMALL:,} rollouts, ms", f"{total:,}, ms", "Ratio"], rows)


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
    first = await _load(page, f"jobs/{job}", "Compare")
    started = time.monotonic()
    await page.evaluate(_SHOWS, ["Compare", "What follows covers"])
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
        found[name] = statistics.median([await _load(page, link, text) for _ in range(_REPEATS)])
    return found


async def _load(page: "Page", link: str, text: str) -> float:
    """Milliseconds from an empty tab until the text is drawn."""
    await page.goto("about:blank")
    started = time.monotonic()
    await page.goto(f"#/{link}")
    await page.evaluate(_SHOWS, [text, ""])
    return 1000 * (time.monotonic() - started)
