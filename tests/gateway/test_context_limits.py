"""A reply is fitted to the context, an overflow comes in the agent's own dialect, and tokens can be counted.

SGLang's and OpenAI's refusals are scripted. The tests of the real engines cover vLLM's and llama.cpp's.
"""

import asyncio
import dataclasses

import anthropic
import openai
import pytest
from aiohttp import web

from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import END_OF_TURN, stub_engine
from rollyard.gateway import estimate
from rollyard.gateway.context_limits import Limits, Overflow, send_within_context
from rollyard.gateway.endpoint import Answer, Refused
from tests.support.jobs import http
from tests.support.tokenizers import stub_folder
from tests.support.upstream import (
    HELLO,
    generate,
    messages_sdk,
    registered,
    sglang_reply,
    start,
    until,
    vllm_reply,
)

ASK = {"model": "any", "messages": HELLO}
CONTEXT = 100
LISTED = [{"id": "served", "max_model_len": CONTEXT}]
HAS_100 = "This model's maximum context length is 100 tokens"
TOTAL_TOO_LONG = f"{HAS_100} on this server. You requested 120 tokens: 30 tokens from the input messages and 90 more."
PROMPT_TOO_LONG = f"{HAS_100}. However, your messages resulted in 130 tokens."


@pytest.fixture(scope="module")
def stub_url():
    with serve_in_thread(dataclasses.replace(stub_engine(), context_length=CONTEXT)) as url:
        yield url


@pytest.fixture(scope="module")
def stub_tokenizer(tmp_path_factory):
    return str(stub_folder(tmp_path_factory.mktemp("stub")))


@pytest.fixture(params=["engine", pytest.param("gateway", marks=pytest.mark.heavy)])
def stub(request, stub_url):
    """The development server's registration, for each way of rendering."""
    tokenizer = request.getfixturevalue("stub_tokenizer") if request.param == "gateway" else None
    return {"endpoints": [stub_url], "tokenizer": tokenizer}


def padded(length):
    return [{"role": "user", "content": "20 + 30".ljust(length)}]


def refusal(message, **fields):
    return web.json_response({"error": {"message": message} | fields}, status=400)


async def steps_of(job):
    return (await job.rollouts())[0].steps


async def limits_sent(refusals, **options):
    """Before an engine that refuses with each of these messages in turn, and then answers."""
    sent = []

    async def send(limit):
        sent.append(limit)
        if len(sent) <= len(refusals):
            raise Refused(Answer(400, refusal(refusals[len(sent) - 1]).body))

    await send_within_context(send, Limits(32_000, None), **{"may_omit_limit": True} | options)
    return sent


@pytest.mark.parametrize(
    ("refusals", "limits"),
    [
        (["max_tokens=32000 cannot be greater than max_model_len=8192."], [8192]),
        (["max_tokens is too large: 32000. This model supports at most 16384 completion tokens"], [16384]),
        (["This model supports at most 100 completion tokens.", TOTAL_TOO_LONG], [100, 70]),
        ([f"{HAS_100}. However, you requested 32030 tokens (30 in the messages, 32000 in the completion)."], [70]),
        ([f"{HAS_100}, and your prompt contains at least 1 input tokens."] * 2, [100, None]),
    ],
)
async def test_a_limit_is_lowered_to_what_the_engine_says_will_fit(refusals, limits):
    assert await limits_sent(refusals) == [32_000, *limits]


@pytest.mark.parametrize(
    ("message", "prompt_tokens"),
    [
        (PROMPT_TOO_LONG, 130),
        (f"Input length (130 tokens) exceeds the maximum allowed length (100 tokens). {HAS_100} on this server.", 130),
        ("The decoder prompt (length 130) is longer than the maximum model length of 100.", 130),
        ("Input tokens exceed the configured limit of 100 tokens. Your messages resulted in 130 tokens.", 130),
        (f"{HAS_100}. Your prompt contains at least 101 input tokens, even without any output tokens.", None),
    ],
)
async def test_a_prompt_with_no_room_is_not_sent_again(message, prompt_tokens):
    with pytest.raises(Overflow) as overflow:
        await limits_sent([message])
    assert (overflow.value.prompt_tokens, overflow.value.context_length) == (prompt_tokens, CONTEXT)


@pytest.mark.parametrize("message", ["temperature must be at least 0", f"bad input: {'x' * 400} {PROMPT_TOO_LONG}"])
async def test_another_refusal_is_passed_on(message):
    with pytest.raises(Refused):
        await limits_sent([message])


