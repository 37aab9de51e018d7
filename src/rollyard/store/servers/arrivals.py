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
# The event loop accepts at least one connection in a turn, and no more than this many can be waiting.
_MOST_WAITING = 4096
# From a connection's being accepted to the first step of its request, with as many again to spare.
_LOOP_TURNS = 8


class Arrivals:
    """After a stall, an agent's report can overtake the call that it gave up on. This shows the judge that call."""

    def __init__(self) -> None:
        self.listener: socket.socket | None = None
        self._unrecorded: Counter[str] = Counter()
        self.caught_up_at = time.monotonic()
        """Every request that had come by then has begun. So one that begins now has waited since then, at most."""

    async def keep_catching_up(self) -> None:
        while True:
            began_at = time.monotonic()
            for _ in range(_MOST_WAITING):
                if not self._connections_are_waiting():
                    break
                await asyncio.sleep(0)
            await _let_accepted_requests_begin()
            self.caught_up_at = began_at
            await asyncio.sleep(_TICK_SECONDS)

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
        await _let_accepted_requests_begin()
        return set(self._unrecorded)

    def _connections_are_waiting(self) -> bool:
        if self.listener is None or self.listener.fileno() < 0:
            return False
        readable = select.poll()
        readable.register(self.listener, select.POLLIN)
        return bool(readable.poll(0))


async def _let_accepted_requests_begin() -> None:
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)
