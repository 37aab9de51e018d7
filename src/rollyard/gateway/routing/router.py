"""Sending a call to its attempt's endpoint, and to another if that one is down or has been removed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeVar

from rollyard.gateway.endpoint import Endpoint, Unreachable
from rollyard.gateway.routing.placer import Placer
from rollyard.schemas.registry import Model
from rollyard.store.routing.placements import Placement, Placements

T = TypeVar("T")

# An engine is slow to answer a probe just when a batch starts, which must not cost it its share of the batch.
_GRACE_SECONDS = 5
_GRACE_CHECK_SECONDS = 0.05
_FORGET_SECONDS = 600


@dataclass(slots=True, eq=False)
class _Known:
    endpoint: Endpoint
    id: str
    """Stands for the URL in Redis."""
    used_at: float = 0
    calls: int = 0


class Router:
    def __init__(self, placements: Placements) -> None:
        self._placer = Placer(placements)
        self._known: dict[str, _Known] = {}
        self._only_endpoints: dict[str, str] = {}
        """By model: the id of the last endpoint that was its only one."""
        self._sweeper: asyncio.Task[None] | None = None

    async def close(self) -> None:
        self._placer.close()
        if self._sweeper:
            self._sweeper.cancel()
        await asyncio.gather(*(known.endpoint.close() for known in self._known.values()))

    def endpoint(self, url: str) -> Endpoint:
        return self._get(url).endpoint

    async def send(
        self,
        model: Model,
        placement: Placement | None,
        ask: Callable[[Endpoint], Awaitable[T]],
        interrupted: asyncio.Event | None = None,
    ) -> tuple[Endpoint, T]:
        """With no placement, any endpoint will do. Once `interrupted` is set, `ask` must return without sending."""
        urls = model.endpoints
        while True:
            if len(model.endpoints) == 1 and not (placement and placement.endpoint):
                known = self._get(urls[0])
                self._only_endpoints[model.name] = known.id
            else:
                known = await self._choose(model, urls, placement, interrupted)
            known.calls += 1
            try:
                return known.endpoint, await ask(known.endpoint)
            except Unreachable:
                urls = [url for url in urls if url != known.endpoint.url]
                if not urls:
                    raise
            finally:
                known.calls -= 1
                known.used_at = time.monotonic()

    async def _choose(
        self, model: Model, urls: list[str], placement: Placement | None, interrupted: asyncio.Event | None
    ) -> _Known:
        while True:
            own = self._own(urls, placement.endpoint) if placement and placement.endpoint else None
            if own:
                if len(model.endpoints) == 1:
                    return own
                own.endpoint.watch(model)
                if await _stays_usable(own.endpoint, interrupted):
                    return own

            listed = [self._get(url) for url in urls]
            if len(model.endpoints) > 1:
                for known in listed:
                    known.endpoint.watch(model)
            usable = [known for known in listed if _is_usable(known.endpoint)]
            if not usable:
                # A probe may be out of date, so the call is still tried. It is no reason to move.
                return own or listed[0]
            if not placement:
                return min(usable, key=lambda known: (not known.endpoint.up, known.calls))
            candidates = tuple(known.id for known in usable)
            placement.endpoint = await self._placer.place(placement, candidates, self._only_endpoints.get(model.name))

    def _own(self, urls: list[str], endpoint_id: str) -> _Known | None:
        for url in urls:
            known = self._known.get(url) or self._get(url)
            if known.id == endpoint_id:
                return known
        return None

    def _get(self, url: str) -> _Known:
        if not (known := self._known.get(url)):
            known = self._known[url] = _Known(Endpoint(url), blake2b(url.encode(), digest_size=6).hexdigest())
            self._sweeper = self._sweeper or asyncio.create_task(self._forget_unused())
        known.used_at = time.monotonic()
        return known

    async def _forget_unused(self) -> None:
        while True:
            await asyncio.sleep(_FORGET_SECONDS)
            for url, known in list(self._known.items()):
                if not known.calls and time.monotonic() > known.used_at + _FORGET_SECONDS:
                    del self._known[url]
                    await known.endpoint.close()


def _is_usable(endpoint: Endpoint) -> bool:
    silent_since = endpoint.silent_since
    return endpoint.up or (silent_since is not None and time.monotonic() < silent_since + _GRACE_SECONDS)


async def _stays_usable(endpoint: Endpoint, interrupted: asyncio.Event | None) -> bool:
    """Waits while it is silent: a call that was sent to a frozen machine would be held there far longer."""
    while _is_usable(endpoint):
        if endpoint.up or (interrupted and interrupted.is_set()):
            return True
        await asyncio.sleep(_GRACE_CHECK_SECONDS)
    return False
