import json

import openai
import pytest
from aiohttp import web

from tests.support.jobs import VERIFIER
from tests.support.upstream import HELLO, sdk, start, until, vllm_reply

ASK = {"model": "any", "messages": HELLO}


async def test_a_change_to_the_registry_reaches_every_replica(admin, model, replica):
    _, lease, _ = await start(admin, model)
    chat = sdk(replica.url, lease).chat.completions
    await chat.create(**ASK)
    await model.register(admin, served_name="renamed")

    async def followed():
        await chat.create(**ASK)
        return model.requests[-1]["model"] == "renamed"

    await until(followed)


async def test_upstream_errors_pass_through(admin, model):
    _, _, chat = await start(admin, model)
    body = {"error": {"message": "slow down", "code": 429}, "extra": [1]}

    async def refuse(_):
        return web.json_response(body, status=429, headers={"retry-after": "7"})

    model.answer = refuse
    with pytest.raises(openai.RateLimitError) as raised:
        await chat.create(**ASK, stream=True)
    assert (raised.value.response.json(), raised.value.response.headers["retry-after"]) == (body, "7")


async def test_caps_on_calls_and_tokens_end_the_episode_as_limit(admin, model):
    job, lease, chat = await start(admin, model, {"maxCalls": 1}, {"verifier": VERIFIER})
    await chat.create(**ASK)
    with pytest.raises(openai.BadRequestError, match="maxCalls of 1"):
        await chat.create(**ASK)
    await job.finish(lease)
    assert json.loads((await job.next()).input)["stop_reason"] == "limit"

    model.requests.clear()
    _, _, chat = await start(admin, model, {"maxTokens": 5})
    for limit in ({"max_tokens": 2}, {"max_tokens": 99}, {}):
        await chat.create(**ASK, **limit)
    with pytest.raises(openai.BadRequestError, match="maxTokens of 5"):
        await chat.create(**ASK)
    assert [request.get("max_tokens") or request["max_completion_tokens"] for request in model.requests] == [2, 3, 1]


async def test_a_token_cap_larger_than_the_context_is_not_an_error(admin, model):
    _, _, chat = await start(admin, model, {"maxTokens": 10**6})

    async def answer(request):
        return web.json_response({}, status=400) if "max_completion_tokens" in request else vllm_reply()

    model.answer = answer
    assert (await chat.create(**ASK)).choices[0].message.content == "hi"


async def test_two_models_on_one_endpoint_each_get_their_own_calls(admin, model):
    model.listed, chats = [f"{model.name}-base", f"{model.name}-adapter"], []
    for name in model.listed:
        model.name = name
        chats.append((await start(admin, model))[2])
    for chat in chats * 2:
        await chat.create(**ASK)
    assert [request["model"] for request in model.requests] == model.listed * 2
