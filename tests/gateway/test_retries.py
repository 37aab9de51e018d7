import asyncio
import hashlib

import openai
import pytest
from aiohttp import web

from rollyard.store.redis import keys
from tests.support.upstream import HELLO, sdk, start, until, vllm_reply

ASK = {"model": "any", "messages": HELLO}
RETRY = ASK | {"extra_headers": {"x-stainless-retry-count": "1"}}


async def steps(job):
    return [(step.response["id"], step.trainable) for step in (await job.rollouts())[0].steps]


async def error_kind(admin, job, lease, **report):
    await job.finish(lease, {"reward": 0}, **report)
    error = (await admin.list_attempts(lease.rollout_id))[0].error
    return error and error.kind


async def test_the_sdks_own_retry_joins_a_slow_call(admin, model):
    job, lease, _ = await start(admin, model)
    released = model.hold()

    async def be_patient_in_a_retry(request):
        """With a timeout of a second, its reply would count as too late after half of that."""
        if request.headers["x-stainless-retry-count"] != "0":
            request.headers["x-stainless-read-timeout"] = "60"
            request.extensions["timeout"]["read"] = 60
            asyncio.get_running_loop().call_later(0.2, released.set)

    client = openai.DefaultAsyncHttpxClient(event_hooks={"request": [be_patient_in_a_retry]})
    chat = sdk(job.runner.url, lease, max_retries=9, timeout=1, http_client=client).chat.completions
    raw = await chat.with_raw_response.create(**ASK)
    assert raw.retries_taken > 0
    assert (len(model.requests), await steps(job)) == (1, [(raw.parse().id, True)])
    assert await error_kind(admin, job, lease) is None


async def test_a_retry_on_another_replica_joins_and_a_later_one_replays(admin, model, replica):
    job, lease, chat = await start(admin, model)
    released = model.hold()
    with pytest.raises(openai.APITimeoutError):
        await chat.create(**ASK, timeout=0.5)
    other = sdk(replica.url, lease).chat.completions
    joined = asyncio.create_task(other.create(**RETRY))
    await asyncio.sleep(0.2)
    released.set()
    assert await joined == await other.create(**RETRY)
    assert (len(model.requests), await steps(job)) == (1, [(joined.result().id, True)])


async def test_the_same_body_twice_is_two_steps_and_a_retry_that_fits_both_spoils_both(admin, model):
    job, _, chat = await start(admin, model)
    first, second = await chat.create(**ASK), await chat.create(**ASK)
    assert await steps(job) == [(first.id, True), (second.id, True)]
    third = await chat.create(**RETRY)
    assert await steps(job) == [(first.id, False), (second.id, False), (third.id, True)]
    assert (await job.status()).usage.untrainable_calls == 2


@pytest.mark.parametrize("gives_up", [True, False], ids=["timed out", "cancelled"])
async def test_a_reply_that_nobody_received_is_not_trained_on_and_not_scored(admin, model, gives_up):
    job, lease, chat = await start(admin, model)
    released = model.hold()
    call = asyncio.create_task(chat.create(**ASK, timeout=1 if gives_up else 600))
    await until(lambda: model.requests)
    if not gives_up:
        call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    await asyncio.sleep(0.1)
    released.set()
    await until(lambda: steps(job))
    assert [trainable for _, trainable in await steps(job)] == [False]
    assert await error_kind(admin, job, lease) == "model"


@pytest.mark.parametrize("stopped_first", [True, False])
async def test_a_timeout_spent_waiting_for_the_model_is_the_models(admin, model, stopped_first):
    job, lease, chat = await start(admin, model, job={"config": {"timeoutSeconds": 1}})
    model.hold()
    call = asyncio.create_task(chat.create(**ASK))
    await until(lambda: model.requests)
    await asyncio.sleep(0.6)
    if stopped_first:
        call.cancel()
        await asyncio.sleep(0.2)
    assert await error_kind(admin, job, lease, ending="timeout") == "model"
    call.cancel()


