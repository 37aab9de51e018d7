import pytest
from aiohttp import web

from rollyard.common.ids import TokenIds
from rollyard.gateway import engines
from tests.support.upstream import HELLO, start, vllm_reply


def with_logprob(value):
    reply = vllm_reply()
    reply["choices"][0]["logprobs"]["content"][1]["logprob"] = value
    return reply


def without(*names, **changes):
    reply = vllm_reply()
    reply["choices"][0] |= changes
    return {name: value for name, value in reply.items() if name not in names}


@pytest.mark.parametrize(
    ("reply", "reason", "logprobs"),
    [
        (with_logprob(None), "logprob", [-0.25, None]),
        (with_logprob(float("nan")), "logprob", [-0.25, None]),
        (with_logprob(float("-inf")), "logprob", [-0.25, None]),
        (with_logprob(-9999.0), "logprob", [-0.25, -9999]),
        (without(token_ids=[4]), "1 completion ids came with 2 logprobs", [-0.25, -0.2]),
        (without(logprobs=None), "came with 0 logprobs", None),
        (without("prompt_token_ids"), "no token ids", [-0.25, -0.2]),
        (without("usage"), "usage", [-0.25, -0.2]),
        (vllm_reply() | {"prompt_token_ids": [1, 2]}, "2 prompt ids", [-0.25, -0.2]),
        (without(finish_reason="abort"), "aborted", [-0.25, -0.2]),
    ],
)
async def test_a_doubtful_call_is_delivered_kept_as_it_came_and_not_trainable(admin, model, reply, reason, logprobs):
    job, _, chat = await start(admin, model)

    async def answer(_):
        return reply

    model.answer = answer
    assert (await chat.create(model="any", messages=HELLO)).choices[0].message.content == "hi"
    [step] = (await job.rollouts())[0].steps
    assert (step.trainable, step.logprobs) == (False, logprobs)
    assert reason in step.untrainable_reason


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"choices": []}', b'{"choices": [1]}', rb'{"choices": "\ud83d"}'])
async def test_a_reply_that_is_no_completion_is_the_models_failure(admin, model, body):
    job, lease, chat = await start(admin, model)

    async def answer(_):
        return web.Response(body=body)

    model.answer = answer
    with pytest.raises(Exception, match="cannot be used"):
        await chat.create(model="any", messages=HELLO)
    await job.finish(lease)
    assert (await job.status()).last_error.kind == "model"


async def test_sglangs_choices_are_a_step_each_and_the_agent_gets_what_it_asked_for(admin, model):
    job, _, chat = await start(admin, model, engine="sglang")

    async def answer(_):
        choices = [vllm_reply(completion=ids)["choices"][0] | {"index": n} for n, ids in enumerate([[4], [5, 8]])]
        for choice in choices:
            choice |= {"prompt_token_ids": [1, 2, 3], "response_token_ids": choice.pop("token_ids")}
        usage = {"prompt_tokens": 3, "completion_tokens": 3}
        return without("prompt_token_ids") | {"choices": choices, "usage": usage}

    model.answer = answer
    plain = await chat.create(model="any", messages=HELLO, n=2)
    asked = await chat.create(model="any", messages=HELLO, n=2, logprobs=True, extra_body={"return_token_ids": True})
    assert "token_ids" not in plain.to_json()
    assert plain.choices[1].logprobs is None
    assert (asked.choices[1].response_token_ids, len(asked.choices[1].logprobs.content)) == ([5, 8], 2)
    steps = (await job.rollouts())[0].steps
    assert [(step.choice, step.completion_token_ids, step.trainable) for step in steps] == [
        (0, [4], True),
        (1, [5, 8], True),
    ] * 2
    assert [step.response for step in steps[1:3]] == [plain.to_dict(), asked.to_dict()]


async def test_text_completions_of_several_prompts():
    choices = [
        {"prompt_token_ids": prompt, "token_ids": [9], "logprobs": {"token_logprobs": [-1.5]}}
        for prompt in ([1], [2, 3])
    ]
    reply = {"choices": choices, "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    found = await engines.ENGINES["vllm"].extract({"prompt": ["a", "b"]}, reply, None)
    assert found == [engines.Tokens(TokenIds.of(prompt), [9], [-1.5]) for prompt in ([1], [2, 3])]
    assert reply["choices"] == [{"logprobs": None}] * 2


@pytest.mark.parametrize(
    ("logprobs", "texts"),
    [
        ({"content": [{"token": "é", "logprob": -1}, {"token": "", "logprob": -1}]}, ["é", ""]),
        ({"tokens": ["a", "b"], "token_logprobs": [-1, -1]}, ["a", "b"]),
        ({"tokens": ["a"], "token_logprobs": [-1, -1]}, None),
        ({"content": [{"token": None, "logprob": -1}, {"logprob": -1}]}, None),
    ],
)
async def test_token_texts_are_kept_if_they_line_up_and_training_does_without_them(admin, model, logprobs, texts):
    async def answer(_):
        return without(logprobs=logprobs)

    job, _, chat = await start(admin, model)
    model.answer = answer
    await chat.create(model="any", messages=HELLO)
    [step] = (await job.rollouts())[0].steps
    assert (step.completion_token_texts, step.trainable) == (texts, True)
