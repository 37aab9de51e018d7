"""A model server whose every reply a test can shape."""

import asyncio
import inspect
import uuid
from contextlib import asynccontextmanager

import openai
from aiohttp import web

from rollyard import Model
from tests.support.jobs import Driver

HELLO = [{"role": "user", "content": "hello"}]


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
        self.requests, self.headers, self.listed = [], [], ["served"]
        self.frozen, self.unanswered_probes = False, 0

    async def answer(self, request):
        """A reply's JSON, or an aiohttp response. Tests replace this."""
        return vllm_reply()

    def hold(self):
        """Keeps replies back until the event that it returns is set."""
        released = asyncio.Event()

        async def answer(_):
            await released.wait()
            return vllm_reply()

        self.answer = answer
        return released

    async def register(self, store, **fields):
        await store.add_model(Model(**{"name": self.name, "endpoints": [self.url]} | fields))

    async def _complete(self, request):
        self.requests.append(await request.json())
        self.headers.append(request.headers)
        reply = await self.answer(self.requests[-1])
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def _list(self, _):
        if self.frozen:
            self.unanswered_probes += 1
            await asyncio.Event().wait()
        return web.json_response({"data": [{"id": name} for name in self.listed]})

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


async def start(admin, model, use=None, job=None, expires=True, **registration):
    """A job on `model`, its live attempt, and that attempt's chat completions with no retries."""
    await model.register(admin, **registration)
    job = await Driver.start(admin, model={"name": model.name} | (use or {}), **job or {})
    lease = await job.next(expires=expires)
    return job, lease, sdk(job.runner.url, lease).chat.completions


def sdk(url, lease, **options):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=lease.model_key, **{"max_retries": 0} | options)


async def until(condition):
    """Waits for a plain or an async function to return something true."""
    async with asyncio.timeout(30):
        while not (await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(0.01)