async def test_a_reply_gets_the_room_that_is_left_and_the_step_says_so(admin, model, stub):
    job, lease, chat = await start(admin, model, **stub)
    await chat.create(model="any", messages=padded(10), max_tokens=40)
    await chat.create(model="any", messages=padded(10))
    await chat.create(model="any", messages=padded(70), max_completion_tokens=99, n=2)
    reply = await messages_sdk(job, lease).create(model="any", messages=padded(70), max_tokens=32_000)
    assert reply.stop_reason == "max_tokens"

    fits, unlimited, *cut = steps = await steps_of(job)
    assert [(step.trainable, step.truncated) for step in steps] == [(True, False)] * 2 + [(True, True)] * 3
    assert fits.sampling["max_tokens"] == 40
    assert unlimited.sampling["max_tokens"] == CONTEXT - len(unlimited.prompt_token_ids)
    for step, name in zip(cut, ["max_completion_tokens", "max_completion_tokens", "max_tokens"], strict=True):
        assert step.sampling[name] == len(step.completion_token_ids) == CONTEXT - len(step.prompt_token_ids)


@pytest.mark.parametrize("use", [{"maxTokens": 10**6}, {"sampling": {"max_tokens": 10**6}}])
async def test_a_jobs_own_limit_is_lowered_too(admin, model, stub, use):
    job, _, chat = await start(admin, model, use, **stub)
    await chat.create(model="any", messages=padded(10))
    (step,) = await steps_of(job)
    limit = step.sampling.get("max_tokens") or step.sampling["max_completion_tokens"]
    assert limit == CONTEXT - len(step.prompt_token_ids)


async def test_each_prompt_of_a_text_completion_has_its_own_room(admin, model, stub_url):
    job, lease, _ = await start(admin, model, endpoints=[stub_url])
    await http("POST", f"{job.runner.url}/v1/completions", lease.model_key, {"prompt": ["1 + 2", "1 + 2".ljust(95)]})
    assert [step.sampling["max_tokens"] for step in await steps_of(job)] == [16, 5]


async def test_an_overflow_after_an_answer_is_the_agents_own_ending(admin, model, stub):
    job, lease, chat = await start(admin, model, **stub)
    messages = messages_sdk(job, lease)
    await chat.create(**ASK)
    count = (await messages.count_tokens(model="any", messages=padded(200))).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 100 maximum"):
        await messages.create(model="any", messages=padded(200), max_tokens=32_000)
    with pytest.raises(openai.BadRequestError, match=f"{HAS_100}.* 100 tokens") as error:
        await chat.create(model="any", messages=padded(200 - (count - CONTEXT)))
    assert error.value.code == "context_length_exceeded"
    await job.finish(lease, {"reward": 0.5})
    (rollout,) = await job.rollouts()
    assert ([step.status for step in rollout.steps], rollout.reward) == ([200, 400, 400], 0.5)


async def test_an_overflow_on_the_first_call_fails_the_attempt_with_a_cure(admin, model, stub):
    job, lease, chat = await start(admin, model, job={"config": {"maxAttempts": 1}}, **stub)
    with pytest.raises(openai.BadRequestError):
        await chat.create(model="any", messages=padded(200))
    await job.finish(lease, {"reward": 0.5})
    (rollout,) = await job.rollouts()
    assert (rollout.reward, rollout.error.kind) == (None, "model")
    assert "Start the engine with a longer context" in rollout.error.message


@pytest.mark.parametrize(("engine", "sent"), [("vllm", CONTEXT), ("sglang", None)])
async def test_a_limit_beyond_a_listed_context_costs_no_second_request(admin, model, engine, sent):
    model.listed = LISTED
    job, _, chat = await start(admin, model, engine=engine)
    for limit in (9, 32_000, None):
        await chat.create(**ASK, max_tokens=limit)
    assert [request.get("max_tokens") for request in model.requests] == [9, sent, sent]
    assert [step.sampling["max_tokens"] for step in await steps_of(job)] == [9, 97, 97]


async def test_an_odd_limit_that_the_engine_takes_is_recorded_as_sent(admin, model):
    model.listed = LISTED
    job, _, chat = await start(admin, model)
    for limit in (0, "9"):
        await chat.create(**ASK, max_tokens=limit)
    assert [request["max_tokens"] for request in model.requests] == [0, "9"]
    assert [step.sampling["max_tokens"] for step in await steps_of(job)] == [0, "9"]


async def test_sglang_from_ids_is_believed_when_it_has_less_room_than_it_lists(upstream, model):
    async def answer(request):
        fits = request["sampling_params"]["max_new_tokens"] <= 70
        return sglang_reply([7], "stop") if fits else refusal(TOTAL_TOO_LONG)

    model.answer, model.listed = answer, [{"id": "served", "max_model_len": 1000}]
    segment = await generate(upstream, registered(model.url, engine="sglang"), sampling={"max_tokens": 90})
    assert (segment.ids, segment.limit, len(model.requests)) == ([7], 70, 2)


