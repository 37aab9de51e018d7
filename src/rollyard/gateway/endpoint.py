"""One model server: its connections, its name for the model, and whether it is up."""

import asyncio
import os
import time
from typing import Any, NamedTuple

import aiohttp
import orjson

from rollyard.common import jsontext
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import Model

_CALL_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=10)
# Together under a second.
_PROBE_PAUSE_SECONDS, _PROBE_PATIENCE_SECONDS = 0.2, 0.7
_HUNG_SECONDS = 30
_IDLE_SECONDS = 60


class ModelFailure(RollyardError):
    """The model server could not be used."""


class Unreachable(ModelFailure):
    """No reply came, so another endpoint can be asked."""


class Answer(NamedTuple):
    status: int
    content: bytes
    retry_after: str | None = None


class Endpoint:
    def __init__(self, url: str) -> None:
        self.url = url
        self.up = True
        self.listed_names: dict[str, str] = {}
        """What it calls each of our models. One endpoint can serve several, such as a base and its adapters."""
        self._session = _new_session()
        self._in_flight = 0
        self._wanted_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await self._session.close()

    async def post(self, model: Model, url: str, body: bytes) -> Answer:
        self._in_flight += 1
        try:
            return await self._send(model, "POST", url, body, _CALL_TIMEOUT)
        finally:
            self._in_flight -= 1

    async def look_up_name(self, model: Model) -> str:
        status, content, _ = await self._send(model, "GET", f"{self.url}/models", None, _LISTING_TIMEOUT)
        if model.served_name and status in (200, 404):
            return model.served_name
        try:
            names: list[str] = [entry["id"] for entry in orjson.loads(content)["data"]]
        except (ValueError, TypeError, KeyError):
            raise Unreachable(
                f"model {model.name}: {self.url}/models answered {status}, with no list of models"
            ) from None
        if len(names) != 1 and model.name not in names:
            raise ModelFailure(
                f"model {model.name}: {self.url} serves {names[:10]}; set its served name to one of them"
            )
        self.listed_names[model.name] = names[0] if len(names) == 1 else model.name
        return self.listed_names[model.name]

    def watch(self, model: Model) -> None:
        """Keep `up` true to life for as long as the endpoint is in use."""
        self._wanted_at = time.monotonic()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._probe_while_wanted(model))

    async def _probe_while_wanted(self, model: Model) -> None:
        while self._in_flight or time.monotonic() < self._wanted_at + _IDLE_SECONDS:
            late = asyncio.get_running_loop().call_later(_PROBE_PATIENCE_SECONDS, setattr, self, "up", False)
            try:
                async with asyncio.timeout(_HUNG_SECONDS):
                    self.up = (await self._send(model, "GET", f"{self.url}/models", None, _CALL_TIMEOUT)).status < 500
            except ModelFailure:
                self.up = False
            except TimeoutError:
                # Calls to a machine that has frozen would wait for ever. Cut off, they go to another endpoint.
                hung, self._session = self._session, _new_session()
                await hung.close()
            finally:
                late.cancel()
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
        self.up = True

    async def _send(
        self, model: Model, method: str, url: str, body: bytes | None, timeout: aiohttp.ClientTimeout
    ) -> Answer:
        headers = {"content-type": "application/json"}
        if key := _api_key(model):
            headers["authorization"] = f"Bearer {key}"
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"cannot reach model {model.name} at {url}: {str(error) or 'timed out'}") from None
        if response.status == 200:
            return Answer(200, content)
        return Answer(response.status, without_key(model, content), response.headers.get("retry-after"))


def parse_reply(content: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return jsontext.loads_reply(content)
    except jsontext.TooDeepError as error:
        raise ModelFailure(f"the model's reply cannot be used: {error}") from None
    except ValueError:
        return None


def without_key(model: Model, content: bytes) -> bytes:
    """Some servers quote the request's headers in an error."""
    key = _api_key(model)
    return content.replace(key.encode(), b"[key]") if key else content


def _new_session() -> aiohttp.ClientSession:
    # Idle connections are dropped before uvicorn, which most engines run on, would drop them under a request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), skip_auto_headers=["accept-encoding"]
    )


def _api_key(model: Model) -> str | None:
    if not model.api_key_env:
        return model.api_key
    if not (key := os.environ.get(model.api_key_env, "").strip()):
        raise ModelFailure(f"model {model.name}: {model.api_key_env} is not set in the server's environment")
    return key
