"""The connection to Redis. Calls made while a pipeline is on its way share the next one, and with it one fsync."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.primary import REPLY_SECONDS, Command, PrimaryClient, Replication
from rollyard.store.redis.primary import Argument as Argument
from rollyard.store.redis.scripts import Script

P = ParamSpec("P")
T = TypeVar("T")
_Call = tuple[Command, asyncio.Future[Any]]
_Queue = tuple[str, bool]
"""A node, and whether the calls are urgent."""

_PIPELINE_LENGTH = 512
_PROBE_WRITE = Script("redis/probe_write")
_PROBE_SECONDS = 2
_PATIENCE_SECONDS = 3600
_PASSING = (
    OSError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
)


class RedisFullError(RollyardError):
    def __init__(self) -> None:
        advice = "new work waits until you raise its maxmemory or delete jobs, whose queued tasks take room too"
        super().__init__(f"Redis is full: {advice}", ErrorCode.UNAVAILABLE)


class Link:
    """To one Redis, to the primary that Sentinels name, or to the Redis Cluster that the URL's node is part of."""

    def __init__(self, url: str, password: str | None, replication: Replication | None = None) -> None:
        self._url = url
        self._replication = replication or Replication()
        # RESP2 gives replies one shape on every server and client version.
        self._options: dict[str, Any] = {
            "password": password,
            "protocol": 2,
            "socket_timeout": REPLY_SECONDS,
            "socket_connect_timeout": 5,
        }
        self._redis: PrimaryClient | RedisCluster | None = None
        self._connecting = asyncio.Lock()
        # Each node has its own queue and pipelines, so that one which is away holds up and fails only its own calls.
        self._waiting: dict[_Queue, list[_Call]] = {}
        self._senders: dict[_Queue, asyncio.Task[None]] = {}

    async def close(self) -> None:
        for sender in self._senders.values():
            sender.cancel()
        if self._redis:
            await self._redis.aclose()

    @property
    def resets(self) -> int:
        """Grows when the primary may have changed, so that a subscription should be made again."""
        return self._redis.resets if isinstance(self._redis, PrimaryClient) else 0

    async def call(self, *command: Argument, is_urgent: bool = False) -> Any:
        redis = self._redis or await self._connect()
        queue = ("" if isinstance(redis, PrimaryClient) else _node_for(redis, command), is_urgent)
        reply = asyncio.get_running_loop().create_future()
        if queue not in self._senders:
            self._waiting[queue] = []
            self._senders[queue] = asyncio.create_task(self._send_waiting(redis, queue))
        self._waiting[queue].append((command, reply))
        return await reply

    def node_of(self, tag: str) -> str:
        """The name of the Redis Cluster node that has a tag's keys. It is empty if there is only one Redis."""
        return _node_for(self._redis, ("GET", keys.key(tag, ""))) if isinstance(self._redis, RedisCluster) else ""

    async def subscription(self) -> PubSub:
        redis = self._redis or await self._connect()
        if isinstance(redis, PrimaryClient):
            return await redis.subscription()
        # Every node hears every message. A random one, so that the next try passes over a node that is away.
        return redis.pubsub(redis.get_random_node(), ignore_subscribe_messages=True)

    async def run(self, script: Script, tag: str, *arguments: Argument) -> Any:
        names = _key_names(script, tag)
        # A replica whose sign of life waited behind a burst of calls would be taken for dead, and would hold them all.
        is_urgent = tag == keys.REGISTRY_TAG
        try:
            return await self.call("EVALSHA", script.sha, len(names), *names, *arguments, is_urgent=is_urgent)
        except exceptions.NoScriptError:
            return await self.call("EVAL", script.source, len(names), *names, *arguments, is_urgent=is_urgent)

    async def fields(self, tag: str, name: str, wanted: list[str]) -> dict[str, bytes]:
        """Those of the wanted fields that a hash has."""
        found: dict[str, bytes] = {}
        for start in range(0, len(wanted), 1000):
            part = wanted[start : start + 1000]
            values = await self.call("HMGET", keys.key(tag, name), *part)
            found.update((field, value) for field, value in zip(part, values, strict=True) if value is not None)
        return found

    async def check_writes(self) -> None:
        """Raises an error that says why, unless a write would be acknowledged: on a Redis Cluster, by any node."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                redis = self._redis or await self._connect()
        except TimeoutError as error:
            raise _translated(error) from None
        tags = [keys.REGISTRY_TAG] if isinstance(redis, PrimaryClient) else _tag_on_each_node(redis)
        results = await asyncio.gather(*map(self._probe, tags), return_exceptions=True)
        if all(results):
            raise _translated(results[0]) from None  # type: ignore[arg-type]

    async def _probe(self, tag: str) -> None:
        async with asyncio.timeout(_PROBE_SECONDS):
            await self.run(_PROBE_WRITE, tag)

    async def memory(self) -> list[dict[str, int]]:
        """INFO memory of each primary."""
        redis = self._redis or await self._connect()
        if isinstance(redis, PrimaryClient):
            return [await self.call("INFO", "memory")]
        nodes = sorted(redis.get_primaries(), key=lambda node: node.name)
        try:
            asked = (redis.execute_command("INFO", "memory", target_nodes=node) for node in nodes)
            return list(await asyncio.gather(*asked))
        except Exception as error:
            raise _translated(error) from None

    async def _connect(self) -> PrimaryClient | RedisCluster:
        async with self._connecting:
            try:
                self._redis = self._redis or await _client(self._url, self._options, self._replication)
            except Exception as error:
                raise _translated(error) from None
            return self._redis

    async def _send_waiting(self, redis: PrimaryClient | RedisCluster, queue: _Queue) -> None:
        waiting = self._waiting[queue]
        try:
            while batch := waiting[:_PIPELINE_LENGTH]:
                del waiting[:_PIPELINE_LENGTH]
                commands = [command for command, _ in batch]
                try:
                    if isinstance(redis, PrimaryClient):
                        results = await redis.send(commands, is_urgent=queue[1])
                    else:
                        results = await _send_to_cluster(redis, commands)
                except Exception as error:
                    results = [error] * len(batch)
                for (_, reply), result in zip(batch, results, strict=True):
                    if reply.cancelled():
                        continue
                    if isinstance(result, Exception):
                        reply.set_exception(_translated(result))
                    else:
                        reply.set_result(result)
        finally:
            del self._senders[queue], self._waiting[queue]


async def _send_to_cluster(cluster: RedisCluster, commands: list[Command]) -> list[Any]:
    pipeline = cluster.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return await pipeline.execute(raise_on_error=False)


async def _client(url: str, options: dict[str, Any], replication: Replication) -> PrimaryClient | RedisCluster:
    if replication.sentinels:
        return PrimaryClient(url, options, replication)
    async with Redis.from_url(url, **options) as probe:
        if not (await probe.info("cluster")).get("cluster_enabled"):
            return PrimaryClient(url, options, replication)
    if replication.min_replicas:
        raise RollyardError("the server cannot wait for a Redis Cluster's replicas: unset ROLLYARD_REDIS_MIN_REPLICAS")
    return await RedisCluster.from_url(
        url,
        **options,
        # Callers decide what to send again, as with one node. Redirections are still followed.
        retry=Retry(NoBackoff(), 0),
        require_full_coverage=False,
        # The URL's name may be all that still holds once every node has a new address.
        dynamic_startup_nodes=False,
    )


@functools.lru_cache(maxsize=4096)
def _key_names(script: Script, tag: str) -> tuple[str, ...]:
    return tuple(keys.key(tag, name) for name in script.key_names)


def _node_for(cluster: RedisCluster, command: Command) -> str:
    """Picks only the queue: the client routes each command itself."""
    position = 3 if command[0] in ("EVAL", "EVALSHA") else 1
    with suppress(IndexError, exceptions.SlotNotCoveredError):
        if node := cluster.get_node_from_key(str(command[position])):
            return node.name
    return ""


def _tag_on_each_node(cluster: RedisCluster) -> list[str]:
    return list({_node_for(cluster, ("GET", str(tag))): str(tag) for tag in range(64)}.values())


def _translated(error: Exception) -> Exception:
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFullError()
    if isinstance(error, _PASSING) or str(error).startswith(("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN")):
        return RollyardError(f"Redis is not available: {str(error) or 'it timed out'}", ErrorCode.UNAVAILABLE)
    return error


async def with_retries(call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Wait out an outage of Redis, on behalf of a caller that would not retry for long by itself."""
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await call(*args, **kwargs)
        except RollyardError as error:
            if error.code != ErrorCode.UNAVAILABLE or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(0.25)