async def test_an_engine_started_again_with_a_longer_context_is_not_refused_for(upstream, model):
    model.listed = LISTED
    with pytest.raises(Overflow):
        await generate(upstream, registered(model.url), [1] * 150)
    assert not model.requests
    model.listed = [{"id": "served", "max_model_len": 200}]
    assert (await generate(upstream, registered(model.url), [1] * 150)).limit == 50


async def test_a_reply_that_ran_past_the_context_is_not_trained_on(admin, model):
    async def shifting(_):
        return vllm_reply(prompt=[1] * 99)

    model.answer, model.listed = shifting, LISTED
    job, _, chat = await start(admin, model)
    await chat.create(**ASK)
    model.listed = [{"id": "served", "max_model_len": 200}]
    await chat.create(**ASK)
    shifted, after_a_restart = await steps_of(job)
    assert "--context-shift" in shifted.untrainable_reason
    assert after_a_restart.trainable


async def test_a_hosted_models_overflow_is_given_estimated_numbers(admin, model):
    async def answer(_):
        return refusal("Your input exceeds the context window of this model.", code="context_length_exceeded")

    model.answer = answer
    job, lease, _ = await start(admin, model, engine="openai")
    messages = messages_sdk(job, lease)
    count = (await messages.count_tokens(model="any", messages=padded(4000))).input_tokens
    assert (1000 < count < 1020, model.requests) == (True, [])
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > {count - 1} maximum"):
        await messages.create(model="any", messages=padded(4000), max_tokens=9)


async def test_a_count_goes_without_an_effort_that_the_engine_refuses(admin, model):
    async def answer(request):
        return refusal("Unexpected reasoning effort high.") if "reasoning_effort" in request else {"count": 77}

    model.answer = answer
    job, lease, _ = await start(admin, model)
    assert (await messages_sdk(job, lease).count_tokens(**ASK, output_config={"effort": "high"})).input_tokens == 77
    assert ["reasoning_effort" in request for request in model.requests] == [True, False]


def test_an_image_is_not_estimated_by_its_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**5}}
    assert 1000 < estimate.prompt_tokens({"messages": [{"role": "user", "content": [image]}]}) < 1030


async def test_a_count_is_the_prompts_length_leaves_no_step_and_waits_for_no_update(admin, model, stub):
    job, lease, _ = await start(admin, model, **stub)
    messages, history, counts = messages_sdk(job, lease), padded(7), []
    for version in (1, 2):
        async with admin.updating_weights(model.name, version=version), asyncio.timeout(30):
            counts.append((await messages.count_tokens(model="any", system="Add.", messages=history)).input_tokens)
        reply = await messages.create(model="any", system="Add.", messages=history, max_tokens=9)
        # The white space that this adds is gone once the turn has been put back.
        history = [*history, {"role": "assistant", "content": f"  {reply.content[0].text}"}, *HELLO]
    assert counts == [len(step.prompt_token_ids) for step in await steps_of(job)]


@pytest.mark.heavy
async def test_with_no_listed_context_a_call_from_ids_records_the_fallback(admin, model, stub_tokenizer):
    job, _, chat = await start(admin, model, tokenizer=stub_tokenizer)
    await chat.create(**ASK)
    assert (await steps_of(job))[0].sampling["max_tokens"] == model.requests[0]["max_tokens"] == 4096


@pytest.mark.heavy
@pytest.mark.parametrize("interrupted_at", [5, 10])
async def test_an_interrupted_reply_ends_where_the_context_does(admin, model, stub_tokenizer, interrupted_at):
    prompt_tokens = len(stub_engine().tokenizer.encode_chat(HELLO, []))
    model.listed, ids = [{"id": "served", "max_model_len": prompt_tokens + 10}], [*b"abcdefghijklmnop", END_OF_TURN]
    job, _, chat = await start(admin, model, tokenizer=stub_tokenizer)
    is_read = asyncio.Event()

    async def stall(_):
        for token_id in ids[:interrupted_at]:
            yield token_id
        await asyncio.sleep(0.3)
        is_read.set()
        await asyncio.Event().wait()

    model.sample = stall
    call = asyncio.create_task(chat.create(**ASK, max_tokens=32_000))
    await until(is_read.is_set)
    async with admin.updating_weights(model.name, version=1, interrupt=True):
        model.speak(ids)
    assert (await call).choices[0].finish_reason == "length"
    (step,) = await steps_of(job)
    assert (step.completion_token_ids, step.sampling["max_tokens"]) == (ids[:10], 10)
    assert (step.trainable, step.truncated) == (True, True)
