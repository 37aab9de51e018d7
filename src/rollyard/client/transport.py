"""HTTP to the server. Every write can be repeated, so a failed request is simply sent again."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

import aiohttp
from pydantic import BaseModel, TypeAdapter, ValidationError

from rollyard.client.credentials import KeyFile, checked_key
from rollyard.client.loop import closed_error
from rollyard.schemas import compact
from rollyard.schemas.errors import ErrorCode, ErrorReply, RollyardError
from rollyard.schemas.records import AttemptRecord, Rollout

T = TypeVar("T")
Query = Mapping[str, Any]
Locate = Callable[[], AbstractContextManager[tuple[str, str | KeyFile | None]]]
"""Gives a server's URL and key, and holds on to whatever keeps it reachable."""

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
_MEDIA_TYPES = (compact.MEDIA_TYPE, "application/json", "application/octet-stream")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class _Answer(NamedTuple):
    content: bytes
    media_type: str


def path(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


class Transport:
    def __init__(
        self, locate: Locate, patience: float, namespace: str | None, check_alive: Callable[[], None] | None = None
    ) -> None:
        """`check_alive` is called during an outage, and raises if waiting cannot end it."""
        self._locate = locate
        self._check_alive = check_alive
        self._patience = patience
        self._held = ExitStack()
        self._opening = asyncio.Lock()
        self._session: aiohttp.ClientSession | None = None
        self._key_file: KeyFile | None = None
        self._answered_once = False
        self._closed = False
        self.namespace = namespace or None
        """Sent with every request."""
        self.url = ""
        self.key: str | None = None

    @classmethod
    def for_known_server(cls, url: str, patience: float) -> Self:
        """With no key of its own. The address is known to be right, so even a first request waits out an outage."""
        transport = cls(lambda: nullcontext((url, None)), patience, None)
        transport._answered_once = True
        return transport

    def copy(self) -> "Transport":
        """To the same server, for another event loop."""
        if self._closed:
            raise closed_error()
        transport = Transport(self._locate, self._patience, self.namespace, self._check_alive)
        transport._answered_once = self._answered_once
        return transport

    async def open(self) -> aiohttp.ClientSession:
        async with self._opening:
            if self._closed:
                raise closed_error()
            if self._session is None:
                url, key = await asyncio.to_thread(lambda: self._held.enter_context(self._locate()))
                self.url = url.rstrip("/")
                headers = {"content-type": "application/json", "accept": ", ".join(_MEDIA_TYPES)}
                if isinstance(key, KeyFile):
                    self._key_file = key
                elif key:
                    self.key = checked_key(key)
                    headers |= _authorization(self.key)
                self._session = aiohttp.ClientSession(
                    headers=headers, timeout=_TIMEOUT, connector=aiohttp.TCPConnector(limit=0)
                )
            return self._session

    async def close(self) -> None:
        self._closed = True
        if self._session is not None:
            await self._session.close()
            self._session = None
        await asyncio.to_thread(self._held.close)

    async def fetch(
        self,
        kind: type[T],
        method: str,
        route: str,
        body: BaseModel | None = None,
        query: Query | None = None,
        *,
        key: str | None = None,
    ) -> T:
        """Fields that a newer server has added are ignored, also in the models that refuse them in a request."""
        answer = await self._exchange(method, route, body, query, key)
        if answer.media_type == compact.MEDIA_TYPE:
            return _with_compact_steps(kind, answer.content)
        return _parse(kind, answer.content)

    async def request(
        self,
        method: str,
        route: str,
        body: BaseModel | None = None,
        query: Query | None = None,
        *,
        key: str | None = None,
    ) -> bytes:
        return (await self._exchange(method, route, body, query, key)).content

    async def open_websocket(self, route: str, key: str) -> aiohttp.ClientWebSocketResponse:
        async def connect() -> aiohttp.ClientWebSocketResponse:
            session = self._session or await self.open()
            with self._reaching():
                try:
                    return await session.ws_connect(self.url + route, headers=_authorization(key))
                except aiohttp.WSServerHandshakeError as error:
                    raise self._refusal(error.status, b"") from None

        return await self.with_retries(connect)

    async def with_retries(self, send: Callable[[], Awaitable[T]]) -> T:
        """Repeat `send` for as long as the server is away and our patience lasts."""
        if self._session is None:
            await self.open()
        give_up_at = None
        pause = 0.05
        while True:
            try:
                return await send()
            except RollyardError as error:
                if error.code != ErrorCode.UNAVAILABLE:
                    raise
                if self._check_alive:
                    await asyncio.to_thread(self._check_alive)
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._patience
                # A server that never answered is more likely a wrong address than an outage.
                if not self._answered_once or time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2)

    @asynccontextmanager
    async def send(
        self,
        method: str,
        route: str,
        data: bytes | AsyncIterable[bytes] | None,
        query: Query | None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try, which gives a successful reply with its body unread. `key` is sent in place of our own."""
        session = self._session or await self.open()
        query = {"namespace": self.namespace, **(query or {})}
        params = {name: str(value) for name, value in query.items() if value is not None}
        if not key and self._key_file:
            key = self._key_file.read()
        headers = {**(headers or {}), **_authorization(key)}
        with self._reaching():
            async with session.request(method, self.url + route, data=data, params=params, headers=headers) as response:
                self._answered_once = True
                if not response.ok:
                    raise self._refusal(response.status, await response.read())
                yield response

    async def _exchange(
        self, method: str, route: str, body: BaseModel | None, query: Query | None, key: str | None
    ) -> _Answer:
        data = body.model_dump_json().encode() if body else None

        async def exchange() -> _Answer:
            async with self.send(method, route, data, query, key=key) as response:
                content = await response.read()
            if content and response.content_type not in _MEDIA_TYPES:
                raise RollyardError(f"{self.url} is not a Rollyard server: it answered with {response.content_type}")
            return _Answer(content, response.content_type)

        return await self.with_retries(exchange)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise RollyardError(f"{self.url!r} is not a URL such as http://localhost:8000") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"cannot reach the Rollyard server at {self.url}: {str(error) or 'timed out'}"
            raise RollyardError(message, ErrorCode.UNAVAILABLE) from None

    def _refusal(self, status: int, content: bytes) -> RollyardError:
        try:
            problem = ErrorReply.model_validate_json(content).error
        except ValidationError:
            code = ErrorCode.UNAVAILABLE if status in (502, 503, 504) else ErrorCode.INTERNAL
            return RollyardError(f"{self.url} answered {status}: {content[:200]!r}", code)
        return RollyardError(problem.message, problem.code)


def _authorization(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def _parse(kind: type[T], text: bytes) -> T:
    reply: T = _adapter(kind).validate_json(text, extra="ignore")
    return reply


def _with_compact_steps(kind: type[T], content: bytes) -> T:
    text, attempts = compact.read_reply(content)
    reply = _parse(kind, text)
    for record, steps in zip(_records_in(reply), attempts, strict=True):
        compact.attach(record, steps)
    return reply


def _records_in(reply: Any) -> list[Rollout | AttemptRecord]:
    if isinstance(reply, Rollout):
        return [reply]
    return reply if isinstance(reply, list) else reply.rollouts
