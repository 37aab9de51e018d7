"""How long a request may have waited before the server began it."""

import asyncio
import socket
import time

from rollyard.local.network import listen
from rollyard.store.servers.arrivals import Arrivals
from tests.support.upstream import until


async def test_a_wait_through_several_stalls_counts_from_before_the_first():
    arrivals, estimates = Arrivals(), []

    async def begin(_, writer):
        estimates.append(arrivals.caught_up_at)
        writer.close()

    arrivals.listener = listen()
    async with await asyncio.start_server(begin, sock=arrivals.listener):
        watcher = asyncio.create_task(arrivals.keep_catching_up())
        first = arrivals.caught_up_at
        await until(lambda: arrivals.caught_up_at > first)
        with socket.create_connection(arrivals.listener.getsockname()):
            came_at = time.monotonic()
            while not estimates:
                time.sleep(0.25)
                await asyncio.sleep(0)
        assert first < estimates[0] < came_at
        await until(lambda: arrivals.caught_up_at > came_at)
        watcher.cancel()
