"""The results, beside their targets, as Markdown."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks import peer
from benchmarks.harness import QUIET_SHARE, markdown_table

PEER = f"{peer.NAME}, a Job per rollout"
PEER_LOCAL = f"{peer.NAME}, local processes"
INDEXED_JOB = "Bare Indexed Job"
PROCESSES = "Bare processes"
FORKS = "Bare forks"
ISOLATED_FORKS = "Isolated forks"
PRELOAD = "Rollyard Process with preload"
SESSION_START = "Session if only its start took time (calculated)"
SESSION_WARM = "Warm Session"
SESSION_BUSY = "Warm Session if no core idled (calculated)"
OPENAI = "OpenAI agent"
OPENAI_PRELOAD = "OpenAI agent with preload"

# One of ours, what its rate is divided by, and the least that the ratio should be.
_RATE_TARGETS = [
    ("Rollyard Pod", PEER, 1),
    ("Rollyard Pod", INDEXED_JOB, 0.9),
    ("Rollyard Process", PEER, 6),
    ("Rollyard Process", PROCESSES, 0.75),
    (PRELOAD, PEER, 100),
    (OPENAI_PRELOAD, OPENAI, 15),
    ("Rollyard Session", PEER, 3000),
]
# Ratios that have no target, and show what bounds one.
_BOUNDS = [
    (FORKS, PEER),
    (ISOLATED_FORKS, PEER),
    (PRELOAD, ISOLATED_FORKS),
    (SESSION_START, PEER),
    (SESSION_WARM, PEER),
    (SESSION_BUSY, PEER),
]
_MAX_DELAY_MS = 20
_MAX_COST_GROWTH = 1.1


@dataclass
class Series:
    """One figure, once for each repeat."""

    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        spread = f" ({_figure(min(self.values))} to {_figure(max(self.values))})" if len(self.values) > 1 else ""
        return _figure(self.median) + spread


class Report:
    def __init__(self, scale: float) -> None:
        self._scale = scale
        self.busiest_start = 0.0
        self._sizes: dict[str, tuple[int, int | None]] = {}
        self._rates: dict[str, Series] = defaultdict(Series)
        self._delays: dict[str, Series] = defaultdict(Series)
        self._cpu: dict[str, Series] = defaultdict(Series)
        self._costs: dict[str, dict[int, Series]] = defaultdict(lambda: defaultdict(Series))

    def add_rate(self, who: str, count: int, at_once: int | None, seconds: float) -> None:
        self._sizes[who] = count, at_once
        self._rates[who].values.append(count / seconds)

    def add_delay(self, isolation: str, seconds: float) -> None:
        self._delays[isolation].values.append(seconds * 1e3)

    def add_cost(self, what: str, count: int, seconds: float) -> None:
        self._costs[what][count].values.append(seconds / count * 1e6)

    def add_cpu(self, count: int, seconds_by_part: dict[str, float]) -> None:
        for part, seconds in seconds_by_part.items():
            self._cpu[part].values.append(seconds / count * 1e3)

    def markdown(self) -> str:
        rates = [
            [who, f"{count:,}", str(at_once or "no limit"), str(self._rates[who])]
            for who, (count, at_once) in self._sizes.items()
        ]
        costs = [[what, f"{count:,}", str(by[count])] for what, by in self._costs.items() for count in by]
        tables = [
            (["Contender", "Rollouts", "At once", "Rollouts/s"], rates),
            (["Warm Session job", "Rollouts", "Microseconds per rollout"], costs),
            (["Measure", "Result", "Target", "Met"], self._targets()),
            (["Bound", "Result"], self._bounds()),
            ([PRELOAD, "CPU per rollout, ms"], [[part, str(spent)] for part, spent in self._cpu.items()]),
        ]
        blocks = [markdown_table(header, rows) for header, rows in tables if rows]
        if self._scale != 1:
            blocks.append(f"Sizes were scaled by {self._scale:g}. The targets are for full size.")
        if self.busiest_start > QUIET_SHARE:
            blocks.append(f"The machine was not quiet: a run began with {self.busiest_start:.0%} of its CPU in use.")
        return "\n\n".join(blocks)

    def _bounds(self) -> list[list[str]]:
        return [
            [f"{one} / {other}", _figure(self._rates[one].median / self._rates[other].median)]
            for one, other in _BOUNDS
            if one in self._rates and other in self._rates
        ]

    def _targets(self) -> list[list[str]]:
        rows = []
        for ours, other, least in _RATE_TARGETS:
            if ours in self._rates and other in self._rates:
                ratio = self._rates[ours].median / self._rates[other].median
                rows.append((f"{ours} / {other}", _figure(ratio), f"at least {least}", ratio >= least))
        for isolation, delay in self._delays.items():
            measure = f"Median ms from adding a task to its agent starting, {isolation}"
            rows.append((measure, str(delay), f"under {_MAX_DELAY_MS}", delay.median < _MAX_DELAY_MS))
        for what, by in self._costs.items():
            small = min(by)
            large = max(by)
            if small < large and by[small].median:
                growth = by[large].median / by[small].median
                measure = f"{what} per rollout, {large:,} / {small:,}"
                rows.append((measure, _figure(growth), f"at most {_MAX_COST_GROWTH}", growth <= _MAX_COST_GROWTH))
        return [[*cells, "yes" if met else "**no**"] for *cells, met in rows]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
