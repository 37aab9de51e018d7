"""Long polls. One subscription per server process wakes them all."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress

from redis.asyncio.client import PubSub
from redis.exceptions import RedisClusterException, RedisError

from rollyard.schemas.errors import RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link

# A message can be lost, and the end of a backoff sends none, so waiters also look for themselves.
_RECHECK_SECONDS = 0.5
_PING_SECONDS, _SILENCE_SECONDS = 1, 5


async def wait_and_clear(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    await event.wait()
    timer.cancel()
    event.clear()


class Wakes:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiters: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self.stopping = False

    async def listen(self) -> None:
        while True:
            with suppress(RedisError, RedisClusterException, RollyardError, OSError):
                async with await self._link.subscription() as subscription:
                    await subscription.subscribe(keys.WAKE_CHANNEL)
                    await self._relay(subscription)
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _relay(self, subscription: PubSub) -> None:
        """Until the node has been replaced, or has fallen silent without closing the connection."""
        resets, heard_at = self._link.resets, time.monotonic()
        while resets == self._link.resets and time.monotonic() - heard_at < _SILENCE_SECONDS:
            if not (message := await subscription.get_message(timeout=_PING_SECONDS)):
                await subscription.ping()
                message = await subscription.get_message(timeout=_PING_SECONDS)
            if message:
                heard_at = time.monotonic()
            if message and message["type"] == "message":
                for waiter in self._waiters.get(message["data"].decode(), ()):
                    waiter.set()

    def subscribe(self, tag: str, *topics: str) -> asyncio.Event:
        """An event that is set at each of the topics' messages, for the life of the process."""
        event = asyncio.Event()
        for topic in topics:
            self._waiters[f"{tag}:{topic}"].add(event)
        return event

    def stop(self) -> None:
        """End every long poll, so that a server that is shutting down need not wait for them."""
        self.stopping = True
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.set()

    async def on_change(self, tag: str, topic: str, seconds: float) -> AsyncGenerator[None, None]:
        """Yields at once, then whenever the topic may have changed, until the time is up."""
        name, woken, deadline = f"{tag}:{topic}", asyncio.Event(), time.monotonic() + seconds
        self._waiters[name].add(woken)
        try:
            yield
            while (left := deadline - time.monotonic()) > 0 and not self.stopping:
                await wait_and_clear(woken, min(left, _RECHECK_SECONDS))
                yield
        finally:
            self._waiters[name].discard(woken)
            if not self._waiters[name]:
                del self._waiters[name]
