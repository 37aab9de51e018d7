"""A proxy that does the least that Rollyard's guarantees demand of a call. It runs in a process of its own.

It checks a signed key, notes the call durably before sending it on, checks and packs the ids and logprobs, and stores
the call compressed, if its note is still there, before it replies. It shares no prefixes between calls, and has no
dialects, routing, limits, weight versions, retries or metrics.
"""

import hmac
import math
import os
import struct
import sys
from array import array
from contextlib import closing
from typing import Any

import orjson
import uvloop
import zstandard
from starlette.types import Receive, Scope, Send

from benchmarks.gateway import bare
from benchmarks.gateway.workload import Tokens
from rollyard.gateway.http import Reply, read_body, send_reply
from rollyard.gateway.http_client import HttpClient
from rollyard.store.redis.link import Link

_SECRET = b"for the benchmark alone"
_STORE = "return redis.call('HDEL', KEYS[1], ARGV[1]) == 1 and redis.call('RPUSH', KEYS[2], ARGV[2])"
_COUNTS = struct.Struct("<II")
_COMPRESSOR = zstandard.ZstdCompressor(
    compression_params=zstandard.ZstdCompressionParameters.from_level(1, write_content_size=1, min_match=7)
)


def key_for(path: str) -> str:
    return hmac.digest(_SECRET, path.encode(), "sha256").hex()


def unpack(entry: bytes) -> tuple[dict[str, Any], dict[str, Any], Tokens]:
    """A stored call's request, reply and tokens."""
    data = zstandard.decompress(entry)
    prompt, completion = _COUNTS.unpack_from(data)
    layout = struct.Struct(f"={prompt + completion}I{completion}d")
    numbers = list(layout.unpack_from(data, _COUNTS.size))
    request, reply = orjson.loads(data[_COUNTS.size + layout.size :])
    return request, reply, Tokens(numbers[:prompt], numbers[prompt:-completion], numbers[-completion:])


def _take_tokens(reply: dict[str, Any]) -> bytes:
    choice, usage = reply["choices"][0], reply["usage"]
    prompt, completion = array("I", reply.pop("prompt_token_ids")), array("I", choice.pop("token_ids"))
    logprobs = [entry["logprob"] for entry in choice.pop("logprobs")["content"]]
    if len(prompt) != usage["prompt_tokens"] or not len(completion) == len(logprobs) == usage["completion_tokens"]:
        raise ValueError("the ids, the logprobs and the usage disagree")
    if not math.isfinite(sum(logprobs)):
        raise ValueError("a logprob is not finite")
    return b"".join([_COUNTS.pack(len(prompt), len(completion)), prompt, completion, array("d", logprobs)])


class _Recorder:
    def __init__(self, redis_url: str, model_url: str) -> None:
        self._link = Link(redis_url, None)
        self._client = HttpClient(model_url)
        self._url = f"{model_url}/v1/chat/completions"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The path names the Redis list that the call is added to."""
        path, name = scope["path"], os.urandom(6)
        key = dict(scope["headers"]).get(b"authorization", b"").removeprefix(b"Bearer ")
        if not hmac.compare_digest(key, key_for(path).encode()):
            await send_reply(send, Reply(401, b"{}"))
            return
        request = orjson.loads(await read_body(receive))
        await self._link.call("HSET", "pending", name, path)
        body = orjson.dumps(request | {"return_token_ids": True, "logprobs": True})
        with closing(await self._client.request("POST", self._url, None, body)) as response:
            reply = orjson.loads(await response.read())
        entry = _COMPRESSOR.compress(_take_tokens(reply) + orjson.dumps([request, reply]))
        is_stored = await self._link.call("EVAL", _STORE, 2, "pending", path, name, entry)
        await send_reply(send, Reply(200, orjson.dumps(reply)) if is_stored else Reply(503, b"{}"))


if __name__ == "__main__":
    port, *urls = sys.argv[1:]
    uvloop.run(bare.serve(_Recorder(*urls), port))
