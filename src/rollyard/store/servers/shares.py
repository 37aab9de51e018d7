"""Which process does a job's upkeep. Those that can do it check in, and each works out the same shares from the list.

This only saves work. Every step of upkeep is safe to take twice, as happens for a moment when the list changes.
"""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from rollyard.schemas.errors import RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes, wait_and_clear

Duty = Literal["api", "upkeep", "archive"]

_CHECK_IN = Script("servers/check_in")
_CHECK_INS_PER_TERM = 3


class Shares:
    def __init__(
        self,
        link: Link,
        wakes: Wakes,
        own_id: str,
        duties: Collection[Duty],
        pause_seconds: float,
        replaces: str | None,
    ) -> None:
        self._link = link
        self._own_id = own_id
        self._duties = duties
        self._pause_seconds = pause_seconds
        self._replaces = replaces or ""
        self._news = wakes.subscribe(keys.REGISTRY_TAG, "shares")
        self._processes: dict[str, list[str]] = {}
        self._checked_in_at = -math.inf

    def has(self, duty: Duty, name: str) -> bool:
        """Whether this process is to do that for a job, or for whatever else has the name."""
        processes = self._processes.get(duty)
        if not processes:
            return False
        return processes[zlib.crc32(name.encode()) % len(processes)] == self._own_id

    @property
    def api_is_up(self) -> bool:
        """While it is not, nobody can renew a lease, so none may run out. Without the registry, that is not known."""
        is_fresh = time.monotonic() < self._checked_in_at + _CHECK_INS_PER_TERM * self._pause_seconds
        return is_fresh and "api" in self._processes

    async def check_in(self) -> None:
        term_ms = int(1000 * _CHECK_INS_PER_TERM * self._pause_seconds)
        entries = await self._link.run(
            _CHECK_IN, keys.REGISTRY_TAG, self._own_id, self._replaces, term_ms, *self._duties
        )
        processes = defaultdict(list)
        for entry in sorted(entries):
            duty, process = entry.decode().split()
            processes[duty].append(process)
        self._processes = dict(processes)
        self._checked_in_at = time.monotonic()

    async def run_forever(self) -> None:
        while True:
            await wait_and_clear(self._news, self._pause_seconds)
            with suppress(RollyardError):
                await self.check_in()

    def give_up(self) -> None:
        """So that the others take over at once, and not after a term."""
        self._duties = ()
        self._news.set()
