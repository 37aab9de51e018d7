"""Measure what each call of a 200-turn episode costs, and print the results as Markdown. See docs/benchmarks.md."""

import argparse
import asyncio
import gc
import multiprocessing
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import cache, partial
from typing import Any

import aiohttp
import orjson
import uvloop
from aiohttp import web

from benchmarks import peer
from benchmarks.gateway import contenders, load
from benchmarks.gateway.episode_floor import TOKENIZER
from benchmarks.gateway.workload import MODEL, SHAPES, Call, Tokens
from benchmarks.harness import accepts, free_port, hardware, markdown_table, run, run_benchmark, say, settle, wait_until
from rollyard.gateway.rendering.loading import load_tokenizer
from rollyard.local.network import LOOPBACK

_SHAPE = SHAPES["episode"]
_WARM_UP_TURNS = 20
_WORDS_IN_USE = 20_000
_CONTEXT_LENGTH = 1 << 18
_TARGET = 0.1
_CONTENDERS: dict[str, tuple[str, Callable[[str], AbstractAsyncContextManager[contenders.Proxy]]]] = {
    "token-in": ("Rollyard, token in", partial(contenders.rollyard, tokenizer=TOKENIZER)),
    "engine-renders": ("Rollyard, the engine renders", contenders.rollyard),
    "floor": ("A bare proxy, token in", partial(contenders.bare, module="benchmarks.gateway.episode_floor")),
    "peer": (peer.NAME, contenders.lightning),
}


class _Episode:
    """A conversation of the tokenizer's own words, and its ids as the chat template gives them."""

    def __init__(self, seed: int, turns: int) -> None:
        rng = random.Random(seed)
        weights = [1 / (rank + 3) for rank in range(_WORDS_IN_USE)]
        self.messages = []
        for _ in range(turns):
            # A reply's last token is the one that closes its turn.
            for role, length in [("user", _SHAPE.observation), ("assistant", _SHAPE.completion - 1)]:
                self.messages.append({"role": role, "content": "".join(rng.choices(_words(), weights, k=length))})
        tokenizer = _tokenizer()
        self.ids = tokenizer.encode(tokenizer.pretrained.apply_chat_template(self.messages, tokenize=False))
        self.logprobs: list[float | None] = list(array("f", (-rng.gammavariate(0.4, 2) for _ in self.ids)))
        ends = [position + 1 for position, token in enumerate(self.ids) if token in tokenizer.end_ids]
        # The template adds a system message.
        self.reply_ends = ends[2::2]


@cache
def _tokenizer() -> Any:
    return load_tokenizer(TOKENIZER)


@cache
def _spelling() -> list[str]:
    pretrained = _tokenizer().pretrained
    return list(pretrained.batch_decode([[token] for token in range(len(pretrained))]))


@cache
def _words() -> list[str]:
    words = (text for text in _spelling() if text.isascii() and text.startswith(" ") and text[1:].isalpha())
    return [word for word in words if len(_tokenizer().encode(word)) == 1][:_WORDS_IN_USE]


@cache
def _episode(name: str) -> _Episode:
    return _Episode(0, _WARM_UP_TURNS) if name == "warm" else _Episode(1, _SHAPE.turns)


class _Call(Call):
    """Its `part` names its episode."""

    def request(self) -> bytes:
        messages = _episode(self.part).messages[: 2 * self.turn + 1]
        return orjson.dumps({"model": MODEL, "messages": messages, "user": f"{self.part}-{self.turn}"})

    def tokens(self) -> Tokens:
        return Tokens(*self.ids_and_logprobs())

    def ids_and_logprobs(self) -> tuple[list[int], list[int], list[float | None]]:
        episode = _episode(self.part)
        end = episode.reply_ends[self.turn]
        start = end - _SHAPE.completion
        return episode.ids[:start], episode.ids[start:end], episode.logprobs[start:end]


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    """As vLLM does."""
    if request.path == "/v1/models":
        return web.json_response({"data": [{"id": MODEL, "max_model_len": _CONTEXT_LENGTH}]})
    body = orjson.loads(await request.content.read())
    episode, turn = body["user"].split("-")
    call = _Call(episode, 0, int(turn))
    if request.path == "/v1/chat/completions":
        if body["messages"] != orjson.loads(call.request())["messages"]:
            return web.Response(status=400, text="these are not the episode's messages")
        return web.Response(body=orjson.dumps(_chat_completion(call)), content_type="application/json")
    if body["prompt"] != call.tokens().prompt:
        return web.Response(status=400, text="these are not the episode's ids")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in _completion_events(call, body):
        await response.write(b"data: %b\n\n" % orjson.dumps(event))
    await response.write(b"data: [DONE]\n\n")
    return response


