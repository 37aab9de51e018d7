"""A proxy that stores each call before it replies, and does nothing else. It runs in a process of its own.

It has Rollyard's HTTP server, client and link to Redis. It has no keys, ledger, checks on ids or compact steps.
"""

import gc
import socket
import sys
from contextlib import closing

import orjson
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from rollyard.gateway.http import Reply, read_body, send_reply
from rollyard.gateway.http_client import HttpClient
from rollyard.local.network import LOOPBACK
from rollyard.server.http_server import HttpServer
from rollyard.store.redis.link import Link


class _Recorder:
    def __init__(self, redis_url: str, model_url: str) -> None:
        self._link = Link(redis_url, None)
        self._client = HttpClient(model_url)
        self._url = f"{model_url}/v1/chat/completions"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The path names the Redis list that the call is added to."""
        request = orjson.loads(await read_body(receive))
        body = orjson.dumps(request | {"return_token_ids": True, "logprobs": True})
        with closing(await self._client.request("POST", self._url, None, body)) as response:
            reply = orjson.loads(await response.read())
        choice = reply["choices"][0]
        logprobs = [entry["logprob"] for entry in choice.pop("logprobs")["content"]]
        tokens = [reply.pop("prompt_token_ids"), choice.pop("token_ids"), logprobs]
        await self._link.call("RPUSH", scope["path"], orjson.dumps([request, reply, tokens]))
        await send_reply(send, Reply(200, orjson.dumps(reply)))


async def serve(app: ASGIApp, port: str) -> None:
    server = HttpServer(app, on_stop=lambda: None)
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    await server.serve([socket.create_server((LOOPBACK, int(port)))])


if __name__ == "__main__":
    port, *urls = sys.argv[1:]
    uvloop.run(serve(_Recorder(*urls), port))
