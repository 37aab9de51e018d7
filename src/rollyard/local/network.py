"""Addresses and listening sockets. A child is handed its socket, so that no other program takes its port first."""

import http.client
import ipaddress
import socket
from contextlib import closing
from urllib.parse import urlsplit

from rollyard.schemas.errors import RollyardError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str = LOOPBACK, port: int = 0, *, shared: bool = False) -> socket.socket:
    """A `shared` port is one that this user has another socket on."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except (OSError, OverflowError, TypeError) as error:
        raise RollyardError(f"cannot listen on {host} port {port}: {error}. Choose another address or port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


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
