"""A model server whose every reply a test can shape."""

import uuid
from contextlib import asynccontextmanager

from aiohttp import web

from rollyard import Model


def vllm_reply(text="hi", prompt=(1, 2, 3), completion=(4, 5)):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
        "token_ids": list(completion),
        "logprobs": {"content": [{"token": "t", "logprob": -1 / n, "top_logprobs": []} for n in completion]},
    }
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": 1,
        "model": "served",
        "choices": [choice],
        "prompt_token_ids": list(prompt),
        "usage": usage | {"total_tokens": len(prompt) + len(completion)},
    }


class ScriptedModel:
    def __init__(self):
        self.name = f"model-{uuid.uuid4().hex[:8]}"
        self.requests, self.headers = [], []

    async def answer(self, request):
        """A reply's JSON, or an aiohttp response. Tests replace this."""
        return vllm_reply()

    async def register(self, store, **fields):
        await store.add_model(Model(**{"name": self.name, "endpoints": [self.url]} | fields))

    async def _complete(self, request):
        self.requests.append(await request.json())
        self.headers.append(request.headers)
        reply = await self.answer(self.requests[-1])
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def _list(self, _):
        return web.json_response({"data": [{"id": "served"}]})

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.get("/v1/models", self._list), web.post("/v1/{path:.*}", self._complete)])
        self.runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await self.runner.cleanup()
