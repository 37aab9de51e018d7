"""Which server processes are alive. Saying so is also how each learns of weight updates."""

import asyncio
import secrets
import time
from contextlib import suppress

from rollyard.schemas.errors import RollyardError
from rollyard.store.models.weights import Gate
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes, wait_and_clear

_SYNC = Script("servers/sync_replica")
_REPLICAS = keys.key(keys.REGISTRY_TAG, "replicas")
_TERM_SECONDS = 5
_SYNC_SECONDS = 1


class Replicas:
    def __init__(self, link: Link, wakes: Wakes) -> None:
        self.own_id = secrets.token_hex(6)
        self.joined_ms = 0
        """When this replica started, by Redis's clock."""
        self.steady_since_ms = 0
        """Since when it has been in touch with Redis without a gap."""
        self._synced_ms = 0
        self._link = link
        self._news = wakes.subscribe(keys.REGISTRY_TAG, "weights")
        self.gate = Gate(on_drained=self._news.set)

    async def sync(self, term_seconds: int = _TERM_SECONDS) -> None:
        sent_at, drained = time.monotonic(), self.gate.drained_updates()
        now, weights = await self._link.run(
            _SYNC, keys.REGISTRY_TAG, self.own_id, term_seconds * 1000, " ".join(drained)
        )
        self.joined_ms = self.joined_ms or now
        if now - self._synced_ms > 3000 * _SYNC_SECONDS:
            self.steady_since_ms = now
        self._synced_ms = now
        self.gate.refresh(weights, now, good_until=sent_at + 0.8 * term_seconds)
        if self.gate.drained_updates() != drained:
            self._news.set()

    async def sync_forever(self) -> None:
        while True:
            await wait_and_clear(self._news, _SYNC_SECONDS)
            with suppress(RollyardError):
                await self.sync()

    async def leave(self) -> None:
        """So that nobody waits out this replica's term."""
        with suppress(RollyardError, TimeoutError):
            await asyncio.wait_for(self.sync(0), 1)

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
