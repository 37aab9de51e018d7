"""Looks up the server's name for all the forks. On Kubernetes each of them would send six DNS queries for it."""

from __future__ import annotations

import _socket
import math
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

# The time for which CoreDNS, by default, lets a Service's address be kept.
_KEEP_SECONDS = 5
_RENEW_SECONDS = 2


class Lookup:
    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        port = address.port or (443 if address.scheme == "https" else 80)
        # As `socket.create_connection` asks it.
        self._question = (address.hostname, port, 0, _socket.SOCK_STREAM, 0, 0)
        self._asked_at = -math.inf
        self._answer: tuple[float, list[Any]] = (-math.inf, [])  # when it expires, and the addresses
        self._lock = threading.Lock()

    def latest(self) -> tuple[tuple[Any, ...], list[Any], float]:
        """The question, its answer, and the seconds for which that holds. It never waits for a name server."""
        with self._lock:
            now = time.monotonic()
            if now - self._asked_at > _RENEW_SECONDS:
                self._asked_at = now
                threading.Thread(target=self._ask, args=[now], name="lookup", daemon=True).start()
        expires_at, addresses = self._answer
        return self._question, addresses, expires_at - now

    def _ask(self, now: float) -> None:
        # Without an answer each fork asks for itself, and gets the error.
        with suppress(OSError, UnicodeError):
            self._answer = now + _KEEP_SECONDS, _socket.getaddrinfo(*self._question)
