"""The connection to Redis. Calls made while a pipeline is on its way share the next one, and with it one fsync."""

import asyncio
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, ParamSpec, TypeVar

from redis import exceptions
from redis.asyncio import Redis

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store import keys

P = ParamSpec("P")
T = TypeVar("T")
Argument = str | bytes | int | float

_PIPELINE_LENGTH = 512
_PATIENCE_SECONDS = 3600
_PASSING = (
    OSError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
)


class RedisFullError(RollyardError):
    def __init__(self) -> None:
        advice = "new work waits until you delete finished jobs or raise its maxmemory"
        super().__init__(f"Redis is full: {advice}", ErrorCode.UNAVAILABLE)


class Script:
    """One file of `lua/`. Its `-- keys:` line names the keys that it may touch."""

    def __init__(self, name: str, *, when_full: bool = True) -> None:
        """A script runs `when_full` unless it brings new work: what is running must be able to finish."""
        folder = files("rollyard.store") / "lua"
        body = (folder / f"{name}.lua").read_text()
        declared = re.findall(r"^-- keys: (.+)$", body, re.MULTILINE)[0].split()
        self.key_names = keys.JOB_KEYS if declared == ["all"] else tuple(declared)
        table = ", ".join(f"{name} = KEYS[{i}]" for i, name in enumerate(self.key_names, 1))
        preludes = ["_shared", "_calls"] if name.endswith("_call") else ["_shared"]
        prelude = "\n".join((folder / f"{part}.lua").read_text() for part in preludes)
        self.source = (
            f"#!lua{' flags=allow-oom' * when_full}\n"
            f"local K, WAKE_CHANNEL = {{{table}}}, '{keys.WAKE_CHANNEL}'\n"
            f"{prelude}\n{body}"
        )
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class Link:
    def __init__(self, url: str, password: str | None) -> None:
        # RESP2 gives replies one shape on every server and client version.
        self.redis: Redis = Redis.from_url(
            url, password=password, protocol=2, socket_timeout=30, socket_connect_timeout=5
        )
        self._waiting: list[tuple[tuple[Argument, ...], asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
        await self.redis.aclose()

    async def call(self, *command: Argument) -> Any:
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((command, reply))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_waiting())
        return await reply

    async def run(self, script: Script, tag: str, *arguments: Argument) -> Any:
        names = [keys.key(tag, name) for name in script.key_names]
        try:
            return await self.call("EVALSHA", script.sha, len(names), *names, *arguments)
        except exceptions.NoScriptError:
            return await self.call("EVAL", script.source, len(names), *names, *arguments)

    async def fields(self, tag: str, name: str, wanted: list[str]) -> dict[str, bytes]:
        """Those of the wanted fields that a hash has."""
        found: dict[str, bytes] = {}
        for start in range(0, len(wanted), 1000):
            part = wanted[start : start + 1000]
            values = await self.call("HMGET", keys.key(tag, name), *part)
            found.update((field, value) for field, value in zip(part, values, strict=True) if value is not None)
        return found

    async def _send_waiting(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting[:_PIPELINE_LENGTH], self._waiting[_PIPELINE_LENGTH:]
                pipeline = self.redis.pipeline(transaction=False)
                for command, _ in batch:
                    pipeline.execute_command(*command)
                try:
                    results = await pipeline.execute(raise_on_error=False)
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
            self._sender = None


def _translated(error: Exception) -> Exception:
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFullError()
    if isinstance(error, _PASSING) or str(error).startswith(("MISCONF", "BUSY", "NOREPLICAS")):
        return RollyardError(f"Redis is not available: {error}", ErrorCode.UNAVAILABLE)
    return error


async def patiently(call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Wait out an outage of Redis, on behalf of a caller that would not retry for long by itself."""
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await call(*args, **kwargs)
        except RollyardError as error:
            if error.code != ErrorCode.UNAVAILABLE or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(0.25)
