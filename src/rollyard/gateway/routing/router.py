"""Sending a call to its attempt's endpoint, and to another if that one fails it or has been removed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeVar

from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.endpoint import Dropped, Endpoint, ModelFailure, Refused, Unreachable, parse_reply
from rollyard.gateway.engines import ENGINES
from rollyard.gateway.routing.ejections import Ejections, Failure
from rollyard.gateway.routing.placer import Placer
from rollyard.schemas.registry import Model
from rollyard.store.routing.placements import Placement, Placements

T = TypeVar("T")
Probe = Callable[[Endpoint], Awaitable[bool]]
"""Asks for one token, and says whether it came."""

# An engine is slow to answer a probe just when a batch starts, which must not cost it its share of the batch.
_GRACE_SECONDS = 5
_GRACE_CHECK_SECONDS = 0.05
_FORGET_SECONDS = 600
# A request that crashes engines must not be shown to a whole fleet.
_MOST_SHOWINGS = 3
_PROBE_WAIT_SECONDS = 0.5
# A weight update waits for a call that is being placed, and all of the model's jobs wait for the update.
_PLACING_SECONDS = 10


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
        self._ejections: dict[str, Ejections] = {}
        self._probes: dict[tuple[str, str], asyncio.Task[None]] = {}
        """Those under way, by model and URL."""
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
        probe: Probe | None = None,
    ) -> tuple[Endpoint, T]:
        """With no placement, any endpoint will do. Once `interrupted` is set, `ask` must return without sending.

        A call that generates comes with a `probe`. No other says anything about an endpoint's health.
        """
        ejections = self._ejections.get(model.full_name)
        if not ejections or not probe:
            return await self._fail_over(model, placement, ask, interrupted, generates=bool(probe))
        ejections.keep_only(model.endpoints)
        if model.engine == "openai":
            # A hosted model would charge for a probe, so the call itself is the test.
            first = ejections.take_due(model.endpoints) if len(model.endpoints) > 1 else None
            return await self._fail_over(model, placement, ask, interrupted, generates=True, first=first)

        # A probe lives within a call. So a weight update drains it, and an engine that a trainer has put to sleep
        # between batches gets none.
        probes = self._start_probes(model, ejections, probe)
        try:
            if not (placement and placement.endpoint):
                # An engine that has recovered between two batches should have its share of the second.
                running = [task for url in model.endpoints if (task := self._probes.get((model.full_name, url)))]
                await _wait_briefly(running, interrupted)
            answered = await self._fail_over(model, placement, ask, interrupted, generates=True)
            await _wait_briefly(probes, interrupted)
            return answered
        finally:
            for task in probes:
                task.cancel()

    async def _fail_over(
        self,
        model: Model,
        placement: Placement | None,
        ask: Callable[[Endpoint], Awaitable[T]],
        interrupted: asyncio.Event | None,
        *,
        generates: bool,
        first: str | None = None,
    ) -> tuple[Endpoint, T]:
        urls = model.endpoints
        failures: list[Failure] = []
        errors: list[Exception] = []
        drops = 0
        while True:
            if first and not failures:
                known = self._get(first)
            elif len(model.endpoints) == 1 and not (placement and placement.endpoint):
                known = self._get(urls[0])
                self._only_endpoints[model.full_name] = known.id
            else:
                known = await self._choose(model, urls, placement, interrupted)
            url, sent_at = known.endpoint.url, time.monotonic()
            known.calls += 1
            try:
                answer = await ask(known.endpoint)
            except (ModelFailure, Refused) as error:
                if len(model.endpoints) == 1 or not _may_be_endpoints_fault(model, error):
                    raise
                if generates:
                    ejections = self._ejections.setdefault(model.full_name, Ejections(model.full_name))
                    failures.append(ejections.note_failure(url, error))
                if isinstance(error, Dropped):
                    drops += 1
                elif not isinstance(error, Unreachable):
                    errors.append(error)
                    if url != first:
                        # One error does not move an attempt away from its cached prompt. An ejection does.
                        placement = None
                urls = [other for other in urls if other != url]
                if not urls or len(errors) + drops == _MOST_SHOWINGS:
                    raise (errors[0] if errors else error) from None
                continue
            finally:
                known.calls -= 1
                known.used_at = time.monotonic()
            if generates and not (interrupted and interrupted.is_set()):
                self._note_answer(model, url, sent_at, failures)
            return known.endpoint, answer

    def _note_answer(self, model: Model, url: str, sent_at: float, failures: list[Failure]) -> None:
        if ejections := self._ejections.get(model.full_name):
            ejections.note_generation(url, sent_at)
            for failure in failures:
                ejections.blame(failure)

    def _start_probes(self, model: Model, ejections: Ejections, probe: Probe) -> list[asyncio.Task[None]]:
        async def run(url: str) -> None:
            sent_at = time.monotonic()
            with suppress(ModelFailure, Refused, Overflow):
                if await probe(self.endpoint(url)):
                    ejections.note_generation(url, sent_at, is_probe=True)

        def start(url: str) -> asyncio.Task[None]:
            task = self._probes[model.full_name, url] = asyncio.create_task(run(url))
            task.add_done_callback(lambda _: self._probes.pop((model.full_name, url)))
            return task

        unprobed = {url for url in model.endpoints if (model.full_name, url) not in self._probes}
        started = []
        while url := ejections.take_due(unprobed):
            unprobed.remove(url)
            started.append(start(url))
        return started

    async def _choose(
        self, model: Model, urls: list[str], placement: Placement | None, interrupted: asyncio.Event | None
    ) -> _Known:
        while True:
            ejections = self._ejections.get(model.full_name) or Ejections(model.full_name)
            own = self._own(urls, placement.endpoint) if placement and placement.endpoint else None
            if own:
                if len(model.endpoints) == 1:
                    return own
                own.endpoint.watch(model)
                if not ejections.is_ejected(own.endpoint.url) and await _stays_usable(own.endpoint, interrupted):
                    return own

            listed = [self._get(url) for url in urls]
            if len(model.endpoints) > 1:
                for known in listed:
                    known.endpoint.watch(model)
            usable = [
                known for known in listed if _is_usable(known.endpoint) and not ejections.is_ejected(known.endpoint.url)
            ]
            if not usable:
                # A probe may be out of date, so the call is still tried. It is no reason to move.
                return own or listed[0]
            if not placement:
                return _likeliest(usable, ejections)
            candidates = tuple(known.id for known in usable)
            former = self._only_endpoints.get(model.full_name)
            try:
                async with asyncio.timeout(_PLACING_SECONDS):
                    placement.endpoint = await self._placer.place(placement, candidates, former)
            except TimeoutError:
                # The job's Redis is away, so this one call goes to any endpoint.
                placement = None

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
            ids = {known.id for known in self._known.values()}
            self._only_endpoints = {model: only for model, only in self._only_endpoints.items() if only in ids}
            for model, ejections in list(self._ejections.items()):
                ejections.keep_only(self._known)
                if not ejections:
                    del self._ejections[model]


def _may_be_endpoints_fault(model: Model, error: ModelFailure | Refused) -> bool:
    if isinstance(error, ModelFailure):
        return True
    status, content, _ = error.answer
    if status < 500:
        return False
    # Sampling again would hide the policy's mistake.
    body = parse_reply(content)
    return not (isinstance(body, dict) and ENGINES[model.engine].is_policys_mistake(status, body))


def _likeliest(usable: list[_Known], ejections: Ejections) -> _Known:
    return min(
        usable, key=lambda known: (not known.endpoint.up, ejections.failed_last(known.endpoint.url), known.calls)
    )


async def _wait_briefly(probes: list[asyncio.Task[None]], interrupted: asyncio.Event | None) -> None:
    if probes and not (interrupted and interrupted.is_set()):
        await asyncio.wait(probes, timeout=_PROBE_WAIT_SECONDS)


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
