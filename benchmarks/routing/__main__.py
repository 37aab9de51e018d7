"""Runs each case under each way of routing, and prints the tables."""

import argparse
import asyncio
from contextlib import ExitStack

import aiohttp

from benchmarks.harness import hardware, markdown_table, positive, run_benchmark, say
from benchmarks.routing.batches import ROLLYARD, Case, Rig, count_moves, run_batch
from benchmarks.scale.rig import KEY, expect, start_redis, start_server
from rollyard import AsyncRolloutStore

_EQUAL = (1.0, 1.0, 1.0, 1.0)
_UNEQUAL = (1.5, 1.0, 1.0, 0.5)
_CASES = {
    "unequal": Case(_UNEQUAL, groups=24, samples=8, at_once=64),
    "equal": Case(_EQUAL, groups=24, samples=8, at_once=64),
    "unequal-burst": Case(_UNEQUAL, groups=16, samples=8, at_once=128),
    "equal-burst": Case(_EQUAL, groups=16, samples=8, at_once=128),
    "uneven-tasks": Case(_EQUAL, groups=16, samples=8, at_once=128, task_decides_turns=True),
    "five-groups": Case(_EQUAL, groups=5, samples=8, at_once=40),
    "one-group": Case(_EQUAL, groups=1, samples=64, at_once=64),
    "no-groups": Case(_EQUAL, groups=128, samples=1, at_once=64),
}
_MOVES = Case((20.0,) * 5, groups=16, samples=8, at_once=128)
_POLICIES = (ROLLYARD, "per-rollout", "per-call")


async def _batch_row(rig: Rig, name: str, seed: int) -> list[str]:
    # Together, each on engines of its own, so that whatever else the machine does slows them alike.
    results = await asyncio.gather(*(run_batch(rig, _CASES[name], policy, seed) for policy in _POLICIES))
    ours, *others = results
    return [
        f"`{name}`",
        *(f"{result.hit_rate:.1%}" for result in results),
        *(f"{result.seconds:.2f}" for result in results),
        *(f"{ours.seconds / other.seconds:.2f}" for other in others),
    ]


async def _measure(servers: list[str], parts: list[str], seed: int) -> None:
    async with (
        AsyncRolloutStore.connect(servers[0], key=KEY) as store,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)) as session,
    ):
        rig = Rig(store, session, servers)
        # First, since it also warms the servers up.
        moves = await count_moves(rig, _MOVES)
        rows = [[each.change, *map(str, each[1:])] for each in moves]
        header = [f"Of {_MOVES.at_once} rollouts, an endpoint is", "Must move", "Rollyard moves", "Per rollout moves"]
        print(markdown_table(header, rows), end="\n\n")
        expect([each.rollyard for each in moves], [each.needed for each in moves], "the count of moves")

        rows = []
        for name in parts:
            rows.append(await _batch_row(rig, name, seed))
            say("  ".join(rows[-1]))
        header = ["Case", "Hits: Rollyard", "Per rollout", "Per call", "Seconds: Rollyard", "Per rollout", "Per call"]
        print(markdown_table([*header, "Time / per rollout", "Time / per call"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description="See docs/benchmarks.md.")
    parser.add_argument("--parts", nargs="+", choices=list(_CASES), default=list(_CASES), metavar="PART")
    parser.add_argument("--servers", type=positive(int), default=2, help="how many server processes share the calls")
    parser.add_argument("--seed", type=int, default=0, help="decides how many turns each rollout has")
    options = parser.parse_args()
    with start_redis(None) as redis, ExitStack() as stack:
        servers = [stack.enter_context(start_server(redis)).url for _ in range(options.servers)]
        asyncio.run(_measure(servers, options.parts, options.seed))
    print(f"\nOn {hardware()}.")


if __name__ == "__main__":
    run_benchmark(main)
