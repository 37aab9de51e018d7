"""Which of a model's endpoints a call goes to."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import TypeVar

from rollyard.common import jsontext
from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, NotListed, Served, Unreachable
from rollyard.gateway.engines import ENGINES, Generation, Segment
from rollyard.gateway.engines.call import Call, unless_interrupted
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Model
from rollyard.store.redis.keys import AttemptId

T = TypeVar("T")


def preference(urls: list[str], job_id: str, number: int) -> list[str]:
    """Rollouts take the endpoints in turn, the same way on every replica. Those of a dead one scatter over the rest."""
    first = urls[(zlib.crc32(job_id.encode()) + number) % len(urls)]
    others = (url for url in urls if url != first)
    return [first, *sorted(others, key=lambda url: blake2b(f"{number} {url}".encode(), digest_size=8).digest())]


class Upstream:
    def __init__(self) -> None:
        self._endpoints: dict[str, Endpoint] = {}

    async def close(self) -> None:
        await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))

    async def check(self, model: Model) -> None:
        ENGINES[model.engine].check(model)
        await asyncio.gather(*(_look_up(self._endpoint(url), model) for url in model.endpoints))

    async def complete(
        self, model: Model, attempt: AttemptId, route: str, request: JsonObject
    ) -> tuple[Endpoint, Answer]:
        """A call whose prompt the engine renders."""

        async def ask(endpoint: Endpoint) -> Answer:
            name = ENGINES[model.engine].model_field(await _served(endpoint, model))
            return await endpoint.post(model, endpoint.url + route, jsontext.dumps(request | {"model": name}))

        return await self._route(model, attempt, ask)

    async def generate(
        self, model: Model, attempt: AttemptId, generation: Generation, interrupted: asyncio.Event
    ) -> tuple[Endpoint, Segment]:
        """One sample, from ids. Raises Refused or ModelFailure.

        Within a second of `interrupted` being set, it stops the engine's work and returns what has been sampled.
        """

        async def ask(endpoint: Endpoint) -> Segment:
            served = endpoint.served(model) or await unless_interrupted(_served(endpoint, model), interrupted)
            if served is None or interrupted.is_set():
                return Segment([], [], "interrupted")
            try:
                return await ENGINES[model.engine].generate(Call(endpoint, model, served, interrupted), generation)
            except MISSHAPEN as error:
                raise ModelFailure(f"the reply of model {model.name} cannot be used: {error!r}") from None

        return await self._route(model, attempt, ask)

    async def _route(
        self, model: Model, attempt: AttemptId, ask: Callable[[Endpoint], Awaitable[T]]
    ) -> tuple[Endpoint, T]:
        ENGINES[model.engine].check(model)
        endpoints = [self._endpoint(url) for url in preference(model.endpoints, attempt.job_id, attempt.number)]
        if len(endpoints) > 1:
            for endpoint in endpoints:
                endpoint.watch(model)
        *earlier, last = sorted(endpoints, key=lambda endpoint: not endpoint.up)
        for endpoint in earlier:
            try:
                return endpoint, await ask(endpoint)
            except Unreachable:
                endpoint.up = False
        return last, await ask(last)

    def _endpoint(self, url: str) -> Endpoint:
        if url not in self._endpoints:
            self._endpoints[url] = Endpoint(url)
        return self._endpoints[url]


async def _served(endpoint: Endpoint, model: Model) -> Served:
    try:
        return endpoint.served(model) or await _look_up(endpoint, model)
    except NotListed:
        if not model.served_name or model.engine == "sglang":
            raise
        # A key may be good for sampling only. If it is not even that, the call's own error says more.
        return Served(model.served_name, model.adapter)


async def _look_up(endpoint: Endpoint, model: Model) -> Served:
    served = ENGINES[model.engine].identify(model, await endpoint.list_models(model))
    endpoint.remember(model, served)
    return served
