"""Refusing data that a newer version wrote, and keeping older versions away from ours."""

import asyncio
from contextlib import suppress

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, RedisFullError

# On a Redis Cluster, so that a server can start while the node with the original is away.
_COPY = keys.key(keys.REGISTRY_TAG, "format")
_PATIENCE_SECONDS = 2


async def claim_format(link: Link) -> None:
    if not link.node_of(keys.REGISTRY_TAG):
        await _claim(link, keys.FORMAT_KEY)
        return
    copied = await link.call("GET", _COPY) or b"0"
    keys.check_format(copied)
    if int(copied) < keys.FORMAT:
        await _claim(link, keys.FORMAT_KEY)
        await _claim(link, _COPY)
        return
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(_claim(link, keys.FORMAT_KEY), _PATIENCE_SECONDS)
    except RollyardError as error:
        if error.code != ErrorCode.UNAVAILABLE:
            raise


async def _claim(link: Link, key: str) -> None:
    found = await link.call("GET", key) or b"0"
    keys.check_format(found)
    if int(found) < keys.FORMAT:
        # From now on an older server, which could not read all that we write, refuses to start.
        # A full Redis must not keep us from starting, since it is through us that jobs are deleted.
        with suppress(RedisFullError):
            await link.call("SET", key, keys.FORMAT)
