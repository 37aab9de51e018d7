"""The floor of `episode.py`: a proxy that goes from messages to ids and back, and stores what each call adds.

It has Rollyard's HTTP server, client and link to Redis. It has no keys, ledger or checks, and no chat template: it
takes on trust that each request adds one message to the last. It runs in a process of its own.
"""

import gc
import socket
import sys
from contextlib import closing

import orjson
import uvloop
from starlette.types import Receive, Scope, Send

from rollyard.gateway.engines.vllm import TOKENS_PER_EVENT
from rollyard.gateway.http import Reply, read_body, send_reply
from rollyard.gateway.http_client import HttpClient
from rollyard.gateway.rendering.loading import load_tokenizer
from rollyard.local.network import LOOPBACK
from rollyard.server.http_server import HttpServer
from rollyard.store.redis.link import Link

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Recorder:
    def __init__(self, redis_url: str, model_url: str) -> None:
        self._link = Link(redis_url, None)
        self._client = HttpClient(model_url)
        self._url = f"{model_url}/v1/completions"
        self._tokenizer = load_tokenizer(TOKENIZER)
        self._ids_json = bytearray()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = orjson.loads(await read_body(receive))
        messages = request["messages"]
        if len(messages) == 1:
            self._ids_json.clear()
            text = self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        else:
            text = f"\n<|im_start|>user\n{messages[-1]['content']}<|im_end|>\n<|im_start|>assistant\n"
        added = self._tokenizer.encode(text)
        self._ids_json += orjson.dumps(added)[1:-1]
        ids, logprobs = await self._generate(request["user"])
        self._ids_json += b",%b," % orjson.dumps(ids)[1:-1]
        reply = {"choices": [{"message": {"role": "assistant", "content": self._tokenizer.decode(ids[:-1])}}]}
        await self._link.call("RPUSH", scope["path"], orjson.dumps([messages[-1], reply, added, ids, logprobs]))
        await send_reply(send, Reply(200, orjson.dumps(reply)))

    async def _generate(self, user: str) -> tuple[list[int], list[float]]:
        settings = {"user": user, "return_tokens_as_token_ids": True, "stream_interval": TOKENS_PER_EVENT}
        body = b"".join([b'{"prompt":[', self._ids_json, b"],", orjson.dumps(settings)[1:]])
        with closing(await self._client.request("POST", self._url, None, body)) as response:
            events = (await response.read()).split(b"\n\n")
        ids, logprobs = [], []
        for event in events[:-2]:
            for choice in orjson.loads(event.removeprefix(b"data:"))["choices"]:
                ids += [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]]
                logprobs += choice["logprobs"]["token_logprobs"]
        return ids, logprobs


async def _serve(port: str, redis_url: str, model_url: str) -> None:
    server = HttpServer(_Recorder(redis_url, model_url), on_stop=lambda: None)
    gc.freeze()
    await server.serve([socket.create_server((LOOPBACK, int(port)))])


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
