"""Pipelines to the primary of a Redis that is not a Cluster, whichever node that is at present."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from rollyard.store.redis import keys
from rollyard.store.redis.sentinels import Primary, Sentinels

Argument = str | bytes | int | float
Command = tuple[Argument, ...]

REPLY_SECONDS = 30
_WATCH_SECONDS = 0.5
_WAIT_MS = 250
# Under REPLY_SECONDS, so that the error can say what was waited for.
_REPLICAS_SECONDS = 20
# WAIT covers only its own connection's writes. A read, or a repeated write that finds its work done, makes none, and
# could show what no replica has. A message is replicated after all that came before it, and costs no fsync.
_BARRIER: Command = ("PUBLISH", f"{keys.PREFIX}:barrier", "")


@dataclass(frozen=True)
class Replication:
    sentinels: Sequence[tuple[str, int]] = ()
    sentinel_password: str | None = field(default=None, repr=False)
    min_replicas: int = 0
    """Above 0, a reply counts only once that many replicas have what it shows, and all that Sentinel could promote."""


class PrimaryClient:
    def __init__(self, url: str, options: dict[str, Any], replication: Replication) -> None:
        self.resets = 0
        """How often the connections have been given up. Those made before may lead to a node that was replaced."""
        self._options = options
        self._min_replicas = replication.min_replicas
        self._connections: dict[bool, _Connection] = {}
        self._primary: Primary | None = None if replication.sentinels else Primary(url)
        self._problem = "no Sentinel has answered yet"
        self._looked = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        if replication.sentinels:
            sentinels = Sentinels(url, replication.sentinels, replication.sentinel_password, self._min_replicas)
            self._watcher = asyncio.create_task(self._watch(sentinels))

    async def aclose(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        for connection in list(self._connections.values()):
            await connection.close()

    async def subscription(self) -> PubSub:
        subscription: PubSub = Redis.from_url(await self._url(), **self._options).pubsub(ignore_subscribe_messages=True)
        return subscription

    async def send(self, commands: list[Command], *, is_urgent: bool) -> list[Any]:
        """One pipeline at a time of each urgency."""
        url = await self._url()
        connection = self._connections.get(is_urgent)
        if not connection or connection.is_given_up:
            old, connection = connection, _Connection(url, self._options)
            self._connections[is_urgent] = connection
            if old:
                await old.close()
        try:
            async with asyncio.timeout(REPLY_SECONDS) as connection.deadline:
                await connection.open()
                if self._min_replicas:
                    return await self._send_and_wait_for_replicas(connection, commands)
                return await connection.exchange(commands)
        except BaseException as error:
            connection.deadline = None
            if isinstance(error, exceptions.ReadOnlyError | TimeoutError) and not connection.is_given_up:
                self._reset()
            # Replies that are still to come must not be taken for those of the next commands.
            await connection.close()
            raise
        finally:
            connection.deadline = None

    async def _send_and_wait_for_replicas(self, connection: "_Connection", commands: list[Command]) -> list[Any]:
        *results, barrier, copies = await connection.exchange([*commands, _BARRIER, self._wait_command()])
        if isinstance(barrier, Exception):
            raise exceptions.ConnectionError(f"cannot wait for its replicas: {barrier}")
        give_up_at = time.monotonic() + _REPLICAS_SECONDS
        # In short turns, since a replica that has died stops being waited for.
        while not isinstance(copies, Exception) and copies < self._copies_needed():
            if copies < self._min_replicas and any(str(result).startswith("NOREPLICAS") for result in _errors(results)):
                raise exceptions.ConnectionError("too few of its replicas are in sync")
            if time.monotonic() > give_up_at:
                raise exceptions.ConnectionError(f"{copies} of its replicas answer, and {self._copies_needed()} must")
            (copies,) = await connection.exchange([self._wait_command()])
        if isinstance(copies, Exception):
            raise exceptions.ReadOnlyError(f"cannot wait for its replicas: {copies}")
        if connection.is_given_up:
            raise exceptions.ConnectionError("its primary is being replaced")
        return results

    def _copies_needed(self) -> int:
        # With fewer, a failover could promote a replica that lacks the write, while the others follow the old primary.
        return max(self._min_replicas, self._primary.successors if self._primary else 0)

    def _wait_command(self) -> Command:
        return "WAIT", self._copies_needed(), _WAIT_MS

    async def _url(self) -> str:
        if self._watcher:
            await self._looked.wait()
        if not self._primary:
            raise exceptions.ConnectionError(self._problem)
        return self._primary.url

    def _reset(self) -> None:
        self.resets += 1
        for connection in self._connections.values():
            connection.give_up()

    async def _watch(self, sentinels: Sentinels) -> None:
        try:
            while True:
                try:
                    found = await sentinels.primary()
                except exceptions.ConnectionError as error:
                    # The last primary stays in use: if it has been replaced, it lacks a replica's acknowledgement.
                    self._problem = str(error)
                else:
                    if self._primary and (not found or found.url != self._primary.url):
                        self._reset()
                    self._primary = found
                    self._problem = "the Sentinels are replacing its primary, or have not found enough replicas"
                self._looked.set()
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            with suppress(exceptions.RedisError, OSError):
                await sentinels.close()


class _Connection:
    """The client's own pipelines set a timer for each reply, and encode in Python."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        untimed: dict[str, Any] = options | {"socket_timeout": None}
        self._redis = Redis.from_url(url, **untimed)
        self._connection = self._redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        self.is_given_up = False
        self.deadline: asyncio.Timeout | None = None
        """Of the pipeline that is on its way."""

    def give_up(self) -> None:
        self.is_given_up = True
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(0)

    async def close(self) -> None:
        self.is_given_up = True
        await self._connection.disconnect(nowait=True)

    async def open(self) -> None:
        with suppress(exceptions.ConnectionError):
            # With no reply due, there is something to read only if Redis has hung up.
            if self._connection.is_connected and not await self._connection.can_read():
                return
        await self._connection.disconnect(nowait=True)
        # A replica would answer reads, with data that may be old or not there yet.
        (info,) = await self.exchange([("INFO", "replication")])
        if isinstance(info, Exception):
            raise info
        if info.get("role") == "slave":
            raise exceptions.ConnectionError("its address leads to a replica, and not to the primary")

    async def exchange(self, commands: list[Command]) -> list[Any]:
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
        await self._connection.send_packed_command(packed)
        results = []
        for command in commands:
            try:
                results.append(await self._redis.parse_response(self._connection, str(command[0])))
            except exceptions.ReadOnlyError:
                # It has become a replica. The same address may lead to the new primary on a new connection.
                raise
            except exceptions.ResponseError as error:
                results.append(error)
        return results


def _errors(results: list[Any]) -> list[Exception]:
    return [result for result in results if isinstance(result, Exception)]
