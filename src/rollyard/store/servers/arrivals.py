"""What has reached this replica about an attempt's model calls, and is not in Redis yet."""

import asyncio
import select
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_ACCEPT_SECONDS = 1
_TICK_SECONDS = 0.1
_STALL_SECONDS = 0.2
# From a connection's being accepted to the first step of its request, with as many again to spare.
_LOOP_TURNS = 8


class Arrivals:
    """After a stall, an agent's report can overtake the call that it gave up on. This shows the judge that call."""

    def __init__(self) -> None:
        self.listener: socket.socket | None = None
        self._unrecorded: Counter[str] = Counter()
        self._ticked_at = self._stall_started_at = self._stall_ended_at = time.monotonic()

    async def watch_for_stalls(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_TICK_SECONDS)

    def earliest_arrival(self) -> float:
        """Since when a request that is read now may have been waiting, by `time.monotonic`."""
        now = self._tick()
        return self._stall_started_at if now < self._stall_ended_at + _ACCEPT_SECONDS else now

    @contextmanager
    def recording(self, attempt_id: str) -> Iterator[None]:
        self._unrecorded[attempt_id] += 1
        try:
            yield
        finally:
            self._unrecorded[attempt_id] -= 1
            if not self._unrecorded[attempt_id]:
                del self._unrecorded[attempt_id]

    async def unrecorded(self) -> set[str]:
        """The attempts that Redis does not know all about, counting requests that the kernel still holds."""
        deadline = time.monotonic() + _ACCEPT_SECONDS
        while self._connections_are_waiting() and time.monotonic() < deadline:
            await asyncio.sleep(0)
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        return set(self._unrecorded)

    def _tick(self) -> float:
        now = time.monotonic()
        if now - self._ticked_at > _STALL_SECONDS:
            self._stall_started_at, self._stall_ended_at = self._ticked_at, now
        self._ticked_at = now
        return now

    def _connections_are_waiting(self) -> bool:
        if self.listener is None or self.listener.fileno() < 0:
            return False
        readable = select.poll()
        readable.register(self.listener, select.POLLIN)
        return bool(readable.poll(0))
