"""Weight updates: a trainer holds a model's calls, waits for those in flight on every replica, and commits a version.

A call costs no trip to Redis here. Each replica dispatches from its own view of the weights, which is good for less
time than the replica stays listed as alive, and a trainer waits until every listed replica has drained.
A `model` here is a full name.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import orjson

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import UpdateEnd, UpdateHold
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes

_HOLD = Script("models/hold_weights")
_RELEASE = Script("models/release_weights")


class View(NamedTuple):
    version: int = 0
    unknown: bool = False
    """An update was begun and never committed."""
    loads: int = 0
    held_by: str | None = None
    interrupts: bool = False
    """The update that holds them does not wait for generations to end."""
    rollbacks: tuple[tuple[int, int], ...] = ()
    """The count of loads at each rollback, and the version that it returned to."""
    uncommitted: tuple[int, ...] = ()
    """The counts of earlier loads that were never committed. Calls made under them are untrainable."""

    def has_abandoned(self, loads: int, version: int) -> bool:
        return any(loads < later and version > kept for later, kept in self.rollbacks)


class Flight:
    """One request to an engine."""

    def __init__(self, weights: View) -> None:
        self.weights = weights
        self.interrupted = asyncio.Event()
        self.on_interrupt: Callable[[], None] | None = None
        self.problem: str | None = None
        """Why what it sampled may not have come from those weights."""

    def interrupt(self) -> None:
        if not self.interrupted.is_set():
            self.interrupted.set()
            if self.on_interrupt:
                self.on_interrupt()


class Gate:
    """This replica's side. `Replicas` keeps it in step with Redis, at once after `on_drained`."""

    def __init__(self, on_drained: Callable[[], None]) -> None:
        self.changed_at = 0.0
        self._on_drained = on_drained
        self._views: dict[str, View] = {}
        self._good_until = 0.0
        self._in_flight: defaultdict[str, set[Flight]] = defaultdict(set)
        self._changed = asyncio.Event()

    def enter(self, model: str) -> Flight | None:
        """Count a request as in flight, or return None if it must wait. Nothing awaits between check and count."""
        view = self._views.get(model, _INITIAL)
        if view.held_by or time.monotonic() > self._good_until:
            return None
        flight = Flight(view)
        self._in_flight[model].add(flight)
        return flight

    def leave(self, model: str, flight: Flight) -> None:
        self._in_flight[model].discard(flight)
        if not self._in_flight[model] and self._views.get(model, _INITIAL).held_by:
            self._on_drained()

    async def check(self, model: str, flight: Flight) -> None:
        """Set the `problem` of a flight that has just been answered."""
        while time.monotonic() > self._good_until:
            await self.changed(1)
        if flight.weights.unknown:
            flight.problem = "a weight update was begun and not committed, so the weights may be half loaded"
        elif self._views.get(model, _INITIAL).loads != flight.weights.loads:
            flight.problem = "the weights were updated during the call"

    async def changed(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    def drained_updates(self) -> list[str]:
        return [view.held_by for model, view in self._views.items() if view.held_by and not self._in_flight[model]]

    def refresh(self, pairs: list[bytes], now_ms: int, good_until: float) -> None:
        views = {name.decode(): _view(state, now_ms) for name, state in zip(pairs[::2], pairs[1::2], strict=True)}
        news = views != self._views or time.monotonic() > self._good_until
        self._views, self._good_until = views, good_until
        for model, view in views.items():
            if view.interrupts:
                for flight in self._in_flight[model]:
                    flight.interrupt()
        if news:
            self.changed_at = time.monotonic()
            self._changed.set()
            self._changed = asyncio.Event()


class Updates:
    """The trainer's side."""

    def __init__(self, link: Link, wakes: Wakes, lease_seconds: float) -> None:
        self._link = link
        self._wakes = wakes
        self._term_ms = int(lease_seconds * 1000)

    async def hold(self, model: str, update_id: str, asked: UpdateHold) -> bool:
        """Begin or renew an update. True once its weights can be loaded."""
        least = "" if asked.rolled_back or asked.version is None else asked.version
        manner = "interrupt" if asked.interrupt else "wait"
        async for _ in self._wakes.on_change(keys.REGISTRY_TAG, "drained", asked.wait_seconds):
            state = await self._link.run(_HOLD, keys.REGISTRY_TAG, model, update_id, self._term_ms, least, manner)
            if isinstance(state, int):
                advice = "pass rolled_back=True if you have gone back to a checkpoint, or are starting afresh"
                raise RollyardError(f"model {model} is at version {state}, above {least}: {advice}", ErrorCode.CONFLICT)
            if state == b"ended":
                raise RollyardError("this weight update has ended", ErrorCode.CONFLICT)
            if state == b"loading":
                return True
        return False

    async def release(self, model: str, update_id: str, end: UpdateEnd) -> None:
        version = "" if end.version is None else end.version
        if not await self._link.run(_RELEASE, keys.REGISTRY_TAG, model, update_id, version, int(end.rolled_back)):
            cause = f"this update does not hold model {model}, or the model is at a higher version"
            raise RollyardError(f"version {version} was not committed: {cause}", ErrorCode.CONFLICT)

    async def current(self, model: str) -> View:
        return _view(await self._link.call("HGET", keys.key(keys.REGISTRY_TAG, "weights"), model) or b"{}", math.inf)


_INITIAL = View()


def _view(state: bytes, now_ms: float) -> View:
    fields = orjson.loads(state)
    held_by = fields["update"] if fields.get("expires", 0) > now_ms else None
    rollbacks = tuple(map(tuple, fields.get("rollbacks", ())))
    return View(
        version=fields.get("version", 0),
        unknown=fields.get("unknown", False),
        loads=fields.get("loads", 0),
        held_by=held_by,
        interrupts=held_by is not None and fields.get("manner") == "interrupt",
        rollbacks=rollbacks,
        uncommitted=tuple(fields.get("uncommitted", ())),
    )
