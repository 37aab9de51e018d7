"""A running job's progress, on stderr: a bar on a terminal, and an occasional plain line elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rollyard.cli.output import note
from rollyard.cli.summary import cause, duration_text, reward_text
from rollyard.schemas.jobs import Job

_LINE_SECONDS = 10
_NOTICES_SHOWN = 5
_RATE_SECONDS = 60


class Pace:
    """The rate over the last minute."""

    def __init__(self) -> None:
        self._looks: deque[tuple[float, int]] = deque()

    def text(self, now: float, finished: int, total: int) -> str:
        self._looks.append((now, finished))
        while self._looks[0][0] < now - _RATE_SECONDS:
            self._looks.popleft()
        then, before = self._looks[0]
        if finished <= before or now <= then:
            return ""
        rate = (finished - before) / (now - then)
        decimals = 1 if rate >= 1 else 2
        return f", {rate:,.{decimals}f}/s, {duration_text((total - finished) / rate)} left"


@contextmanager
def progress(name: str, expected: int = 0) -> Iterator[Callable[[Job], None]]:
    """Yields the function to call with each new look at the job. `expected` is an open job's total to come."""
    console = Console(stderr=True)
    drawn = sys.stderr.isatty() and console.is_interactive
    columns = TextColumn(name), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    noticed: set[str] = set()
    pace = Pace()
    next_line = time.monotonic() + _LINE_SECONDS

    def update(job: Job) -> None:
        nonlocal next_line
        counts = job.counts
        total = counts.total if job.closed else max(counts.total, expected)
        status = f"{counts.running} running, {counts.failed} failed, mean reward {reward_text(job.mean_reward)}"
        status += pace.text(time.monotonic(), counts.finished, total)
        bar.update(row, completed=counts.finished, total=total, description=status)
        if not drawn and time.monotonic() >= next_line:
            next_line = time.monotonic() + _LINE_SECONDS
            note(f"{name}: {counts.finished}/{total} done, {status}")
        error = job.last_error and f"An attempt failed ({job.last_error.kind}): {cause(job.last_error)}"
        for notice in (job.message, error):
            if notice and notice not in noticed and len(noticed) < _NOTICES_SHOWN and not job.finished:
                noticed.add(notice)
                note(notice)

    with Progress(*columns, console=console, disable=not drawn, transient=True, refresh_per_second=4) as bar:
        row = bar.add_task("", total=None)
        yield update
