"""Pacing for level-triggered loops."""

import asyncio
import time
from contextlib import suppress


class Wakeup(asyncio.Event):
    async def sleep(self, at_most: float | None) -> None:
        """Until it is set, which counts even if that happened since the last sleep."""
        with suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                await self.wait()
        self.clear()


class Every:
    """`due()` is true at once, and then once in each period."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = 0.0

    def due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + self._seconds
        return True
