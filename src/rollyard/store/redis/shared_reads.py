"""One read for all who miss a cache together. A burst of calls would otherwise each read and parse the same entry."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedReads(Generic[T]):
    def __init__(self, read: Callable[[str], Coroutine[Any, Any, T | None]]) -> None:
        self._read = read
        self._under_way: dict[str, tuple[float, asyncio.Task[T | None]]] = {}

    async def get(self, name: str, *, since: float) -> T | None:
        """Joins a read that began after `since`, by `time.monotonic`, or else begins one."""
        began_at, task = self._under_way.get(name, (since, None))
        # What that read does not find may have been written since it began.
        if task and began_at > since and (found := await asyncio.shield(task)) is not None:
            return found
        task = asyncio.create_task(self._read(name))
        self._under_way[name] = (time.monotonic(), task)
        task.add_done_callback(lambda done: self._end(name, done))
        return await asyncio.shield(task)

    def forget(self, name: str) -> None:
        """After a write, which a read that is under way may not see."""
        self._under_way.pop(name, None)

    def _end(self, name: str, task: asyncio.Task[T | None]) -> None:
        """A newer read may have taken its place."""
        if name in self._under_way and self._under_way[name][1] is task:
            del self._under_way[name]
