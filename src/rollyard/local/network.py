"""Addresses and listening sockets. A child is handed its socket, so that no other program takes its port first."""

import http.client
import ipaddress
import socket
from contextlib import closing
from urllib.parse import urlsplit

from rollyard.schemas.errors import RollyardError

LOOPBACK = "127.0.0.1"
_BACKLOG = 2048


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    listener = bind(host, port)
    start_listening(listener)
    return listener


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Connections are refused until `start_listening`. A `shared` port is one that this user has another socket on."""
    try:
        try:
            return _bound(host, port, shared=shared, reuse_address=False)
        except OSError:
            # Closed connections may linger on the port. Not tried first, since others can then bind it until we listen.
            return _bound(host, port, shared=shared, reuse_address=True)
    except (OSError, OverflowError, TypeError) as error:
        raise _cannot_listen(host, port, error) from None


def _bound(host: str, port: int, *, shared: bool, reuse_address: bool) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind((host, port))
    except BaseException:
        listener.close()
        raise
    return listener


def start_listening(listener: socket.socket) -> None:
    # Its connections inherit this, and so do not keep the port from the next server.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: Exception) -> RollyardError:
    return RollyardError(f"cannot listen on {host} port {port}: {error}. Choose another address or port")


def url_of(listener: socket.socket) -> str:
    """Where this machine reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def answers(url: str, route: str) -> bool:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=5)) as connection:
        try:
            connection.request("GET", route)
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False
