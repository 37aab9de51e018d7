import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.util import find_spec

from benchmarks.episodes.jobs import GROUP_SIZE, Episode
from benchmarks.episodes.parts import Bench, p99_meanwhile
from benchmarks.episodes.readers import READERS
from benchmarks.gateway import model
from benchmarks.gateway.workload import SHAPES
from benchmarks.harness import hardware, markdown_table, positive, say
from benchmarks.scale.rig import start_redis
from rollyard.schemas.errors import RollyardError

TURNS = SHAPES["episode"].turns
_PARTS = ["paths", "targets"]
_PATHS = [*READERS, "archive"]


async def _paths(bench: Bench, episodes: list[Episode], names: list[str]) -> str:
    halves = await bench.record(TURNS // 2)
    rows = []
    for name in names:
        say(f"Measuring {name}")
        measure = bench.archive if name == "archive" else partial(bench.read, name)
        half = await measure(halves)
        whole = await measure(episodes)
        rows.append(
            [
                f"`{name}`",
                f"{half.cpu_seconds * 1000:,.0f}",
                f"{whole.cpu_seconds * 1000:,.0f}",
                f"{whole.cpu_seconds / half.cpu_seconds:.2f}",
                f"{whole.server_mebibytes:,.0f}",
                "" if whole.client_mebibytes is None else f"{whole.client_mebibytes:,.0f}",
            ]
        )
    header = ["Path", f"CPU at {TURNS // 2} turns, ms", f"At {TURNS}, ms", "Ratio", "Server, MiB", "Client, MiB"]
    return markdown_table(header, rows)


async def _targets(bench: Bench, episodes: list[Episode], batch_size: int) -> str:
    rows = []

    def add(what: str, result: float | None, limit: float, unit: str) -> None:
        assert result is not None
        rows.append([what, f"{result:,.1f} {unit}", f"under {limit:,} {unit}", "yes" if result < limit else "**no**"])
        say(f"{what}: {rows[-1][1]}")

    add("Sent to a trainer, for one rollout", await bench.bytes_sent(episodes) / 1e6, 4, "MB")
    trainer = await bench.read("trainer", episodes)
    add("Server's memory while a trainer reads", trainer.server_mebibytes, 64, "MiB")
    add("Server's memory while it sends JSON", (await bench.read("json-route", episodes)).server_mebibytes, 64, "MiB")
    add("Server's memory while it archives", (await bench.archive(episodes)).server_mebibytes, 64, "MiB")
    add("A trainer that takes two", trainer.client_mebibytes, 64, "MiB")
    add("A `jsonl` export of two", (await bench.read("export-jsonl", episodes)).client_mebibytes, 64, "MiB")
    meanwhile: dict[str, Callable[[list[float]], Awaitable[object]]] = {
        "nothing is read": bench.rest,
        "a trainer reads": partial(bench.read, "trainer", episodes, 32),
        "JSON is sent": partial(bench.read, "json-route", episodes, GROUP_SIZE),
        "transcripts are read": partial(bench.read, "transcript", episodes, GROUP_SIZE),
        "rollouts are archived": partial(bench.archive, episodes),
    }
    for what, measure in meanwhile.items():
        add(f"p99 of another job's calls while {what}", await p99_meanwhile(measure) * 1000, 50, "ms")
    batch = await bench.read("trainer", episodes, batch_size)
    add(f"A batch of {batch_size}, from `take_groups` to padded arrays", batch.seconds, 10, "s")
    add("The trainer's memory for that batch", batch.client_mebibytes, 2048, "MiB")
    add("The server's memory for that batch", batch.server_mebibytes, 64, "MiB")
    return markdown_table(["Measure", "Result", "Target", "Met"], rows)


async def _run(bench: Bench, options: argparse.Namespace) -> None:
    say("Recording")
    episodes = await bench.record(TURNS)
    if "targets" in options.parts:
        print(await _targets(bench, episodes, options.batch), end="\n\n", flush=True)
    if "paths" in options.parts:
        print(await _paths(bench, episodes, options.paths), end="\n\n", flush=True)
    print(f"A rollout of {TURNS} turns is stored in {sum(map(len, episodes[0])) / 1e6:.2f} MB. On {hardware()}.")


def main() -> None:
    installed = [name for name in _PATHS if "lance" not in name or find_spec("lance_context")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.episodes", description="See docs/benchmarks.md.")
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--paths", nargs="+", choices=_PATHS, default=installed, metavar="PATH", help=", ".join(_PATHS))
    add("--batch", type=positive(int), default=256, help="how many rollouts the large batch has")
    add("--seconds", type=positive(float), default=3, help="how long each read is repeated")
    options = parser.parse_args()
    if options.batch % GROUP_SIZE:
        parser.error(f"--batch must be a multiple of the groups' size, {GROUP_SIZE}")
    try:
        with model.running() as model_url, start_redis(None) as redis:
            asyncio.run(_run(Bench(redis, model_url, options.seconds), options))
    except (RollyardError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
