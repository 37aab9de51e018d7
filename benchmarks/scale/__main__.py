import argparse
import asyncio
import sys
from collections.abc import Callable, Coroutine
from functools import partial

from benchmarks.gateway.workload import SHAPES
from benchmarks.harness import hardware, positive
from benchmarks.scale import dashboard, idle, long_rollout, million, pods, rig, sessions
from rollyard.schemas.errors import RollyardError

_PARTS = ["million", "pods", "idle", "sessions", "dashboard", "long-rollout"]
_TURNS = SHAPES["episode"].turns


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description="See docs/benchmarks.md.")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=["million", "pods"])
    parser.add_argument("--rollouts", type=positive(int), default=1_000_000, help="the size of the `million` job")
    parser.add_argument("--pods", type=positive(int), default=500, help="how many the `pods` part stands in for")
    parser.add_argument("--runners", type=positive(int), default=10_000, help="how many wait in the `idle` part")
    parser.add_argument("--sessions", type=positive(int), default=20_000, help="the size of the first `sessions` job")
    parser.add_argument("--at-once", type=positive(int), default=256, help="how many `sessions` run at a time")
    parser.add_argument("--shown", type=positive(int), default=100_000, help="the size of the `dashboard` job")
    parser.add_argument("--redis", metavar="PROGRAM", help="by default, the one that `rollyard run` would start")
    options = parser.parse_args()
    parts: dict[str, tuple[Callable[[rig.Rig, int], Coroutine[None, None, str]], int]] = {
        "million": (million.measure, options.rollouts),
        "pods": (pods.measure, options.pods),
        "idle": (idle.measure, options.runners),
        "sessions": (partial(sessions.measure, at_once=options.at_once), options.sessions),
        "dashboard": (partial(dashboard.measure, turns=_TURNS), options.shown),
        "long-rollout": (long_rollout.measure, _TURNS),
    }
    try:
        for part in options.parts:
            measure, size = parts[part]
            with rig.start(options.redis) as started:
                table = asyncio.run(measure(started, size))
                info = started.redis.info("server")
            version = info.get("valkey_version", info["redis_version"])
            print(f"{table}\n\n{info.get('server_name', 'redis')} {version}, on {hardware()}.\n", flush=True)
    except (RollyardError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
