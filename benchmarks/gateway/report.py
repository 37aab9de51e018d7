"""The figures beside their targets, as Markdown."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks import peer
from benchmarks.gateway.parts import (
    ARRIVAL_SECONDS,
    CUT_OFF_SECONDS,
    IN_FLIGHT_CALLS,
    Cpu,
    Crowd,
    Growth,
    InFlight,
    size,
)
from benchmarks.harness import QUIET_SHARE, markdown_table

NAMES = {
    "rollyard": "Rollyard",
    "peer": peer.NAME,
    "floor": "Guarantees only",
    "bare": "Bare proxy",
    "direct": "No proxy",
}
_CPU_TARGETS = {
    "small": ("CPU per small call, 64 clients", 0.15),
    "large": ("CPU per call with 8,192 prompt ids and 512 logprobs", 0.2),
}
_MEDIAN_TARGET = 1.1
_MEMORY_TARGET = 1 / 50
_ADDED_TARGET = 0.05
_IN_FLIGHT_BYTES = 1 << 30

T = TypeVar("T")


@dataclass
class Report:
    scale: float
    cpu: dict[str, dict[str, Cpu]] = field(default_factory=dict)
    crowds: dict[str, Crowd] = field(default_factory=dict)
    growth: dict[str, Growth] = field(default_factory=dict)
    in_flight: dict[str, dict[str, InFlight]] = field(default_factory=dict)
    busiest_start: float = 0

    def markdown(self) -> str:
        rows = []
        notes = []
        for part, figures in self.cpu.items():
            rows += self._cpu_rows(part, figures)
        if self.crowds:
            rows += self._crowd_rows()
        if self.growth:
            rows += self._memory_rows()
        for part, by_contender in self.in_flight.items():
            rows += self._in_flight_rows(part, by_contender)
        if self.in_flight and (count := size("in-flight", self.scale).rollouts) < round(IN_FLIGHT_CALLS * self.scale):
            notes.append(f"The hard limit on open files (`ulimit -Hn`) left room for only {count:,} calls in flight.")
        for who, crowd in self.crowds.items():
            if crowd.cut_off:
                answered = f"{crowd.answered:,} calls answered"
                notes.append(f"{NAMES[who]}: the callers were cut off after {CUT_OFF_SECONDS} s, with {answered}.")
        if self.scale != 1:
            notes.append(f"Sizes were scaled by {self.scale:g}.")
        if self.busiest_start > QUIET_SHARE:
            notes.append(f"The machine was not quiet: a run began with {self.busiest_start:.0%} of the CPU in use.")
        return "\n\n".join([markdown_table(["Work", *NAMES.values(), "Ratio", "Target", "Met"], rows), *notes])

    def _cpu_rows(self, part: str, figures: dict[str, Cpu]) -> list[list[str]]:
        work, target = _CPU_TARGETS[part]
        totals = {who: cpu.total for who, cpu in figures.items()}
        redis = {who: cpu.redis for who, cpu in figures.items() if cpu.redis is not None}
        rows = [
            [work, *_cells(totals, _milliseconds), *self._ratio(totals, target)],
            ["The same: Redis's part", *_cells(redis, _milliseconds), "", "", ""],
        ]
        if peers := totals.get("peer"):
            rows.append(["The same: over the peer's", *_cells(totals, lambda s: f"{s / peers:.3f}"), "", "", ""])
        return rows

    def _crowd_rows(self) -> list[list[str]]:
        count = size("callers", self.scale).rollouts
        ours = self.crowds.get("rollyard")
        quick = ours and not ours.cut_off and ours.median_seconds is not None and ours.median_seconds < _MEDIAN_TARGET
        peak = [f"{count:,} callers: peak in flight upstream", *_cells(self.crowds, lambda c: f"{c.peak:,}")]
        median = [f"{count:,} callers: median once started", *_cells(self.crowds, _median)]
        return [
            [*peak, "", f"{count:,}", self._verdict(ours.peak == count) if ours else ""],
            [*median, "", f"under {_MEDIAN_TARGET} s", self._verdict(bool(quick)) if ours else ""],
        ]

    def _in_flight_rows(self, part: str, figures: dict[str, InFlight]) -> list[list[str]]:
        count = size(part, self.scale).rollouts
        seconds = ARRIVAL_SECONDS[part]
        work = f"{count:,} calls of 30 s, arriving {f'over {seconds} s' if seconds else 'together'}"
        ours = figures.get("rollyard")
        peak = [f"{work}: peak in flight upstream", *_cells(figures, lambda f: f"{f.peak:,}")]
        median = ["The same: added at the median", *_cells(figures, lambda f: f"{f.median_added * 1000:,.1f} ms")]
        p99 = ["The same: added at p99", *_cells(figures, lambda f: f"{f.p99_added * 1000:,.1f} ms")]
        resident = {who: f.resident_bytes for who, f in figures.items() if f.resident_bytes}
        memory = ["The same: peak resident memory", *_cells(resident, lambda used: f"{used >> 20:,} MiB")]
        quick = self._verdict(ours.median_added < _ADDED_TARGET) if ours else ""
        return [
            [*peak, "", f"{count:,}", self._verdict(ours.peak == count) if ours else ""],
            [*median, "", "under 50 ms", quick] if seconds else [*median, "", "", ""],
            [*p99, "", "", ""],
            [*memory, "", "under 1 GiB", self._verdict(resident["rollyard"] < _IN_FLIGHT_BYTES) if ours else ""],
        ]

    def _memory_rows(self) -> list[list[str]]:
        resident = {who: growth.resident_bytes for who, growth in self.growth.items()}
        used = {who: growth.redis_bytes for who, growth in self.growth.items() if growth.redis_bytes is not None}
        work = f"Resident memory per rollout, over {size('memory', self.scale).rollouts:,}"
        return [
            [work, *_cells(resident, _kibibytes), *self._ratio(resident, _MEMORY_TARGET)],
            ["Redis's `used_memory` per rollout", *_cells(used, _kibibytes), "", "", ""],
        ]

    def _ratio(self, figures: Mapping[str, float], target: float) -> list[str]:
        wanted = f"at most {target:.3g}"
        if "rollyard" not in figures or figures.get("peer", 0) <= 0:
            return ["", wanted, ""]
        ratio = figures["rollyard"] / figures["peer"]
        return [f"{ratio:.3f}", wanted, self._verdict(ratio <= target)]

    def _verdict(self, met: bool) -> str:
        if self.scale < 1:
            return "too small to say"
        return "yes" if met else "**no**"


def _cells(figures: Mapping[str, T], show: Callable[[T], str]) -> list[str]:
    return [show(figures[who]) if who in figures else "" for who in NAMES]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.2f} ms"


def _kibibytes(count: float) -> str:
    return f"{count / 1024:,.0f} KiB"


def _median(crowd: Crowd) -> str:
    if crowd.median_seconds is None:
        return "never started"
    seconds = f"{crowd.median_seconds:.3f} s"
    return f"at least {seconds}" if crowd.cut_off else seconds
