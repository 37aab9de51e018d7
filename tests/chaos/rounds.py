"""A long run is made of rounds. Each has a process, a Redis and an archive of its own, and is checked when it ends.

So memory, disk and the time that Redis takes to restart do not grow with the run, and a failed round costs no other.
"""

import asyncio
import itertools
import math
import shutil
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

import uvloop

from tests.chaos import faults
from tests.chaos.checker import Violation
from tests.chaos.run import run
from tests.chaos.topologies import TOPOLOGIES

_ROLLOUTS_A_ROUND = 16_000
_TIMEOUT_SECONDS = 1500


class Round(NamedTuple):
    name: str
    topology: str
    rollouts: int
    faults: int
    seed: int


def divide(rollouts, fault_count, seed, topologies):
    """The topologies take turns, and each gets a round if there are faults enough."""
    count = min(fault_count, max(len(topologies), math.ceil(rollouts / _ROLLOUTS_A_ROUND)))
    rounds = []
    for index, topology in zip(range(count), itertools.cycle(topologies)):
        share = len(range(index, fault_count, count))
        rounds.append(Round(f"{index + 1}-{topology}", topology, math.ceil(rollouts / count), share, seed + index))
    return rounds


def run_all(folder, rounds, at_once, say):
    """Returns the rounds' tallies added up, and all their violations."""
    total, violations, started = Counter(), [], time.monotonic()
    with ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
        names = {pool.submit(_run_one, folder / each.name, each, say): each.name for each in rounds}
        for ended, future in enumerate(as_completed(names), 1):
            name = names[future]
            tally, found = (Counter(), [_unfinished(future.exception())]) if future.exception() else future.result()
            total.update(tally)
            violations += [Violation(f"round {name}: {rule}", detail) for rule, detail in found]
            say(
                f"round {name} ended with {len(found)} violations. After {ended} of {len(rounds)} rounds and "
                f"{time.monotonic() - started:.0f} s: {total['rollouts']:,} rollouts, {total['faults']} faults, "
                f"{len(violations)} violations"
            )
    total["seconds by the clock"] = round(time.monotonic() - started)
    return total, violations


def _run_one(folder, this, say):
    """Leaves its tally and violations in a file beside its folder, which is kept only if it failed."""
    folder.mkdir()
    plan = faults.plan(faults.kinds_for(this.topology), this.faults, this.seed)
    work = run(
        folder,
        this.rollouts,
        plan,
        this.seed,
        lambda line: say(f"round {this.name}: {line}"),
        TOPOLOGIES[this.topology],
    )
    try:
        tally, violations = uvloop.run(asyncio.wait_for(work, _TIMEOUT_SECONDS))
        tally[f"rounds on Redis as {this.topology}"] = 1
    except Exception as error:
        tally, violations = Counter(), [_unfinished(error)]
    lines = [this, *(f"{count} {name}" for name, count in tally.items()), *violations]
    folder.with_suffix(".txt").write_text("".join(f"{line}\n" for line in lines))
    if not violations:
        shutil.rmtree(folder)
    return tally, violations


def _unfinished(error):
    return Violation("unfinished", "".join(traceback.format_exception(error)))
