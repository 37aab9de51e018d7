"""A model server whose every reply a test can shape."""

import asyncio
import inspect
import json
import ssl
import uuid
from contextlib import asynccontextmanager

import anthropic
import openai
from aiohttp import web

from rollyard import Model
from rollyard.common.ids import TokenIds
from rollyard.gateway.engines import Generation
from tests.support.jobs import Driver

HELLO = [{"role": "user", "content": "hello"}]
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
# The tests speak plain HTTP, and each client would otherwise spend longer loading certificates than on its calls.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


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


def sglang_reply(ids, finish, **meta):
    logprobs = [[-0.5, token_id, None] for token_id in ids]
    meta = {"prompt_tokens": 3, "completion_tokens": len(ids), "output_token_logprobs": logprobs} | meta
    return {"text": "", "output_ids": ids, "meta_info": meta | {"finish_reason": {"type": finish}}}


class ScriptedModel:
    def __init__(self):
        self.name = f"model-{uuid.uuid4().hex[:8]}"
        self.requests, self.headers, self.listed = [], [], ["served"]
        self.thawed, self.unanswered_probes = asyncio.Event(), 0
        self.thawed.set()
        self.streaming, self.streamed = 0, []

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

    def take(self, seconds):
        """Each reply comes that long after its call has arrived."""

        async def answer(_):
            await asyncio.sleep(seconds)
            return vllm_reply()

        self.answer = answer

    async def sample(self, request):
        """Yields the ids of a call from ids. Tests replace this, or use `speak`."""
        for token_id in (4, 5):
            yield token_id

    def speak(self, ids, seconds_each=0):
        """Calls from ids get `ids`, from where their prompt leaves off. Each has the logprob -1 / (1 + id)."""

        async def sample(request):
            said = max(n for n in range(len(ids)) if n == 0 or request["prompt"][-n:] == ids[:n])
            for token_id in ids[said:]:
                await asyncio.sleep(seconds_each)
                yield token_id

        self.sample = sample

    async def register(self, store, **fields):
        await store.add_model(Model(**{"name": self.name, "endpoints": [self.url]} | fields))

    async def _complete(self, request):
        self.requests.append(await request.json())
        self.headers.append(request.headers)
        if self.requests[-1].get("stream"):
            return await self._stream(request, self.requests[-1])
        reply = await self.answer(self.requests[-1])
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def _stream(self, http, request):
        """As vLLM's completions. `streaming` counts those that run, and `streamed` has every id that was sent."""
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(http)
        count, finish = 0, "stop"

        async def send(ids, finish_reason):
            names = [f"token_id:{token_id}" if request["return_tokens_as_token_ids"] else "t" for token_id in ids]
            logprobs = {"tokens": names, "token_logprobs": [-1 / (1 + token_id) for token_id in ids]}
            choice = {"index": 0, "text": "", "logprobs": logprobs, "finish_reason": finish_reason}
            usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": count}
            await response.write(f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n".encode())

        self.streaming += 1
        try:
            async for token_id in self.sample(request):
                if count == request["max_tokens"]:
                    finish = "length"
                    break
                count += 1
                await send([token_id], None)
                self.streamed.append(token_id)
            await send([], finish)
            await response.write(b"data: [DONE]\n\n")
        except ConnectionResetError:
            pass
        finally:
            self.streaming -= 1
        return response

    async def _list(self, _):
        if not self.thawed.is_set():
            self.unanswered_probes += 1
            await self.thawed.wait()
        return web.json_response({"data": [{"id": each} if isinstance(each, str) else each for each in self.listed]})

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.get("/v1/models", self._list), web.post("/{path:.*}", self._complete)])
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
    defaults = {"max_retries": 0, "http_client": openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)}
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=lease.model_key, **defaults | options)


def messages_sdk(job, lease):
    """With a timeout, or it refuses to ask for a long reply without streaming."""
    http_client = anthropic.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)
    return anthropic.AsyncAnthropic(
        base_url=job.runner.url, api_key=lease.model_key, max_retries=0, timeout=99, http_client=http_client
    ).messages


def registered(*urls, **fields):
    return Model(name="policy", endpoints=list(urls), **fields)


async def generate(upstream, model, prompt=(1, 2, 3), sampling=None, experts_from=None, interrupted=None):
    generation = Generation(TokenIds.of(prompt), sampling or {}, [], experts_from)
    _, segment = await upstream.generate(model, None, generation, interrupted or asyncio.Event())
    return segment


async def interrupt_when(condition, upstream, model, **arguments):
    """The segment of a call from ids, which must come within a second of the interrupt."""
    interrupted = asyncio.Event()
    call = asyncio.create_task(generate(upstream, model, interrupted=interrupted, **arguments))
    await until(lambda: call.done() or condition())
    interrupted.set()
    async with asyncio.timeout(1):
        return await call


async def until(condition):
    """Waits for a plain or an async function to return something true."""
    async with asyncio.timeout(30):
        while not (await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(0.01)
