"""Whether this server can write, and whether requests should be sent to it."""

import asyncio
import socket
from contextlib import suppress

import aiohttp

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.server.services import Services

# With the check of Redis, within the 5 s that the chart's probe waits.
_PEERS_SECONDS = 2


async def check_ready(services: Services, *, last_resort: bool) -> None:
    if not services.ready:
        raise RollyardError("the server is waiting for Redis", ErrorCode.UNAVAILABLE)
    try:
        await services.store.link.check_writes()
    except RollyardError:
        # A Service with no ready pod refuses connections, whereas a server makes its callers wait for Redis.
        if not last_resort or await _any_peer_can_write(services.settings.peers_host, services.settings.port):
            raise


async def _any_peer_can_write(host: str | None, port: int) -> bool:
    if not host:
        return False
    with suppress(OSError):
        async with asyncio.timeout(_PEERS_SECONDS), aiohttp.ClientSession() as session:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            peers = {f"[{address[0]}]" if family == socket.AF_INET6 else address[0] for family, *_, address in found}
            urls = [f"http://{peer}:{port}/readyz" for peer in peers]
            asked = [asyncio.create_task(_is_ready(session, url)) for url in urls]
            try:
                for answer in asyncio.as_completed(asked):
                    if await answer:
                        return True
            finally:
                for task in asked:
                    task.cancel()
    return False


async def _is_ready(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get(url, allow_redirects=False) as reply:
            return reply.status == 200
    return False
