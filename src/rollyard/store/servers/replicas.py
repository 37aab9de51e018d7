"""Which processes with a gateway are alive. Saying so is also how each learns of weight updates and of roll calls."""

import asyncio
import time
from contextlib import suppress

from rollyard.schemas.errors import RollyardError
from rollyard.store.models.weights import Gate
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes, wait_and_clear
from rollyard.store.servers.arrivals import Arrivals
from rollyard.store.servers.lifespans import TERM_SECONDS, Address
from rollyard.store.servers.roles import Identity
from rollyard.store.servers.roll_calls import Roll, RollCalls

_SYNC = Script("servers/sync_replica")
_PING = Script("servers/ping_replica")
_REPLICAS = keys.key(keys.REGISTRY_TAG, "replicas")
_SYNC_SECONDS = 1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.1


class Replicas:
    def __init__(self, link: Link, wakes: Wakes, identity: Identity) -> None:
        self.own_id = identity.replica_id
        self.steady_since_ms = 0
        """Since when it has been in touch with Redis without a gap, by Redis's clock."""
        self.include_first_release = False
        """True during an upgrade, while a server that can read only format 1 may be alive."""
        self.arrivals = Arrivals()
        self._link = link
        self._replaces = identity.replaces or ""
        address: Address = "api" if "api" in identity.roles else "gateway"
        self._where = f"{address} {identity.place}" if identity.place else address
        self._roll_calls = RollCalls(link, wakes, identity, self.arrivals)
        self._joined_ms = 0
        self._synced_ms = 0
        if "gateway" in identity.roles:
            self._fate, self._term_seconds = "serving", TERM_SECONDS
            self._news = wakes.subscribe(keys.REGISTRY_TAG, "weights", "roll_call", "joined", f"ping.{self.own_id}")
        else:
            # It holds no model calls, so it is never listed, and nobody waits for it.
            self._fate, self._term_seconds = "stopped", 0
            self._news = asyncio.Event()
        self.gate = Gate(on_drained=self._news.set)

    async def sync(self) -> None:
        answer = await self._roll_calls.answer()
        sent_at, drained = time.monotonic(), self.gate.drained_updates()
        term = self.own_id, self._term_seconds * 1000, " ".join(drained)
        lifespan = self._joined_ms, self._where, self._fate
        now, weights, older = await self._link.run(_SYNC, keys.REGISTRY_TAG, *term, *lifespan, answer, self._replaces)
        self.include_first_release = bool(older)
        self._joined_ms = self._joined_ms or now
        if now - self._synced_ms > 3000 * _SYNC_SECONDS:
            self.steady_since_ms = now
        self._synced_ms = now
        self.gate.refresh(weights, now, good_until=sent_at + 0.8 * self._term_seconds)
        if self.gate.drained_updates() != drained:
            self._news.set()

    async def sync_forever(self) -> None:
        while True:
            with suppress(RollyardError):
                await self.sync()
            await wait_and_clear(self._news, _SYNC_SECONDS)

    def stop_serving(self) -> None:
        """Its lifespan ends when it takes no more connections, though it goes on to finish the calls that it has."""
        self._fate = "stopped"
        self._news.set()

    async def leave(self) -> None:
        """So that nobody waits out this replica's term."""
        self.stop_serving()
        self._term_seconds = 0
        await self.sync()

    async def call_roll(self) -> Roll:
        """Waits until every other replica has answered, or its term has run out."""
        return await self._roll_calls.call()

    async def is_listed(self, replica: str) -> bool:
        """True for up to a term after a replica has died."""
        return replica == self.own_id or await self._link.call("ZSCORE", _REPLICAS, replica) is not None

    async def is_alive(self, replica: str) -> bool:
        """Waits until the replica has been heard from again, or its term has run out."""
        if replica == self.own_id:
            return True
        first = latest = await self._link.run(_PING, keys.REGISTRY_TAG, replica)
        pause = _FIRST_PAUSE_SECONDS
        while latest is not None and latest == first:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            latest = await self._link.run(_PING, keys.REGISTRY_TAG, replica)
        return latest is not None
