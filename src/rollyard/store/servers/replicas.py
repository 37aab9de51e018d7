"""Which server processes are alive. Saying so is also how each learns of weight updates and of roll calls."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from rollyard.schemas.errors import RollyardError
from rollyard.store.models.weights import Gate
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes, wait_and_clear
from rollyard.store.servers.arrivals import Arrivals
from rollyard.store.servers.lifespans import TERM_SECONDS, Lifespan

_SYNC = Script("servers/sync_replica")
_CALL_ROLL = Script("servers/call_roll")
_REPLICAS = keys.key(keys.REGISTRY_TAG, "replicas")
_SYNC_SECONDS = 1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.1


class Roll(NamedTuple):
    """What the replicas know that a call's own note does not say."""

    taken: int
    """When, by Redis's clock."""
    unrecorded: set[str]
    """Attempts with a call that has reached a replica, or been given up on, and that Redis has yet to hear of."""
    lifespans: list[Lifespan]


class Replicas:
    def __init__(self, link: Link, wakes: Wakes) -> None:
        self.own_id = secrets.token_hex(6)
        self.steady_since_ms = 0
        """Since when it has been in touch with Redis without a gap, by Redis's clock."""
        self.arrivals = Arrivals()
        self._joined_ms = 0
        self._synced_ms = 0
        self._fate = "serving"
        self._roll_call = 0
        self._roll_answer = "0"
        self._link = link
        self._news = wakes.subscribe(keys.REGISTRY_TAG, "weights", "roll_call")
        self.gate = Gate(on_drained=self._news.set)

    async def sync(self, term_seconds: int = TERM_SECONDS) -> None:
        sent_at, drained = time.monotonic(), self.gate.drained_updates()
        term = self.own_id, term_seconds * 1000, " ".join(drained)
        now, weights, roll_call = await self._link.run(
            _SYNC, keys.REGISTRY_TAG, *term, self._joined_ms, self._fate, self._roll_answer
        )
        self._joined_ms = self._joined_ms or now
        if now - self._synced_ms > 3000 * _SYNC_SECONDS:
            self.steady_since_ms = now
        self._synced_ms = now
        self.gate.refresh(weights, now, good_until=sent_at + 0.8 * term_seconds)
        if self.gate.drained_updates() != drained:
            self._news.set()
        if roll_call != self._roll_call:
            self._roll_call = roll_call
            self._roll_answer = " ".join([str(roll_call), *await self.arrivals.unrecorded()])
            self._news.set()

    async def sync_forever(self) -> None:
        while True:
            await wait_and_clear(self._news, _SYNC_SECONDS)
            with suppress(RollyardError):
                await self.sync()

    def stop_serving(self) -> None:
        """Its lifespan ends when it takes no more connections, though it goes on to finish the calls that it has."""
        self._fate = "stopped"
        self._news.set()

    async def leave(self) -> None:
        """So that nobody waits out this replica's term."""
        self.stop_serving()
        with suppress(RollyardError, TimeoutError):
            await asyncio.wait_for(self.sync(0), 1)

    async def call_roll(self) -> Roll:
        """Waits until every other replica has answered, or its term has run out."""
        unrecorded = await self.arrivals.unrecorded()
        number, pause = 0, _FIRST_PAUSE_SECONDS
        while True:
            now, number, replies, lifespans = await self._link.run(_CALL_ROLL, keys.REGISTRY_TAG, self.own_id, number)
            answers = {replica.decode(): answer.decode().split() for replica, answer in replies}
            if all(int(answer[0]) >= number for answer in answers.values()):
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        for answer in answers.values():
            unrecorded.update(answer[1:])
        alive = {self.own_id, *answers}
        pairs = zip(lifespans[::2], lifespans[1::2], strict=True)
        return Roll(now, unrecorded, [_lifespan(text.decode(), int(score), alive) for text, score in pairs])

    async def is_listed(self, replica: str) -> bool:
        """True for up to a term after a replica has died."""
        return replica == self.own_id or await self._link.call("ZSCORE", _REPLICAS, replica) is not None

    async def is_alive(self, replica: str) -> bool:
        """Waits until the replica has been heard from again, or its term has run out."""
        if replica == self.own_id:
            return True
        first = latest = await self._link.call("ZSCORE", _REPLICAS, replica)
        while latest is not None and latest == first:
            await asyncio.sleep(0.05)
            latest = await self._link.call("ZSCORE", _REPLICAS, replica)
        return latest is not None


def _lifespan(text: str, last_heard: int, alive: set[str]) -> Lifespan:
    replica, joined, fate = text.split()
    if fate == "stopped":
        return Lifespan(replica, int(joined), last_heard, "stopped")
    return Lifespan(replica, int(joined), last_heard, "serving" if replica in alive else "died")
