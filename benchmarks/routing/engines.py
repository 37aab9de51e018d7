"""Mock engines with a bounded prefix cache and a limited throughput. They sleep for as long as the work would take.

A message's text is its name and its length in tokens, so a long prompt costs the benchmark nothing.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from cachetools import LRUCache

from rollyard.local.network import LOOPBACK

CACHE_TOKENS = 256_000
REPLY_TOKENS = 200
# At a speed of 1. Slow enough that the server's own time counts for little, even on a busy machine.
_PREFILL_TOKENS_PER_SECOND = 50_000
_DECODE_TOKENS_PER_SECOND = 5_000
_SHORTEST_CALL_SECONDS = 0.3

Message = dict[str, str]


def message(role: str, name: str, tokens: int) -> Message:
    return {"role": role, "content": f"{name} {tokens}"}


def length(message: Message) -> int:
    return int(message["content"].split()[-1])


class Engine:
    def __init__(self, speed: float) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._speed = speed
        self._busy_until = 0.0
        self._cache: LRUCache[tuple[str, ...], int] = LRUCache(CACHE_TOKENS, lambda tokens: tokens)

    async def generate(self, prompt: list[Message], reply: Message) -> None:
        messages = [*prompt, reply]
        prefixes = [tuple(each["content"] for each in messages[:end]) for end in range(1, len(messages) + 1)]
        cached = sum(self._cache[prefix] for prefix in itertools.takewhile(self._cache.__contains__, prefixes[:-1]))
        # From the end, so that a conversation's tail is evicted before its start.
        for prefix, each in reversed(list(zip(prefixes, messages, strict=True))):
            self._cache[prefix] = length(each)
        total = sum(map(length, prompt))
        self.prompt_tokens += total
        self.cached_tokens += cached

        work = (total - cached) / _PREFILL_TOKENS_PER_SECOND + length(reply) / _DECODE_TOKENS_PER_SECOND
        now = time.monotonic()
        self._busy_until = max(now, self._busy_until) + work / self._speed
        await asyncio.sleep(max(self._busy_until - now, _SHORTEST_CALL_SECONDS / self._speed))


class Fleet:
    """Each engine has a URL, and so have two load balancers in front of them all: `per-call` and `per-rollout`."""

    def __init__(self, speeds: Sequence[float]) -> None:
        self.engines = [Engine(speed) for speed in speeds]
        self.last_engines: dict[int, int] = {}
        """By rollout number, which a request gives as its `user`."""
        self._turns = itertools.count()
        self._port = 0

    def url(self, name: str | int) -> str:
        return f"http://{LOOPBACK}:{self._port}/{name}/v1"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes([web.get("/{name}/v1/models", _list), web.post("/{name}/v1/chat/completions", self._complete)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, 0, backlog=1024).start()
            self._port = runner.addresses[0][1]
            yield
        finally:
            await runner.cleanup()

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        number = int(body["user"])
        match request.match_info["name"]:
            case "per-call":
                index = next(self._turns) % len(self.engines)
            case "per-rollout":
                index = number % len(self.engines)
            case name:
                index = int(name)
        self.last_engines[number] = index
        reply = message("assistant", f"reply-{number}", REPLY_TOKENS)
        await self.engines[index].generate(body["messages"], reply)
        choice: dict[str, Any] = {"index": 0, "message": reply, "finish_reason": "stop"}
        return web.json_response({"id": "mock", "object": "chat.completion", "model": "mock", "choices": [choice]})


async def _list(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "mock"}]})
