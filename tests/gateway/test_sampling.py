"""A trainable call records what it was sampled from."""

import openai
import pytest
from aiohttp import web

from rollyard.common.sampling import NEUTRAL
from tests.support.jobs import Driver
from tests.support.upstream import HELLO, sdk, start, vllm_reply

ASK = {"model": "any", "messages": HELLO}


async def test_every_setting_is_sent_and_recorded(admin, model):
    job, _, chat = await start(admin, model, use={"sampling": {"top_k": 20}})
    await chat.create(**ASK, temperature=0.5, top_p=None, max_tokens=9)
    expected = NEUTRAL | {"top_k": 20, "temperature": 0.5, "max_tokens": 9}
    (step,) = (await job.rollouts())[0].steps
    assert expected.items() <= model.requests[0].items()
    assert (step.sampling, step.logprobs_kind, step.model) == (expected, "raw", "served")


async def test_the_registry_says_which_logprobs_an_engine_was_started_to_report(admin, model):
    job, _, chat = await start(admin, model, logprobs_kind="processed")
    await chat.create(**ASK)
    (step,) = (await job.rollouts())[0].steps
    assert step.logprobs_kind == "processed"


async def test_a_hosted_model_gets_only_what_was_asked_for(admin, model):
    _, _, chat = await start(admin, model, engine="openai")
    await chat.create(**ASK)
    assert model.requests == [ASK | {"model": "served"}]


async def test_a_jobs_seed_gives_each_call_its_own_and_a_second_run_the_same(admin, model):
    await model.register(admin)
    for _ in range(2):
        job = await Driver.start(admin, model={"name": model.name, "sampling": {"seed": 7}}, samplesPerTask=2)
        for lease in await job.lease():
            for _ in range(2):
                await sdk(job.runner.url, lease).chat.completions.create(**ASK, seed=1)
    seeds = [request["seed"] for request in model.requests]
    assert (len(set(seeds)), seeds[:4]) == (4, seeds[4:])
    assert [step.sampling["seed"] for rollout in await job.rollouts() for step in rollout.steps] == seeds[4:]


async def test_a_reply_that_a_length_limit_cut_is_marked(admin, model):
    job, _, chat = await start(admin, model)
    await chat.create(**ASK)
    assert not (await job.rollouts())[0].truncated

    async def cut(_):
        reply = vllm_reply()
        reply["choices"][0]["finish_reason"] = "length"
        return reply

    model.answer = cut
    await chat.create(**ASK)
    (rollout,) = await job.rollouts()
    assert (rollout.truncated, [step.truncated for step in rollout.steps]) == (True, [False, True])


async def test_sglangs_error_for_a_malformed_tool_call_is_the_policys_own(admin, model):
    job, lease, _ = await start(admin, model, engine="sglang")

    async def fail(_):
        error = {"object": "error", "message": "bad JSON in log_effort", "type": "malformed_tool_call"}
        return web.json_response(error, status=500)

    model.answer = fail
    with pytest.raises(openai.BadRequestError, match="malformed tool call: bad JSON"):
        await sdk(job.runner.url, lease, max_retries=2).chat.completions.create(**ASK, reasoning_effort="low")
    await job.finish(lease, {"reward": 0})
    assert (len(model.requests), (await job.rollouts())[0].reward) == (1, 0)
