"""Finding the server, for a plug-in that another program loads."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.schemas.errors import RollyardError


@contextmanager
def find_server(url: str | None, context: str | None, namespace: str | None) -> Iterator[tuple[str, str | None]]:
    """The server at `url` or in the cluster of `context`; with neither, at $ROLLYARD_URL or in the current context.

    It gives a URL that lasts for the block, and the key if that came from the cluster.
    """
    if url and context:
        raise RollyardError("choose one server: a url, or a cluster's context")
    address = url or ("" if context else os.environ.get("ROLLYARD_URL", ""))
    if address:
        yield address, None
        return
    # Slow to import, and not needed with a URL.
    from rollyard.kube.discovery import cluster_server

    with cluster_server(context, namespace) as found:
        yield found


@asynccontextmanager
async def connect(url: str | None, context: str | None, namespace: str | None) -> AsyncIterator[AsyncRolloutStore]:
    """A store on the server that `find_server` finds."""
    held = ExitStack()
    try:
        address, key = await asyncio.to_thread(held.enter_context, find_server(url, context, namespace))
        async with AsyncRolloutStore.connect(address, key=key, namespace=namespace) as store:
            yield store
    finally:
        await asyncio.to_thread(held.close)
