"""Google's Python SDK, unchanged, through the gateway."""

import asyncio
import base64
import importlib
import io
import json

import aiohttp
import pydantic
import pytest
from aiohttp import web

from rollyard import exports
from rollyard.cli.transcript import say_rollout
from rollyard.exports.conversations import to_conversations
from rollyard.worker.contract import GEMINI_VARIABLES, attempt_environment
from tests.support.upstream import start, vllm_reply

CALLS = [
    {"id": f"call_{a}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {a}, "b": 2}}'}}
    for a in (1, 5)
]
WORKING = {"role": "assistant", "content": "Adding\n\né\u2028", "reasoning": "two sums???", "tool_calls": CALLS}
HELLO = {"contents": [{"parts": [{"text": "hello"}]}]}
# A caller that states a short timeout gets its keep-alives sooner.
IMPATIENT = {"http_options": {"headers": {"x-stainless-timeout": "1.5"}}}


class Sums(pydantic.BaseModel):
    sums: list[int]


def add(a: int, b: int | None = None) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def genai():
    """It takes seconds to import, which only the heavy tests have."""
    return importlib.import_module("google.genai")


@pytest.fixture
async def job(admin, model, monkeypatch):
    job, lease, _ = await start(admin, model)
    job.live = lease
    for name in GEMINI_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    variables = attempt_environment(lease.model_dump(), url=job.runner.url, input_file="", result_file="")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return job


@pytest.fixture
async def client(genai, job):
    with genai.Client() as client:
        async with client.aio:
            yield client


async def streamed(client, how, **arguments):
    """The blocking and the async client each have their own reader of events."""
    if how == "blocking":
        return await asyncio.to_thread(lambda: list(client.models.generate_content_stream(model="m", **arguments)))
    return [chunk async for chunk in await client.aio.models.generate_content_stream(model="m", **arguments)]


@pytest.mark.heavy
@pytest.mark.parametrize("thoughts", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_that_calls_functions_is_one_conversation(client, job, model, stream, thoughts, capsys):
    async def answer(request):
        reply = vllm_reply("3 and 7")
        if len(request["messages"]) == 2:
            reply["choices"][0] |= {"message": WORKING, "finish_reason": "tool_calls"}
        return reply

    model.answer = answer
    config = {"system_instruction": "be brief", "tools": [add], "thinking_config": {"include_thoughts": thoughts}}
    chat = client.aio.chats.create(model="gemini-pro", config=config)
    for text in ("add them", "again"):
        if stream:
            *_, last = [chunk async for chunk in await chat.send_message_stream(text)]
        else:
            last = await chat.send_message(text)
        assert (last.text, last.usage_metadata.total_token_count) == ("3 and 7", 5)

    assert model.requests[-1]["messages"] == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "add them"},
        WORKING | {"reasoning_content": WORKING["reasoning"]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"result": 3}'},
        {"role": "tool", "tool_call_id": "call_5", "content": '{"result": 7}'},
        {"role": "assistant", "content": "3 and 7"},
        {"role": "user", "content": "again"},
    ]
    assert model.requests[0]["tools"][0]["function"]["parameters"]["properties"]["a"]["type"] == "integer"
    await job.finish(job.live, {"reward": 1})
    [rollout] = await job.rollouts()
    assert [(step.dialect, step.trainable) for step in rollout.steps] == [("gemini", True)] * 3
    assert rollout.steps[0].dropped_fields == ["tools[].functionDeclarations[].responseJsonSchema"]
    [conversation], problems = to_conversations(rollout)
    assert (len(conversation.messages), problems) == (8, [])
    say_rollout(rollout, [])
    assert "3 and 7" in capsys.readouterr().out
    for format_name in ("jsonl", "sft", "atif"):
        exports.FORMATS[format_name]([rollout], file := io.BytesIO())
        assert b"3 and 7" in file.getvalue()


@pytest.mark.heavy
async def test_an_image_structured_output_and_several_candidates(genai, client, job, model):
    async def answer(_):
        reply = vllm_reply('{"sums": [3, 7]}')
        reply["choices"].append(reply["choices"][0] | {"index": 1, "finish_reason": "length"})
        reply["usage"]["completion_tokens"] *= 2
        return reply

    model.answer, image = answer, bytes(range(256))
    reply = await client.aio.models.generate_content(
        model="m",
        contents=genai.types.Part.from_bytes(data=image, mime_type="image/png"),
        config={"response_mime_type": "application/json", "response_schema": Sums, "candidate_count": 2, "top_k": 4},
    )
    assert reply.parsed == Sums(sums=[3, 7])
    assert [candidate.finish_reason for candidate in reply.candidates] == ["STOP", "MAX_TOKENS"]
    [sent] = model.requests
    [part] = sent["messages"][0]["content"]
    assert part["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(image).decode()}"
    assert sent["response_format"]["json_schema"]["schema"] == Sums.model_json_schema()
    [rollout] = await job.rollouts()
    assert [(step.truncated, repr(step.sampling["top_k"])) for step in rollout.steps] == [(False, "4"), (True, "4")]


@pytest.mark.heavy
async def test_counting_tokens_leaves_no_step(client, job, model):
    async def answer(_):
        return {"count": 3, "tokens": [1, 2, 3]}

    model.answer = answer
    assert (await client.aio.models.count_tokens(model="m", contents="hello")).total_tokens == 3
    assert (await job.rollouts())[0].steps == []


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["blocking", "async"])
async def test_a_reply_or_an_error_after_keep_alives(genai, client, model, how):
    replies = [vllm_reply(), web.json_response({"error": {"message": "it is busy"}}, status=503)]

    async def answer(_):
        await asyncio.sleep(0.8)
        return replies.pop(0)

    model.answer = answer
    [chunk] = await streamed(client, how, contents="hello", config=IMPATIENT)
    assert chunk.text == "hi"
    with pytest.raises(genai.errors.ServerError) as raised:
        await streamed(client, how, contents="hello", config=IMPATIENT)
    assert (raised.value.code, raised.value.status, raised.value.message) == (503, "UNAVAILABLE", "it is busy")
    assert "text/event-stream" in raised.value.response.headers.values()


@pytest.mark.heavy
async def test_errors_have_googles_form_and_a_key_in_the_url_is_never_kept(admin, model, replica):
    job, lease, _ = await start(admin, model)

    async def busy(_):
        return web.json_response({"message": "it is busy"}, status=429)

    async def post(method, **query):
        url = f"{replica.url}/v1beta/models/m:{method}"
        async with aiohttp.request("POST", url, params={"key": lease.model_key} | query, json=HELLO) as response:
            return response.status, await response.text()

    assert (await post("generateContent"))[0] == 200
    assert (await post("streamGenerateContent", alt="sse"))[1].startswith("data: ")
    model.answer = busy
    for (status, text), expected, named in [
        (await post("streamGenerateContent"), (400, "INVALID_ARGUMENT"), "alt=sse"),
        (await post("generateContent"), (429, "RESOURCE_EXHAUSTED"), "it is busy"),
        (await post("embedContent"), (404, "NOT_FOUND"), "m:embedContent"),
        (await post("generateContent", key=f"{lease.model_key}x"), (401, "UNAUTHENTICATED"), "key"),
    ]:
        error = json.loads(text)["error"]
        assert (status, error["status"]) == expected
        assert named in error["message"]
        assert lease.model_key not in text
    [rollout] = await job.rollouts()
    assert lease.model_key not in rollout.model_dump_json() + replica.log.read_text()