def _chat_completion(call: _Call) -> dict[str, Any]:
    prompt, completion, logprobs = call.ids_and_logprobs()
    texts = [_spelling()[token] for token in completion]
    entries = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in zip(texts, logprobs, strict=True)
    ]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(texts[:-1]), "tool_calls": []},
        "logprobs": {"content": entries},
        "finish_reason": "stop",
        "token_ids": completion,
    }
    return _reply("chat.completion", [choice], len(prompt), len(completion)) | {"prompt_token_ids": prompt}


def _completion_events(call: _Call, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    prompt, completion, logprobs = call.ids_and_logprobs()
    for start in range(0, len(completion), body["stream_interval"]):
        end = min(start + body["stream_interval"], len(completion))
        ids = completion[start:end]
        texts = [_spelling()[token] for token in ids]
        names = [f"token_id:{token}" for token in ids] if body.get("return_tokens_as_token_ids") else texts
        given = {
            "text_offset": list(range(start, end)),
            "token_logprobs": logprobs[start:end],
            "tokens": names,
            "top_logprobs": [{name: logprob} for name, logprob in zip(names, logprobs[start:end], strict=True)],
        }
        choice = {
            "index": 0,
            "text": "".join(texts),
            "logprobs": given,
            "finish_reason": "stop" if end == len(completion) else None,
            "prompt_token_ids": prompt if body.get("return_token_ids") and start == 0 else None,
            "token_ids": ids if body.get("return_token_ids") else None,
        }
        yield _reply("text_completion", [choice], len(prompt), end)
    yield _reply("text_completion", [], len(prompt), len(completion))


def _reply(kind: str, choices: list[dict[str, Any]], prompt: int, completion: int) -> dict[str, Any]:
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {"id": f"cmpl-{prompt}", "object": kind, "created": 0, "model": MODEL, "choices": choices, "usage": usage}


async def _serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(web.Server(_answer, access_log=None), LOOPBACK, port)
    await server.serve_forever()


@contextmanager
def _model_server() -> Iterator[str]:
    """Forked, so that it has the episodes already."""
    port = free_port()
    process = multiprocessing.get_context("fork").Process(target=lambda: uvloop.run(_serve(port)), daemon=True)
    process.start()
    try:
        wait_until(lambda: accepts(LOOPBACK, port), "the model server")
        yield f"http://{LOOPBACK}:{port}"
    finally:
        process.kill()


def _cpu_seconds(pids: Sequence[int]) -> float:
    """By Linux's clock for each process, since a call takes less than a tick of /proc's."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


async def _cpu_of_each_call(proxy: contenders.Proxy, episode: str, *, read_back: bool) -> list[float]:
    [attempt] = await proxy.begin(1)
    calls: list[Call] = [_Call(episode, 0, turn) for turn in range(len(_episode(episode).reply_ends))]
    caller = load.Caller(attempt, [], replies=[])
    spent = []
    async with aiohttp.ClientSession() as session:
        before = _cpu_seconds(proxy.pids)
        for call in calls:
            caller.calls = [call]
            await caller.run(session)
            now = _cpu_seconds(proxy.pids)
            spent.append(now - before)
            before = now
    await proxy.finish()
    if read_back:
        caller.calls = calls
        await load.check(proxy, [caller])
    return spent


async def _compare(names: list[str], model_url: str) -> str:
    spent = {}
    for who in names:
        name, start = _CONTENDERS[who]
        settle(3)
        say(f"{name} ...")
        async with start(model_url) as proxy:
            await _cpu_of_each_call(proxy, "warm", read_back=False)
            spent[who] = await _cpu_of_each_call(proxy, "long", read_back=who != "floor")
    rows = []
    for who, seconds in spent.items():
        figures = [f"{each * 1000:.2f}" for each in (seconds[0], seconds[-1], statistics.mean(seconds))]
        judged = ["", "", ""]
        if who != "peer" and "peer" in spent:
            ratio = sum(seconds) / sum(spent["peer"])
            judged[0] = f"{ratio:.3f}"
            if who == "token-in":
                judged[1:] = [f"at most {_TARGET}", "yes" if ratio <= _TARGET else "**no**"]
        rows.append([_CONTENDERS[who][0], *figures, *judged])
    return markdown_table(["CPU, ms", "First call", "Last call", "Mean", "Ratio", "Target", "Met"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gateway.episode", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))
    options = parser.parse_args()
    _episode("warm")
    tokens = _episode("long").reply_ends[-1]
    gc.freeze()
    with _model_server() as model_url:
        table = uvloop.run(_compare(options.contenders, model_url))
    commit = run("git", "describe", "--always", "--dirty").strip()
    print(f"{table}\n\n{_SHAPE.turns} turns and {tokens:,} tokens. Commit {commit}, on {hardware()}.")


if __name__ == "__main__":
    run_benchmark(main)
