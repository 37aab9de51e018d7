"""The measurements. Each is given a server that has just started."""

import os
import re
import resource
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.gateway import contenders, load
from benchmarks.gateway.contenders import Proxy
from benchmarks.gateway.workload import SHAPES

CUT_OFF_SECONDS = 20
IN_FLIGHT_CALLS = 10_000
ARRIVAL_SECONDS = {"in-flight": 25, "burst": 0}
_OTHER_FILES = 50


class Size(NamedTuple):
    rollouts: int
    at_once: int
    conversations_each: int
    warm_up_each: int = 1


class Cpu(NamedTuple):
    """Seconds per call."""

    total: float
    redis: float | None


class Crowd(NamedTuple):
    peak: int
    median_seconds: float | None
    """Of the calls after each caller's first; null if there were none."""
    answered: int
    cut_off: bool


class InFlight(NamedTuple):
    peak: int
    median_added: float
    p99_added: float
    """Seconds more than the model took."""
    resident_bytes: int | None
    """The server's peak and Redis's."""


class Growth(NamedTuple):
    resident_bytes: float
    redis_bytes: float | None


def size(part: str, scale: float) -> Size:
    def scaled(count: int) -> int:
        return max(1, round(count * scale))

    if part in ARRIVAL_SECONDS:
        # A proxy holds two sockets for each call.
        most = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _OTHER_FILES) // 2
        count = min(max(2, scaled(IN_FLIGHT_CALLS)), most)
        return Size(count, count, 1)
    return {
        "small": Size(64, 64, scaled(50), scaled(8)),
        "large": Size(64, 64, scaled(10), scaled(2)),
        "callers": Size(scaled(1000), scaled(1000), 6),
        "memory": Size(scaled(200), min(10, scaled(200)), 1),
    }[part]


async def rollouts(proxy: Proxy, part: str, size: Size) -> list[load.Caller]:
    callers = load.plan(part, await proxy.begin(size.rollouts), size.conversations_each)
    await load.drive(callers, size.at_once)
    await proxy.finish()
    return callers


async def _warm_up(proxy: Proxy, part: str, size: Size) -> None:
    at_once = min(size.at_once, 64)
    await rollouts(proxy, part, Size(at_once, at_once, size.warm_up_each))


async def cpu(proxy: Proxy, part: str, size: Size) -> Cpu:
    await _warm_up(proxy, part, size)
    callers = load.plan(part, await proxy.begin(size.rollouts), size.conversations_each)
    before = [_cpu_seconds([pid]) for pid in proxy.pids]
    await load.drive(callers, size.at_once)
    spent = [_cpu_seconds([pid]) - earlier for pid, earlier in zip(proxy.pids, before, strict=True)]
    await proxy.finish()
    await load.check(proxy, callers)
    calls = sum(len(caller.seconds) for caller in callers)
    return Cpu(sum(spent) / calls, spent[1] / calls if len(spent) > 1 else None)


async def crowd(proxy: Proxy | None, model_url: str, size: Size) -> Crowd:
    if proxy:
        await _warm_up(proxy, "callers", size)
    attempts = await proxy.begin(size.rollouts) if proxy else contenders.direct(model_url, size.rollouts)
    callers = load.plan("callers", attempts, size.conversations_each)
    await _take_peak(model_url)
    await load.drive(callers, size.at_once, CUT_OFF_SECONDS)
    peak = await _take_peak(model_url)
    if proxy:
        await proxy.finish()
        await load.check(proxy, callers)
    # Leaving out the calls that were cut off would leave out the slowest.
    abandoned = [caller.abandoned_after for caller in callers if caller.seconds and caller.abandoned_after is not None]
    later = [seconds for caller in callers for seconds in caller.seconds[1:]] + abandoned
    answered = sum(len(caller.seconds) for caller in callers)
    cut_off = answered < sum(len(caller.calls) for caller in callers)
    return Crowd(peak, statistics.median(later) if later else None, answered, cut_off)


async def in_flight(proxy: Proxy | None, model_url: str, part: str, size: Size) -> InFlight:
    """Each caller opens a connection and makes one slow call."""
    if proxy:
        await _warm_up(proxy, "small", Size(8, 8, 1, 8))
    attempts = await proxy.begin(size.rollouts) if proxy else contenders.direct(model_url, size.rollouts)
    callers = load.plan("slow", attempts, 1)
    for position, caller in enumerate(callers):
        # The first second is for the benchmark to start its tasks.
        caller.starts_after = 1 + ARRIVAL_SECONDS[part] * position / len(callers)
    await _take_peak(model_url)
    await load.drive(callers, size.at_once)
    peak = await _take_peak(model_url)
    resident = _peak_resident_bytes(proxy.pids) if proxy else None
    if proxy:
        await proxy.finish()
        await load.check(proxy, callers)
    added = sorted(caller.seconds[0] - SHAPES["slow"].model_seconds for caller in callers)
    return InFlight(peak, statistics.median(added), added[len(added) * 99 // 100], resident)


async def memory(proxy: Proxy, size: Size) -> Growth:
    """Bytes per finished rollout."""
    await _warm_up(proxy, "memory", size)
    resident = _resident_bytes(proxy.pids)
    used = proxy.redis_bytes()
    callers = load.plan("memory", await proxy.begin(size.rollouts), size.conversations_each)
    # Were they all ended at the last, what is kept only for live attempts would be counted for every rollout.
    for start in range(0, size.rollouts, size.at_once):
        wave = slice(start, start + size.at_once)
        await load.drive(callers[wave], size.at_once)
        await proxy.finish(wave)
    grown = _resident_bytes(proxy.pids) - resident
    now_used = proxy.redis_bytes()
    await load.check(proxy, callers)
    return Growth(grown / size.rollouts, (now_used - used) / size.rollouts if used and now_used else None)


async def keep_up(proxy: Proxy, part: str, size: Size, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        await rollouts(proxy, "slow" if part in ARRIVAL_SECONDS else part, size)


async def _take_peak(model_url: str) -> int:
    async with aiohttp.request("GET", f"{model_url}/peak") as reply:
        return int(await reply.json())


def _cpu_seconds(pids: Sequence[int]) -> float:
    """User and system time of every thread, and of ended children, such as Redis's rewrite of its log."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15] for pid in pids)
    return sum(int(ticks) for times in fields for ticks in times) / os.sysconf("SC_CLK_TCK")


def _peak_resident_bytes(pids: Sequence[int]) -> int:
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", statuses))) * 1024


def _resident_bytes(pids: Sequence[int]) -> int:
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * os.sysconf("SC_PAGE_SIZE")
