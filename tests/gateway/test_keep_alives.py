"""A streamed call outlasts its client's read timeout, however long it waits."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.upstream import HELLO, sdk, start, until

TIMEOUT = 0.9


async def by_chat(url, lease, timeout=TIMEOUT):
    async with sdk(url, lease, timeout=timeout).chat.completions.stream(model="any", messages=HELLO) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


async def by_responses(url, lease):
    async with sdk(url, lease, timeout=TIMEOUT).responses.stream(model="any", input="hello") as stream:
        return (await stream.get_final_response()).output_text


async def by_messages(url, lease):
    client = anthropic.AsyncAnthropic(base_url=url, api_key=lease.model_key, timeout=TIMEOUT, max_retries=0)
    async with client.messages.stream(model="any", max_tokens=9, messages=HELLO) as stream:
        return await stream.get_final_text()


async def test_a_slow_reply_arrives_whole_and_is_scored(admin, model):
    job, lease, _ = await start(admin, model)
    released = model.hold()
    calls = asyncio.gather(*(ask(job.runner.url, lease) for ask in (by_chat, by_responses, by_messages)))
    await until(lambda: calls.done() or len(model.requests) == 3)
    await asyncio.sleep(1.5 * TIMEOUT)
    released.set()
    assert await calls == ["hi"] * 3
    await job.finish(lease, {"reward": 1})
    [rollout] = await job.rollouts()
    assert (rollout.reward, [step.trainable for step in rollout.steps]) == (1, [True] * 3)


async def test_a_failure_after_keep_alives_is_raised_and_loses_the_attempt(admin, model):
    async def fail_late(_):
        await asyncio.sleep(TIMEOUT)
        return web.json_response({"error": {"message": "out of memory"}}, status=500)

    model.answer = fail_late
    job, lease, _ = await start(admin, model)
    calls = (ask(job.runner.url, lease) for ask in (by_chat, by_responses, by_messages))
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, openai.APIError | anthropic.APIError)
        assert "out of memory" in str(error)
    await job.finish(lease, {"reward": 0})
    [attempt] = await admin.list_attempts(lease.rollout_id)
    assert (attempt.error.kind, attempt.steps[0].status) == ("model", 500)


@pytest.mark.parametrize(("delay", "kind"), [(0, "agent"), (TIMEOUT / 2, "model")])
async def test_a_crash_at_an_overflow_is_not_the_agents_own_if_the_status_was_200(admin, model, delay, kind):
    async def overflow(_):
        await asyncio.sleep(delay)
        return web.json_response({"error": {"message": "too long", "code": "context_length_exceeded"}}, status=400)

    job, lease, chat = await start(admin, model)
    await chat.create(model="any", messages=HELLO * 2)
    model.answer = overflow
    with pytest.raises(openai.APIError, match="maximum context length") as raised:
        await by_chat(job.runner.url, lease, timeout=TIMEOUT if delay else 60)
    await job.finish(lease, exit_code=1)
    [attempt] = await admin.list_attempts(lease.rollout_id)
    assert (isinstance(raised.value, openai.BadRequestError), attempt.error.kind) == (not delay, kind)
