"""Which of a model's endpoints a call goes to."""

import asyncio
import zlib
from hashlib import blake2b

from rollyard.common import jsontext
from rollyard.gateway.endpoint import Answer, Endpoint, Unreachable
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Model
from rollyard.store.redis.keys import AttemptId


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
        await asyncio.gather(*(self._endpoint(url).look_up_name(model) for url in model.endpoints))

    async def complete(
        self, model: Model, attempt: AttemptId, route: str, request: JsonObject
    ) -> tuple[Endpoint, Answer]:
        endpoints = [self._endpoint(url) for url in preference(model.endpoints, attempt.job_id, attempt.number)]
        if len(endpoints) > 1:
            for endpoint in endpoints:
                endpoint.watch(model)
        *earlier, last = sorted(endpoints, key=lambda endpoint: not endpoint.up)
        for endpoint in earlier:
            try:
                return endpoint, await _ask(endpoint, model, route, request)
            except Unreachable:
                endpoint.up = False
        return last, await _ask(last, model, route, request)

    def _endpoint(self, url: str) -> Endpoint:
        return self._endpoints.get(url) or self._endpoints.setdefault(url, Endpoint(url))


async def _ask(endpoint: Endpoint, model: Model, route: str, request: JsonObject) -> Answer:
    name = model.served_name or endpoint.listed_names.get(model.name) or await endpoint.look_up_name(model)
    answer = await endpoint.post(model, endpoint.url + route, jsontext.dumps(request | {"model": name}))
    if answer.status == 404:
        endpoint.listed_names.pop(model.name, None)
    return answer
