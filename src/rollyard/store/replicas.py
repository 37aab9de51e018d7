"""Which server processes are alive."""

import asyncio
import secrets
from contextlib import suppress

from rollyard.schemas.errors import RollyardError
from rollyard.store import keys
from rollyard.store.link import Link, Script

_SYNC = Script("sync_replica")
_REPLICAS = keys.key(keys.REGISTRY_TAG, "replicas")
_TERM_SECONDS = 5
_SYNC_SECONDS = 1


class Replicas:
    def __init__(self, link: Link) -> None:
        self.own_id = secrets.token_hex(6)
        self.joined_ms = 0
        """When this replica started, by Redis's clock."""
        self._link = link

    async def sync(self) -> None:
        now = await self._link.run(_SYNC, keys.REGISTRY_TAG, self.own_id, _TERM_SECONDS * 1000)
        self.joined_ms = self.joined_ms or now

    async def sync_forever(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            with suppress(RollyardError):
                await self.sync()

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
