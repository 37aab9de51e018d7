"""Keeping a Redis Cluster node that is away from holding up work that goes over all jobs.

A frozen node takes half a minute to fail a call, so such work must not wait for each job in turn, or for all at once.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from rollyard.schemas.errors import RollyardError
from rollyard.store.redis.link import Argument, Link

_PATIENCE_SECONDS = 0.25

Work = Callable[[str], Coroutine[Any, Any, None]]
"""Is given a name, and handles its own errors."""


class TasksByName:
    """At most one task for each name, such as a job's id or a node's address."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._under_way: dict[str, asyncio.Task[None]] = {}

    def start(self, names: Iterable[str]) -> list[asyncio.Task[None]]:
        """Passes over a name whose last task has not ended."""
        started = {name: asyncio.create_task(self._run(name)) for name in set(names) - self._under_way.keys()}
        self._under_way |= started
        return list(started.values())

    async def run(self, names: Iterable[str], patience_seconds: float = _PATIENCE_SECONDS) -> None:
        """Starts them, and waits a moment for those that it started."""
        if started := self.start(names):
            await asyncio.wait(started, timeout=patience_seconds)

    def cancel(self) -> None:
        for task in self._under_way.values():
            task.cancel()

    async def _run(self, name: str) -> None:
        try:
            await self._work(name)
        finally:
            del self._under_way[name]


class LastKnown:
    """The members of an index of jobs. While its node is away no job can be created, so the last that were read do."""

    def __init__(self, link: Link, command: str, key: str, *arguments: int) -> None:
        self._link = link
        self._command: tuple[Argument, ...] = (command, key, *arguments)
        self._key = key
        self._members: list[str] = []
        self._reads = TasksByName(self._read)

    async def members(self) -> list[str]:
        await self._reads.run([self._key])
        return self._members

    async def _read(self, _: str) -> None:
        with suppress(RollyardError):
            self._members = [member.decode() for member in await self._link.call(*self._command)]
