"""Measure what a recorded model call costs, and print the results as Markdown. See docs/benchmarks.md."""

import argparse
import asyncio
import gc
import math
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

import uvloop

from benchmarks.gateway import contenders, model, parts, stages
from benchmarks.gateway.report import NAMES, Report
from benchmarks.gateway.workload import stream
from benchmarks.harness import hardware, positive, run, run_benchmark, say, settle

_CONTENDERS = {
    "small": ("rollyard", "peer", "floor", "bare"),
    "large": ("rollyard", "peer", "floor", "bare"),
    "callers": ("rollyard", "peer", "floor", "bare", "direct"),
    "memory": ("rollyard", "peer"),
    # The peer sends on only 100 calls at a time, so it would need 50 minutes for each of these.
    "in-flight": ("rollyard", "bare", "direct"),
    "burst": ("rollyard", "bare", "direct"),
}
PARTS = tuple(_CONTENDERS)
_PROXIES: dict[str, Callable[[str], AbstractAsyncContextManager[contenders.Proxy | None]]] = {
    "rollyard": contenders.rollyard,
    "peer": contenders.lightning,
    "floor": contenders.guarantees_only,
    "bare": contenders.bare,
    "direct": lambda _: nullcontext(),
}


async def _measure(report: Report, part: str, who: str, model_url: str) -> None:
    size = parts.size(part, report.scale)
    async with _PROXIES[who](model_url) as proxy:
        if part == "callers":
            report.crowds[who] = await parts.crowd(proxy, model_url, size)
        elif part in parts.ARRIVAL_SECONDS:
            figures = await parts.in_flight(proxy, model_url, part, size)
            report.in_flight.setdefault(part, {})[who] = figures
        elif part == "memory":
            assert proxy
            report.growth[who] = await parts.memory(proxy, size)
        else:
            assert proxy
            report.cpu.setdefault(part, {})[who] = await parts.cpu(proxy, part, size)


async def _compare(options: argparse.Namespace, model_url: str) -> None:
    report = Report(options.scale)
    commit = run("git", "describe", "--always", "--dirty").strip()
    try:
        for part in options.parts:
            for who in options.contenders:
                if who in _CONTENDERS[part]:
                    report.busiest_start = max(report.busiest_start, settle(options.settle))
                    say(f"{part}: {NAMES[who]} ...")
                    await _measure(report, part, who, model_url)
    finally:
        print(f"{report.markdown()}\n\nCommit {commit}, on {hardware()}.", flush=True)


async def _load_for_profiler(options: argparse.Namespace, model_url: str) -> None:
    for part in options.parts:
        async with contenders.rollyard(model_url) as proxy:
            say(f"Keeping up the `{part}` load for at least {options.profile:g} s. The server's pid:")
            print(proxy.pids[0], flush=True)
            load = parts.keep_up(proxy, part, parts.size(part, options.scale), options.profile)
            if options.py_spy:
                sampling = asyncio.to_thread(stages.table, options.py_spy, proxy.pids[0], math.ceil(options.profile))
                table, _ = await asyncio.gather(sampling, load)
                print(f"\n{table}\n", flush=True)
            else:
                await load


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gateway", description=__doc__)
    add = parser.add_argument
    number = positive(float)
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    add("--contenders", nargs="+", choices=NAMES, default=list(NAMES), metavar="WHO", help=", ".join(NAMES))
    add("--scale", type=number, default=1, help="multiply the numbers of calls, callers and rollouts by this")
    add("--settle", type=number, default=3, metavar="SECONDS", help="longest wait for a quiet machine before a run")
    add("--profile", type=number, metavar="SECONDS", help="only print our server's pid and keep each part's load up")
    add("--py-spy", metavar="PROGRAM", help="with --profile: sample the server, and print its CPU by stage")
    options = parser.parse_args()
    if options.py_spy and not options.profile:
        parser.error("--py-spy needs --profile")
    if not any(who in _CONTENDERS[part] for part in options.parts for who in options.contenders):
        parser.error("none of these contenders runs in any of these parts")
    return options


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each caller holds a socket in every process, and the servers inherit this limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stream()
    gc.freeze()
    gc.set_threshold(1_000_000)
    with model.running() as model_url:
        uvloop.run((_load_for_profiler if options.profile else _compare)(options, model_url))


if __name__ == "__main__":
    run_benchmark(main)
