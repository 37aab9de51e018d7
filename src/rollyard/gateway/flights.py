"""A call's requests to its engine. Each is made under one set of weights, and waits while those are being changed."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollyard.gateway.addressee import Addressee
from rollyard.gateway.endpoint import ModelFailure
from rollyard.schemas.registry import Model
from rollyard.store.models.weights import Flight
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.routing.placements import Placement
from rollyard.store.store import Store

_HOLD_SECONDS = 3


class Flights:
    def __init__(self, store: Store, to: Addressee, attempt: AttemptId, placement: Placement | None = None) -> None:
        self.attempt = attempt
        self.placement = placement
        self.model: Model | None = None
        """As it was last read."""
        self.version: int | None = None
        """Of the weights that the last request went to."""
        self.started_at: float | None = None
        self._store = store
        self._gate = store.replicas.gate
        self._job = to.job
        self._name = to.use.name
        self._full_name = ""

    async def registered_model(self) -> Model:
        """To be called before the first flight."""
        if not self._full_name:
            bound = await with_retries(self._store.bindings.bind, self._job, self._name)
            if not bound:
                raise ModelFailure(f"model {self._name!r} is not registered")
            self._full_name = bound
        # A trainer may register another adapter or endpoint as part of an update.
        self.model = await with_retries(self._store.registry.get, self._full_name, read_since=self._gate.changed_at)
        if not self.model:
            raise ModelFailure(f"model {self._full_name!r} is not registered")
        return self.model

    @asynccontextmanager
    async def next(self) -> AsyncIterator[tuple[Flight, Model]]:
        """The flight's `problem` is known once the block has ended."""
        flight = self._gate.enter(self._full_name) or await self._wait_for_weights()
        self.version = flight.weights.version
        self.started_at = self.started_at or time.monotonic()
        try:
            yield flight, await self.registered_model()
            await self._gate.check(self._full_name, flight)
        finally:
            self._gate.leave(self._full_name, flight)

    async def _wait_for_weights(self) -> Flight:
        calls = self._store.calls
        while True:
            await calls.stop_clock(self.attempt, _HOLD_SECONDS)
            renew_at = time.monotonic() + _HOLD_SECONDS / 2
            while (left := renew_at - time.monotonic()) > 0:
                if flight := self._gate.enter(self._full_name):
                    try:
                        await calls.stop_clock(self.attempt, 0)
                    except BaseException:
                        self._gate.leave(self._full_name, flight)
                        raise
                    return flight
                await self._gate.changed(left)
