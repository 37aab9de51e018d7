"""Small model calls to a model that answers at once, through one worker and through two."""

import statistics
import time
from collections import Counter
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gateway import load, model
from benchmarks.gateway.contenders import _Rollyard
from benchmarks.gateway.workload import MODEL
from benchmarks.harness import markdown_table, say
from benchmarks.scale.rig import KEY, Rig, expect, start_redis, start_server
from rollyard import AsyncRolloutStore, Model

_CPU, _CALLS = "process_cpu_seconds_total", "rollyard_model_call_seconds_count"


class _Round(NamedTuple):
    server_micros: float
    redis_micros: float
    calls_per_second: float
    largest_share: float


async def measure(callers: int, calls_each: int, rounds: int) -> str:
    found: dict[int, list[_Round]] = {1: [], 2: []}
    with model.running() as model_url:
        for number in range(rounds):
            for workers, results in found.items():
                results.append(await _run(model_url, workers, callers, calls_each))
                say(f"round {number + 1}, {workers} workers: {results[-1]}")
    one, two = (_Round(*map(statistics.median, zip(*results, strict=True))) for results in found.values())

    def row(name: str, first: float, second: float) -> list[str]:
        return [name, f"{first:,.0f}", f"{second:,.0f}", f"{second / first:.2f}"]

    shares = [f"{max(each.largest_share for each in results):.0%}" for results in found.values()]
    rows = [
        row("CPU for each call, µs", one.server_micros + one.redis_micros, two.server_micros + two.redis_micros),
        row("The server's part", one.server_micros, two.server_micros),
        row("Redis's part", one.redis_micros, two.redis_micros),
        row("Calls a second", one.calls_per_second, two.calls_per_second),
        ["The busiest worker's share of the calls, at worst", *shares, ""],
    ]
    return markdown_table([f"{callers} callers", "One worker", "Two workers", "Ratio"], rows)


async def _run(model_url: str, workers: int, count: int, calls_each: int) -> _Round:
    with start_redis(None) as redis, start_server(redis, ROLLYARD_WORKERS=str(workers)) as rig:
        async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
            await store.add_model(Model(name=MODEL, endpoints=[f"{model_url}/v1"]))
            proxy = _Rollyard(store, rig.redis, rig.pids)
            await load.drive(load.plan("small", await proxy.begin(count), 2), count)
            await proxy.finish()

            callers = load.plan("small", await proxy.begin(count), calls_each)
            before, redis_before = await _counters(rig), rig.cpu_seconds()[1]
            started = time.monotonic()
            await load.drive(callers, count)
            seconds = time.monotonic() - started
            added, redis_seconds = await _counters(rig) - before, rig.cpu_seconds()[1] - redis_before
            await proxy.finish()
            await load.check(proxy, callers)

    total = count * calls_each
    calls = [value for (name, _), value in added.items() if name == _CALLS]
    expect((len(calls), sum(calls)), (workers, total), "the count of workers and of calls in /metrics")
    server_seconds = sum(value for (name, _), value in added.items() if name == _CPU)
    return _Round(1e6 * server_seconds / total, 1e6 * redis_seconds / total, total / seconds, max(calls) / total)


async def _counters(rig: Rig) -> Counter[tuple[str, str]]:
    """By name and worker."""
    async with aiohttp.request("GET", f"{rig.url}/metrics", raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    samples = [sample for family in families for sample in family.samples if sample.name in (_CPU, _CALLS)]
    return Counter({(sample.name, sample.labels.get("worker", "")): sample.value for sample in samples})
