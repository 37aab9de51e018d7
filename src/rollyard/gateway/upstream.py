"""Calls to model servers."""

import asyncio
import os

import aiohttp
import orjson

from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import Model

_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=10)


class ModelFailure(RollyardError):
    """The model server could not be used."""


class Upstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._served_names: dict[str, str] = {}

    async def close(self) -> None:
        await self._session.close()

    async def check(self, model: Model) -> None:
        await asyncio.gather(*(self._look_up(model, endpoint) for endpoint in model.endpoints))

    async def complete(self, model: Model, endpoint: str, request: JsonObject) -> tuple[int, bytes]:
        name = model.served_name or self._served_names.get(endpoint) or await self._look_up(model, endpoint)
        body = jsontext.dumps(request | {"model": name})
        status, content = await self._send(model, "POST", f"{endpoint}/chat/completions", body)
        if status == 404:
            self._served_names.pop(endpoint, None)
        return status, content

    async def _look_up(self, model: Model, endpoint: str) -> str:
        status, content = await self._send(model, "GET", f"{endpoint}/models")
        if model.served_name and status in (200, 404):
            return model.served_name
        try:
            names: list[str] = [entry["id"] for entry in orjson.loads(content)["data"]]
        except (ValueError, TypeError, KeyError):
            raise ModelFailure(
                f"model {model.name}: {endpoint}/models answered {status}, with no list of models"
            ) from None
        if len(names) != 1 and model.name not in names:
            raise ModelFailure(
                f"model {model.name}: {endpoint} serves {names[:10]}; set its served name to one of them"
            )
        self._served_names[endpoint] = names[0] if len(names) == 1 else model.name
        return self._served_names[endpoint]

    async def _send(self, model: Model, method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
        headers = {"content-type": "application/json"}
        if key := _api_key(model):
            headers["authorization"] = f"Bearer {key}"
        timeout = self._session.timeout if body else _LISTING_TIMEOUT
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ModelFailure(f"cannot reach model {model.name} at {url}: {str(error) or 'timed out'}") from None
        if key and response.status != 200:
            content = content.replace(key.encode(), b"[key]")
        return response.status, content


def _api_key(model: Model) -> str | None:
    if not model.api_key_env:
        return model.api_key
    if not (key := os.environ.get(model.api_key_env, "").strip()):
        raise ModelFailure(f"model {model.name}: {model.api_key_env} is not set in the server's environment")
    return key
