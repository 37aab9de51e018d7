"""Finds out who is blocking the event loop, and for how long."""

import asyncio
import time
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

TICK_SECONDS = 0.05
_WINDOW_SECONDS = 5


class Stalls:
    """`tick` is to be called every TICK_SECONDS, from another thread than the loop's."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.owners: WeakKeyDictionary[asyncio.Task[Any], str] = WeakKeyDictionary()
        """Each task's attempt. A task inherits that of the one which made it."""
        self.current_seconds = 0.0
        self._past_seconds = 0.0
        self._recent: deque[float] = deque(maxlen=round(_WINDOW_SECONDS / TICK_SECONDS))
        self._loop = loop
        self._ticked_at = time.monotonic()
        self._answered = True
        loop.set_task_factory(self._make_task)

    @property
    def total_seconds(self) -> float:
        return self._past_seconds + self._overslept(time.monotonic())

    @property
    def recent_seconds(self) -> float:
        """A timer runs out over several short stalls as well as over one long one."""
        return max(self.current_seconds, sum(self._recent))

    def tick(self) -> tuple[str | None, float]:
        """For how long the loop has been blocked since the last tick, and by which attempt, if that is known."""
        now = time.monotonic()
        if self._answered:
            seconds, self.current_seconds = self._overslept(now), 0
            self._answered = False
            self._loop.call_soon_threadsafe(self._answer)
        else:
            seconds = now - self._ticked_at
            self.current_seconds += seconds
        self._past_seconds += seconds
        self._recent.append(seconds)
        self._ticked_at = now
        return self._owner(), seconds

    def _overslept(self, now: float) -> float:
        # Native code that keeps the GIL stops the ticks too.
        return max(0, now - self._ticked_at - 4 * TICK_SECONDS)

    def _answer(self) -> None:
        self._answered = True

    def _owner(self) -> str | None:
        task = asyncio.current_task(self._loop)
        return self.owners.get(task) if task else None

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if owner := self._owner():
            self.owners[task] = owner
        return task