@pytest.mark.heavy
async def test_a_replica_that_dies_mid_call_costs_a_retry_and_never_a_score(admin, model, replica):
    job, retried, chat = await start(admin, model, job={"samplesPerTask": 2})
    swallowed = await job.next()
    released = model.hold()
    calls = [sdk(replica.url, lease).chat.completions.create(**ASK) for lease in (retried, swallowed)]
    lost = asyncio.gather(*calls, return_exceptions=True)
    await until(lambda: len(model.requests) == 2)
    replica.kill()
    await lost
    released.set()
    reply = await chat.create(**RETRY)
    assert await steps(job) == [(reply.id, True)]
    assert await error_kind(admin, job, retried) is None
    assert await error_kind(admin, job, swallowed) == "infrastructure"


def answering(model, *replies):
    queue = list(replies)

    async def answer(_):
        return queue.pop(0)

    model.answer = answer


async def test_a_retry_after_an_old_failure_spoils_the_later_call_that_it_may_repeat(admin, model):
    job, _, chat = await start(admin, model)
    answering(model, web.json_response({"id": "failed"}, status=500), vllm_reply(), vllm_reply())
    with pytest.raises(openai.InternalServerError):
        await chat.create(**ASK)
    await asyncio.sleep(0.01)
    lost, received = await chat.create(**ASK), await chat.create(**RETRY)
    assert await steps(job) == [("failed", False), (lost.id, False), (received.id, True)]


async def test_replaying_an_aborted_call_does_not_excuse_the_model(admin, model):
    job, lease, chat = await start(admin, model)
    aborted = vllm_reply()
    aborted["choices"][0]["finish_reason"] = "abort"
    answering(model, aborted)
    assert await chat.create(**ASK) == await chat.create(**RETRY)
    assert await error_kind(admin, job, lease) == "model"


async def test_giving_up_on_a_call_that_an_update_holds_is_not_scored(admin, model):
    job, lease, chat = await start(admin, model)
    async with admin.updating_weights(model.name, version=1):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(chat.create(**ASK), 1)
        await asyncio.sleep(0.2)
    assert await error_kind(admin, job, lease) == "model"


async def test_an_unusable_reply_that_quotes_the_key_is_shown_without_it(admin, model):
    job, _, chat = await start(admin, model, api_key="sk-secret")
    answering(model, {"error": "Bearer sk-secret is out of credit"})
    with pytest.raises(openai.InternalServerError, match=r"Bearer \[key\] is out"):
        await chat.create(**ASK)
    assert "sk-secret" not in (await job.rollouts())[0].model_dump_json()


@pytest.mark.parametrize(("moved_on", "kind"), [(False, "infrastructure"), (True, "agent")])
async def test_a_crash_for_want_of_a_reply_that_kept_getting_lost_is_not_the_agents(admin, model, moved_on, kind):
    job, lease, chat = await start(admin, model)
    assert await chat.create(**ASK) == await chat.create(**RETRY)
    if moved_on:
        await asyncio.sleep(0.01)
        await chat.create(**ASK)
    assert await error_kind(admin, job, lease, exit_code=1) == kind


async def test_a_retry_replays_a_call_that_the_first_release_noted(admin, model, shared_redis):
    _, lease, chat = await start(admin, model)
    first = await chat.with_raw_response.create(**ASK)
    digest = hashlib.blake2b(first.http_request.content, digest_size=8, person=b"chat").hexdigest()
    redis, notes = shared_redis.client, keys.key(keys.parse_rollout_id(lease.rollout_id)[0], "notes")
    [note] = redis.zrangebylex(notes, "[0|call|", "(0|call}")
    redis.zrem(notes, note)
    redis.zadd(notes, {note.replace(note.split(b"|")[2], digest.encode()): 0})
    assert (await chat.create(**RETRY)).id == first.parse().id
    assert len(model.requests) == 1
