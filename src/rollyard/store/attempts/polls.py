"""Runners that wait for work. A change wakes only as many of them as it can give work to.

Those that could take the same attempts wait in one line. A change wakes the first, whose lease says how much more
there is, and each that is woken wakes up to two more. So a burst spreads in a few round trips, and a replica whose
work another has taken stops at once.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NamedTuple

from rollyard.schemas.base import Stage
from rollyard.schemas.runner import LeaseRequest
from rollyard.store.redis.wakes import Wakes
from rollyard.store.rollouts.stored import StoredRollout

_WOKEN_BY_EACH = 2
_ENDINGS_A_SECOND = 10


class Leased(NamedTuple):
    rollouts: list[StoredRollout]
    """Those whose attempts were started."""
    job_is_over: bool = False
    more: int = 0
    """At most how many more attempts could start."""


Lease = Callable[[], Awaitable[Leased | None]]
"""Tries once. Gives None if the runner has gone."""


class Polls:
    def __init__(self, wakes: Wakes) -> None:
        self._wakes = wakes
        self._lines: dict[tuple[str, ...], _Line] = {}

    async def wait_for_leases(self, job_id: str, stages: list[Stage], asked: LeaseRequest, lease: Lease) -> Leased:
        """Calls `lease` at once, and again at this runner's turns, until it gives something or the time is up."""
        if not asked.wait_seconds or not asked.limit or self._wakes.stopping:
            return await lease() or Leased([])
        name = (job_id, *stages)
        if name not in self._lines:
            self._lines[name] = _Line()
            self._lines[name].watcher = asyncio.create_task(self._watch(name))
        return await self._lines[name].poll(lease, asked.limit, _deadline(asked.wait_seconds))

    async def _watch(self, name: tuple[str, ...]) -> None:
        """Its rechecks also find what sends no message, such as the end of a backoff or a model's being registered."""
        line = self._lines[name]
        try:
            async with aclosing(self._wakes.on_change(name[0], "work", math.inf)) as changes:
                async for _ in changes:
                    if not line.polls:
                        break
                    line.notice_change()
        finally:
            del self._lines[name]
            line.close()


def _deadline(wait_seconds: float) -> float:
    """Long polls end in batches, so that they are renewed in batches, which share a pipeline to Redis."""
    deadline = time.monotonic() + wait_seconds
    return math.ceil(deadline * _ENDINGS_A_SECOND) / _ENDINGS_A_SECOND if wait_seconds > 1 else deadline


class _Line:
    watcher: asyncio.Task[None]

    def __init__(self) -> None:
        self.polls = 0
        # Each one's turn, and how many attempts it could take. A turn's result is False if it is to give up.
        self._asleep: OrderedDict[asyncio.Future[bool], int] = OrderedDict()
        self._places_awake = 0
        # There may be work that no lease which has begun since will find.
        self._needs_look = False
        self._is_closed = False

    def notice_change(self) -> None:
        self._needs_look = True
        self._wake(0)

    def close(self) -> None:
        self._is_closed = True
        for turn in list(self._asleep):
            self._give_up(turn)

    async def poll(self, lease: Lease, places: int, deadline: float) -> Leased:
        self.polls += 1
        self._places_awake += places
        try:
            while True:
                leased = await self._look(lease, places)
                if leased is None:
                    return Leased([])
                if leased.rollouts or leased.job_is_over or not await self._sleep(places, deadline):
                    return leased
        finally:
            self.polls -= 1

    async def _look(self, lease: Lease, places: int) -> Leased | None:
        self._needs_look = False
        leased = None
        try:
            leased = await lease()
            return leased
        finally:
            self._places_awake -= places
            # One that failed, or whose runner has gone, hands its turn on.
            more = 1 if leased is None else math.inf if leased.job_is_over else leased.more
            if more:
                self._needs_look = True
            self._wake(more)

    async def _sleep(self, places: int, deadline: float) -> bool:
        """Whether its turn came."""
        if self._is_closed or (seconds := deadline - time.monotonic()) <= 0:
            return False
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[bool] = loop.create_future()
        self._asleep[turn] = places
        # The job may have changed while this one, the only one in the line, was looking.
        self._wake(0)
        timer = loop.call_later(seconds, self._give_up, turn)
        try:
            return await turn
        except asyncio.CancelledError:
            self._asleep.pop(turn, None)
            if turn.done() and not turn.cancelled() and turn.result():
                self._places_awake -= places
                self.notice_change()
            raise
        finally:
            timer.cancel()

    def _give_up(self, turn: asyncio.Future[bool]) -> None:
        self._asleep.pop(turn, None)
        if not turn.done():
            turn.set_result(False)

    def _wake(self, attempts: float) -> None:
        """Wake runners for those of `attempts` that the ones awake have no places for."""
        wanted = max(attempts, 1) if self._needs_look else attempts
        woken = 0
        while self._asleep and self._places_awake < wanted and woken < _WOKEN_BY_EACH:
            turn, places = self._asleep.popitem(last=False)
            if not turn.cancelled():
                turn.set_result(True)
                self._places_awake += places
                woken += 1
