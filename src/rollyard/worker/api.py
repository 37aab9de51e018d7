"""The worker's HTTP calls. `http.client` reads no proxy variables."""

from __future__ import annotations

import functools
import http.client
import json
import logging
import random
import socket
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

_TIMEOUT_SECONDS = 15
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
_NEVER = threading.Event()
_threads = threading.local()

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The server answered, and asking again would not help."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            message = json.loads(body)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = repr(body[:200])
        super().__init__(f"the server answered {status}: {message}")
        self.status = status
        self.message = message


class CalledOffError(Exception):
    """The call was called off during an outage."""


@functools.lru_cache(maxsize=8)
def _parse_url(url: str) -> SplitResult:
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError(f"{url!r} is not a URL such as http://localhost:8000")
    return address


class Api:
    """Routes under /v1. Each thread keeps a connection of its own to the server alive."""

    def __init__(self, url: str, key: str, prefix: str) -> None:
        self._address = _parse_url(url)
        self._prefix = f"{self._address.path.rstrip('/')}/v1/{prefix}"
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    def post(self, route: str, body: dict[str, Any], call_off: threading.Event) -> Any:
        # Half of a surrogate pair goes as a JSON escape, which the server replaces.
        data = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        return json.loads(self.request("POST", route, data, call_off))

    def request(self, method: str, route: str, data: bytes | None = None, call_off: threading.Event = _NEVER) -> bytes:
        """The reply, however long the server is away."""
        pause, warned = 0.0, False
        while True:
            try:
                status, content = self._send(method, route, data)
            except (OSError, http.client.HTTPException) as error:
                self._connection().close()
                problem = repr(error)
            else:
                if status in (http.client.OK, http.client.NO_CONTENT):
                    return content
                # A failure of the server is never the attempt's, so it is waited out like an outage.
                if status < http.client.INTERNAL_SERVER_ERROR:
                    raise RefusedError(status, content)
                problem = f"status {status}"
            # The first failure is usually an idle connection that the server closed: no pause, and no warning.
            if pause and not warned:
                log.warning("the server is away, and %s will be sent until it is back: %s", route, problem)
                warned = True
            if call_off.wait(pause * random.uniform(0.5, 1)):
                raise CalledOffError
            pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _send(self, method: str, route: str, data: bytes | None) -> tuple[int, bytes]:
        connection = self._connection()
        connection.request(method, self._prefix + route, data, self._headers)
        response = connection.getresponse()
        return response.status, response.read()

    def _connection(self) -> http.client.HTTPConnection:
        connections: dict[str, http.client.HTTPConnection] = vars(_threads)
        host = self._address.netloc
        if host not in connections:
            kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
            connections[host] = kind(host, timeout=_TIMEOUT_SECONDS)
        return connections[host]


class JobApi(Api):
    """A job's runner routes."""

    def __init__(self, url: str, job_id: str, key: str) -> None:
        super().__init__(url, key, f"jobs/{quote(job_id, safe='')}/")
        self._polling: http.client.HTTPConnection | None = None

    def poll_leases(self, request: dict[str, Any], call_off: threading.Event) -> Any:
        """For one thread, which is to make no other calls. To end its wait, set `call_off` and call `hang_up`."""
        self._polling = self._connection()
        self._polling.timeout = _TIMEOUT_SECONDS + request["wait_seconds"]
        return self.post("leases", request, call_off)

    def hang_up(self) -> None:
        if self._polling and (connected := self._polling.sock):
            with suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)


class AttemptApi(Api):
    """An attempt's own routes."""

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url, token, "attempt")
