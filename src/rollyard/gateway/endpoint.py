"""One model server: its connections, its name for the model, and whether it is up."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Any, NamedTuple

import orjson

from rollyard.common import jsontext
from rollyard.gateway.http_client import HttpClient, Response
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import Model

_LISTING_SECONDS = 10
# Together under a second.
_PROBE_PAUSE_SECONDS = 0.2
_PROBE_PATIENCE_SECONDS = 0.7
_HUNG_SECONDS = 30
_IDLE_SECONDS = 60

_Naming = tuple[str | None, ...]


class ModelFailure(RollyardError):
    """The model server could not be used."""


class Unreachable(ModelFailure):
    """No reply came, so another endpoint can be asked."""


class Dropped(Unreachable):
    """The server was sent a call, and the connection ended before its reply. The call may have crashed it."""


class NotListed(Unreachable):
    """The server answers, but not with a list of its models."""


class Answer(NamedTuple):
    status: int
    content: bytes
    retry_after: str | None = None


class Refused(Exception):
    """The engine's status was not 200."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(f"status {answer.status}: {answer.content[:200]!r}")
        self.answer = answer


class Served(NamedTuple):
    """What an endpoint calls one of our models."""

    base: str
    adapter: str | None = None
    context_length: int | None = None

    @property
    def name(self) -> str:
        return f"{self.base}:{self.adapter}" if self.adapter else self.base

    def holds(self, tokens: int) -> bool:
        """Whether its context does, as far as is known."""
        return self.context_length is None or tokens <= self.context_length


class Endpoint:
    def __init__(self, url: str) -> None:
        self.url = url
        self.up = True
        self.silent_since: float | None = None
        """When the probe that is awaited was sent, if the endpoint was up until then."""
        self._served: dict[_Naming, Served] = {}
        self._listed: set[_Naming] = set()
        self._client = HttpClient(url)
        self._in_flight = 0
        self._wanted_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._client.close("the server is stopping")

    async def post(self, model: Model, url: str, body: bytes) -> Answer:
        self._in_flight += 1
        try:
            return await self._send(model, "POST", url, body)
        finally:
            self._in_flight -= 1

    async def ask(self, model: Model, route: str, body: JsonObject) -> JsonObject:
        """The reply of one of the engine's own routes, outside /v1. Empty if it is not a JSON object."""
        answer = await self.post(model, self.url.removesuffix("/v1") + route, jsontext.dumps(body))
        return reply if isinstance(reply := parse_reply(answer.content), dict) else {}

    async def stream(self, model: Model, url: str, body: bytes) -> AsyncGenerator[bytes]:
        """The data of each server-sent event."""
        self._in_flight += 1
        response = None
        try:
            with closing(await self._client.request("POST", url, _api_key(model), body)) as response:
                await response.read_head()
                if response.status != 200:
                    raise Refused(self._error(model, "POST", response, await response.read()))
                unfinished: list[bytes] = []
                async for piece in response.stream():
                    unfinished.append(piece)
                    if b"\n" not in piece:
                        continue
                    *lines, rest = b"".join(unfinished).split(b"\n")
                    unfinished = [rest]
                    for line in lines:
                        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                            yield data
        except OSError as error:
            raise self._unreachable(model, url, error, took_call=response is not None) from None
        finally:
            self._in_flight -= 1

    async def list_models(self, model: Model) -> dict[str, JsonObject]:
        """The entries of /v1/models, by id. A model with a served name can do without them."""
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                status, content, _ = await self._get_models(model)
        except TimeoutError as error:
            raise self._unreachable(model, f"{self.url}/models", error) from None
        try:
            return {entry["id"]: entry for entry in orjson.loads(content)["data"]}
        except (ValueError, TypeError, KeyError):
            if model.served_name and status in (200, 404):
                return {}
            raise NotListed(
                f"model {model.name}: {self.url}/models answered {status}, with no list of models"
            ) from None

    def served(self, model: Model) -> Served | None:
        """None if it has to be looked up."""
        return self._served[_naming(model)] if _naming(model) in self._listed else None

    def remember(self, model: Model, served: Served) -> None:
        self._served[_naming(model)] = served
        self._listed.add(_naming(model))

    def doubt_names(self) -> None:
        """The server may have been replaced by one with other models."""
        self._listed.clear()

    def answering_name(self, model: Model) -> str:
        """The base model's name here, and after a colon the adapter's. Known once a call has been sent."""
        return self._served.get(_naming(model), Served(model.served_name or model.name, model.adapter)).name

    def watch(self, model: Model) -> None:
        """Keep `up` true to life for as long as the endpoint is in use."""
        self._wanted_at = time.monotonic()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._probe_while_wanted(model))

    async def _probe_while_wanted(self, model: Model) -> None:
        while self._in_flight or time.monotonic() < self._wanted_at + _IDLE_SECONDS:
            self.silent_since = time.monotonic() if self.up else None
            late = asyncio.get_running_loop().call_later(_PROBE_PATIENCE_SECONDS, setattr, self, "up", False)
            try:
                async with asyncio.timeout(_HUNG_SECONDS):
                    self.up = (await self._get_models(model)).status < 500
            except ModelFailure:
                self.up = False
            except TimeoutError:
                # Calls to a machine that has frozen would wait for ever. Cut off, they go to another endpoint.
                self._client.close(f"it has not answered for {_HUNG_SECONDS} s")
            finally:
                late.cancel()
                self.silent_since = None
            await asyncio.sleep(_PROBE_PAUSE_SECONDS)
        self.up = True

    async def _get_models(self, model: Model) -> Answer:
        """A kept connection may be closed just as it is used. That must not move the endpoint's rollouts."""
        url = f"{self.url}/models"
        try:
            return await self._send(model, "GET", url)
        except Unreachable:
            return await self._send(model, "GET", url)

    async def _send(self, model: Model, method: str, url: str, body: bytes = b"") -> Answer:
        response = None
        try:
            with closing(await self._client.request(method, url, _api_key(model), body)) as response:
                content = await response.read()
        except OSError as error:
            raise self._unreachable(model, url, error, took_call=response is not None and method == "POST") from None
        return Answer(200, content) if response.status == 200 else self._error(model, method, response, content)

    def _error(self, model: Model, method: str, response: Response, content: bytes) -> Answer:
        if response.status == 404 and method == "POST":
            self.doubt_names()
        retry_after = response.headers.get(b"retry-after", b"").decode("latin-1").strip()
        return Answer(response.status, without_key(model, content), retry_after or None)

    def _unreachable(self, model: Model, url: str, error: OSError, *, took_call: bool = False) -> Unreachable:
        self.doubt_names()
        kind = Dropped if took_call else Unreachable
        return kind(f"cannot reach model {model.name} at {url}: {str(error) or 'timed out'}")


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


def _naming(model: Model) -> _Naming:
    """All that decides what an endpoint calls the model."""
    return model.name, model.namespace, model.engine, model.served_name, model.adapter


def _api_key(model: Model) -> str | None:
    if not model.api_key_env:
        return model.api_key
    if not (key := os.environ.get(model.api_key_env, "").strip()):
        raise ModelFailure(f"model {model.name}: {model.api_key_env} is not set in the server's environment")
    return key
