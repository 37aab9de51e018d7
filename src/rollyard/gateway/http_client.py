"""HTTP/1.1 requests to one model server, on httptools' parser. It takes a fifth of the CPU of aiohttp's client."""

import asyncio
import functools
import itertools
import socket
import ssl
import time
from collections.abc import AsyncGenerator
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httptools
from aiohappyeyeballs import AddrInfoType, start_connection

_CONNECT_SECONDS = 10
# An address that is silent for this long is raced against the name's next one.
_NEXT_ADDRESS_SECONDS = 0.25
_DNS_SECONDS = 10
# Idle connections are dropped before uvicorn, which most engines run on, would drop them under a request.
_IDLE_SECONDS = 4


class Response:
    """Filled in as it arrives. Reading it raises OSError if the connection ends before it does."""

    def __init__(self, connection: "_Connection") -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes] = []
        self.is_whole = False
        self.error: OSError | None = None
        self._connection = connection
        self._changed: asyncio.Future[None] | None = None

    async def read_head(self) -> None:
        while not self.status:
            await self._change()

    async def read(self) -> bytes:
        while not self.is_whole:
            await self._change()
        return b"".join(self.pieces)

    async def stream(self) -> AsyncGenerator[bytes]:
        while self.pieces or not self.is_whole:
            if self.pieces:
                pieces, self.pieces = self.pieces, []
                yield b"".join(pieces)
            else:
                await self._change()

    def close(self) -> None:
        """Closing an unfinished response closes its connection, which engines take as an abort."""
        if not self.is_whole:
            self._connection.abort("the request was given up")

    def notify(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def _change(self) -> asyncio.Future[None]:
        if self.error:
            raise self.error
        self._changed = asyncio.get_running_loop().create_future()
        return self._changed


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are the parser's callbacks."""

    def __init__(self, client: "HttpClient") -> None:
        self._client = client
        self._parser: httptools.HttpResponseParser | None = None
        self._response: Response | None = None
        self._is_reusable = False

    def send(self, head: bytes, body: bytes) -> Response:
        self._response = Response(self)
        # A parser of its own, so that nothing left of the last reply can become part of this one.
        self._parser = httptools.HttpResponseParser(self)
        self._is_reusable = False
        # Python 3.12's own loop spins for ever on an empty piece.
        self.transport.writelines((head, body) if body else (head,))
        return self._response

    def abort(self, reason: str) -> None:
        if self._response:
            self._response.error = ConnectionError(reason)
            self._response.notify()
        self._response = self._parser = None
        self._client.forget(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if (response := self._response) and not error and _ends_with_its_connection(response):
            response.is_whole = True
        self.abort(str(error or "the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        response, parser = self._response, self._parser
        if not response or not parser:
            self.abort("the server sent what was not asked for")
            return
        try:
            parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort(f"its reply is not HTTP: {error}")
            return
        response.notify()
        if response.is_whole:
            self._response = self._parser = None
            # A server may refuse a request before it has read all of it.
            if self._is_reusable and not self.transport.get_write_buffer_size():
                self._client.keep(self)
            else:
                self.abort("the reply has ended")

    def on_message_begin(self) -> None:
        assert self._response
        if self._response.is_whole:
            raise ValueError("one request got two replies")
        self._response.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._response
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._response
        assert self._parser
        # One below 200 only says that the reply is still to come.
        if (status := self._parser.get_status_code()) >= 200:
            self._response.status = status

    def on_body(self, piece: bytes) -> None:
        assert self._response
        self._response.pieces.append(piece)

    def on_message_complete(self) -> None:
        assert self._response
        assert self._parser
        self._response.is_whole = self._response.status != 0
        self._is_reusable = self._parser.should_keep_alive()


class HttpClient:
    """For the URLs of one scheme, host and port. It has as many connections as it has requests in flight."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._connections: set[_Connection] = set()
        self._idle_since: dict[_Connection, float] = {}
        self._expiry: asyncio.TimerHandle | None = None
        self._lookup: asyncio.Task[list[AddrInfoType]] | None = None
        self._looked_up_at = 0.0
        self._turns = itertools.count()

    async def request(self, method: str, url: str, key: str | None, body: bytes) -> Response:
        """Sends JSON. Raises OSError if it cannot connect. The caller must close the response."""
        head = b"%bcontent-length: %d\r\n\r\n" % (_head(method, url, key), len(body))
        connection = self._take_idle() or await self._connect()
        return connection.send(head, body)

    def close(self, reason: str) -> None:
        """Fails the requests that are in flight. Later ones open new connections."""
        for connection in list(self._connections):
            connection.abort(reason)

    def keep(self, connection: _Connection) -> None:
        self._idle_since[connection] = time.monotonic()
        if not self._expiry:
            self._expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_expired)

    def forget(self, connection: _Connection) -> None:
        self._connections.discard(connection)
        self._idle_since.pop(connection, None)

    def _take_idle(self) -> _Connection | None:
        while self._idle_since:
            connection, since = self._idle_since.popitem()
            if time.monotonic() < since + _IDLE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.abort("it was idle")
        return None

    def _close_expired(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        for connection in [connection for connection, since in self._idle_since.items() if since < oldest]:
            connection.abort("it was idle")
        self._expiry = asyncio.get_running_loop().call_later(1, self._close_expired) if self._idle_since else None

    async def _connect(self) -> _Connection:
        loop = asyncio.get_running_loop()
        options: dict[str, Any] = {}
        if self._url.scheme == "https":
            options = {"ssl": _tls_context(), "server_hostname": self._url.hostname}
        async with asyncio.timeout(_CONNECT_SECONDS):
            addresses = await self._addresses()
            if len(addresses) == 1:
                # The loop connects with less CPU by itself.
                options["host"], options["port"] = addresses[0][4][:2]
            else:
                options["sock"] = await _first_to_connect(addresses)
            _, connection = await loop.create_connection(lambda: _Connection(self), **options)
        if connection.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._connections.add(connection)
        return connection

    async def _addresses(self) -> list[AddrInfoType]:
        """A burst of new connections shares one lookup. Each begins at the next address, which spreads them."""
        if not self._lookup or time.monotonic() > self._looked_up_at + _DNS_SECONDS:
            self._looked_up_at = time.monotonic()
            self._lookup = asyncio.create_task(self._look_up())
        addresses = await asyncio.shield(self._lookup)
        first = next(self._turns) % len(addresses)
        return addresses[first:] + addresses[:first]

    async def _look_up(self) -> list[AddrInfoType]:
        try:
            port = self._url.port or (443 if self._url.scheme == "https" else 80)
            found = await asyncio.get_running_loop().getaddrinfo(self._url.hostname, port, type=socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            self._lookup = None
            raise ConnectionError(f"cannot look up {self._url.hostname}: {error}") from None
        return list(found)


async def _first_to_connect(addresses: list[AddrInfoType]) -> socket.socket:
    try:
        return await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    except RuntimeError as error:  # uvloop raises it for some failed connections.
        raise ConnectionError(str(error)) from None


def _ends_with_its_connection(response: Response) -> bool:
    return bool(response.status) and not response.headers.keys() & {b"content-length", b"transfer-encoding"}


@functools.lru_cache(maxsize=1024)
def _head(method: str, url: str, key: str | None) -> bytes:
    """All but the length."""
    parts = urlsplit(url)
    target = quote(parts.path, safe="%/:@!$&'()*+,;=")
    host = parts.netloc if parts.netloc.isascii() else parts.netloc.encode("idna").decode()
    lines = [
        f"{method} {target} HTTP/1.1",
        f"host: {host}",
        "user-agent: rollyard",
        "accept: */*",
        "accept-encoding: identity",
        "content-type: application/json",
    ]
    if key:
        lines.append(f"authorization: Bearer {key}")
    if not all(line.isprintable() for line in lines):
        raise ConnectionError("its key or its URL holds a line break or another character that cannot be sent")
    return "".join(f"{line}\r\n" for line in lines).encode()


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
