"""How long a long rollout takes to open in Chromium, beside a short one, and how smoothly it scrolls."""

import statistics
from typing import TYPE_CHECKING

from benchmarks.episodes import jobs
from benchmarks.gateway import load, model
from benchmarks.gateway.workload import MODEL, Call
from benchmarks.harness import markdown_table, say
from benchmarks.scale.browser import open_page, time_to_show
from benchmarks.scale.rig import KEY, Rig
from rollyard import AsyncRolloutStore, Model

if TYPE_CHECKING:
    from playwright.async_api import Page

_SHORT_TURNS = 2
_REPEATS = 5
_TABS = {"Conversation": "", "Tokens": "?view=tokens"}
# Five seconds at 60 frames a second, at the speed of a hard flick.
_SCROLL = """async () => {
  const nextFrame = () => new Promise(requestAnimationFrame);
  const gaps = [];
  let last = await nextFrame();
  while (gaps.length < 300) {
    scrollBy(0, 100);
    const now = await nextFrame();
    gaps.push(now - last);
    last = now;
  }
  return gaps;
}"""


async def measure(rig: Rig, turns: int) -> str:
    say(f"Recording {turns} turns")
    short, long = await _record(rig, [_SHORT_TURNS, turns])
    rows = []
    async with open_page(rig) as page:
        for tab, query in _TABS.items():
            say(tab)
            short_ms = await _time_to_open(page, short + query)
            long_ms = await _time_to_open(page, long + query)
            frames = sorted(await page.evaluate(_SCROLL))
            figures = [short_ms, long_ms, statistics.median(frames), frames[len(frames) * 95 // 100], frames[-1]]
            rows.append([tab, *(f"{figure:,.0f}" for figure in figures)])
    header = ["Tab", f"Opening {_SHORT_TURNS} turns, ms", f"{turns} turns, ms", "Median frame, ms", "p95", "Longest"]
    tokens = Call("episode", 1, turns - 1).tokens()
    length = len(tokens.prompt or ()) + len(tokens.completion or ())
    return f"{markdown_table(header, rows)}\n\nThe rollout of {turns} turns has {length:,} tokens."


async def _record(rig: Rig, lengths: list[int]) -> list[str]:
    """The ids of rollouts with these numbers of turns."""
    with model.running() as model_url:
        async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
            await store.add_model(Model(name=MODEL, endpoints=[f"{model_url}/v1"]))
            job = await jobs.start(store, len(lengths))
            callers = [
                load.Caller(job.attempt(lease), [Call("episode", number, turn) for turn in range(turns)])
                for number, (lease, turns) in enumerate(zip(job.leases, lengths, strict=True))
            ]
            await load.drive(callers, at_once=1)
            await job.finish()
    return [lease.rollout_id for lease in job.leases]


async def _time_to_open(page: "Page", link: str) -> float:
    return statistics.median([await time_to_show(page, f"rollouts/{link}", "Attempts") for _ in range(_REPEATS)])
