"""Each limit, at it and just past it, on a real server."""

import asyncio
import json
import re

import openai
import pytest

from rollyard import RollyardError
from rollyard.schemas.records import EnvStep
from rollyard.store.redis import keys
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, ScriptedModel, start

MIB = 1 << 20
EVENT = {"kind": "event", "name": "e", "data": None}
NOT_FINITE = ["NaN", "Infinity", "-Infinity", "1e999", "true", '"1"', "[1]", "1" + "0" * 400]


def sized(holder, field, size):
    """`holder`, with `field` filled so that its compact JSON has this many bytes."""
    return holder | {field: "x" * (size - len(json.dumps(holder | {field: ""}, separators=(",", ":"))))}


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


def refusal(reply):
    status, body = reply
    return f"{status} {body['error']['message']}"


async def test_rows(admin):
    rows = [sized({}, "q", 16 * MIB), nested(90)]
    job = await Driver.start(admin, rows, close=False)
    for row, limit in [(sized({}, "q", 16 * MIB + 1), "16 MiB"), (nested(91), "90 levels")]:
        with pytest.raises(RollyardError, match=f"limit of {limit}"):
            await admin.add_tasks(job.id, [row])
    assert [json.loads(lease.input) for lease in await job.lease()] == rows
    await admin.delete_job(job.id)


async def test_requests_steps_and_results(admin):
    job = await Driver.start(admin)
    lease = await job.next()
    assert (await job.post(lease, "result", b"{}".ljust(64 * MIB)))[0] == 204
    assert refusal(await job.post(lease, "result", b"{}".ljust(64 * MIB + 1))).endswith("limit of 64 MiB")

    steps, result = [sized(EVENT, "data", 16 * MIB), EVENT | {"data": nested(97)}], sized({}, "output", 16 * MIB)
    assert (await job.post(lease, "steps", {"steps": steps}))[0] == 200
    assert (await job.post(lease, "result", {"output": nested(99)}))[0] == 204
    assert (await job.post(lease, "result", result))[0] == 204
    reply = await job.post(lease, "steps", {"steps": [EVENT, sized(EVENT, "data", 16 * MIB + 1)]})
    assert refusal(reply) == "413 a step is over the limit of 16 MiB"
    reply = await job.post(lease, "result", sized({}, "output", 16 * MIB + 1))
    assert refusal(reply) == "413 the result is over the limit of 16 MiB"
    for body in ({"output": nested(100)}, b"[" * 100_000):
        assert refusal(await job.post(lease, "result", body)).endswith("limit of 100 levels")

    await job.finish(lease)
    [rollout] = await job.rollouts()
    assert ([step.model_dump() for step in rollout.steps], rollout.output) == (steps, result["output"])
    await admin.delete_job(job.id)


async def test_artifacts(admin):
    job = await Driver.start(admin)
    lease = await job.next()

    async def put(name, size):
        return await http("PUT", f"{job.runner.url}/v1/attempt/artifacts/{name}", lease.token, bytes(size))

    assert refusal(await put(0, 32 * MIB + 1)) == "413 artifact 0 is over the limit of 32 MiB"
    sizes = {"0": 32 * MIB} | {str(name): 1 for name in range(1, 64)}
    for name, size in sizes.items():
        assert (await put(name, size))[0] == 204
    assert refusal(await put(64, 1)) == "413 an attempt keeps at most 64 artifacts"
    assert (await put(63, 1))[0] == 204
    await job.finish(lease)
    assert (await job.rollouts())[0].artifacts == sizes
    await admin.delete_job(job.id)


async def test_steps_and_model_calls_share_an_attempts_limit(admin):
    async with ScriptedModel().serving() as model:
        job, lease, chat = await start(admin, model)
        most, last = {"steps": [EVENT] * 99_998}, {"steps": [EVENT]}
        assert await job.post(lease, "steps", most) == (200, {"stored": True})
        await chat.create(model="any", messages=HELLO)
        for _ in range(2):
            assert "limit of 100,000 steps" in refusal(await job.post(lease, "steps", {"steps": [EVENT] * 2}))
        assert await job.post(lease, "steps", last) == (200, {"stored": True})
        assert await job.post(lease, "steps", last) == (200, {"stored": False})
        with pytest.raises(openai.BadRequestError, match="limit of 100,000 steps"):
            await chat.create(model="any", messages=HELLO)
    await job.finish(lease)
    [rollout] = await job.rollouts()
    assert (len(rollout.steps), rollout.stop_reason, len(model.requests)) == (100_000, "limit", 1)
    await admin.delete_job(job.id)


async def test_an_attempts_stored_bytes(admin, shared_redis):
    async with ScriptedModel().serving() as model:
        job, lease, chat = await start(admin, model)
        # The count is moved on by hand, to spare the test a gibibyte of writes.
        states = keys.key(job.id, "rollouts")
        [(number, text)] = shared_redis.client.hgetall(states).items()
        state = json.loads(text)
        state["tries"][-1]["bytes"] = 1024 * MIB - 1
        shared_redis.client.hset(states, number, json.dumps(state))
        await chat.create(model="any", messages=HELLO)
        assert "limit of 1 GiB" in refusal(await job.post(lease, "steps", {"steps": [EVENT]}))
        with pytest.raises(openai.BadRequestError, match="limit of 1 GiB"):
            await chat.create(model="any", messages=HELLO)


async def test_samples_splits_and_batches(admin):
    job = await Driver.start(admin, close=False)
    assert len((await admin.add_tasks(job.id, [{}], samples=1024))[0].rollout_ids) == 1024
    with pytest.raises(RollyardError, match=r"samples: .* 1024"):
        await admin.add_tasks(job.id, [{}], samples=1025)
    for first in range(0, 999, 37):
        await asyncio.gather(*(admin.add_tasks(job.id, [{}], split=str(n)) for n in range(first, first + 37)))
    with pytest.raises(RollyardError, match="limit of 1,000 splits"):
        await admin.add_tasks(job.id, [{}], split="one more")
    batches = f"{job.runner.url}/v1/jobs/{job.id}/consumers/c/batches"
    assert (await http("POST", batches, ADMIN_KEY, {"id": "a" * 32, "groups": 4096}))[0] == 200
    assert "4096" in refusal(await http("POST", batches, ADMIN_KEY, {"id": "b" * 32, "groups": 4097}))
    await admin.delete_job(job.id)


async def test_a_reward_that_is_not_a_finite_number_is_refused(admin):
    job = await Driver.start(admin, [{}] * len(NOT_FINITE), config={"maxAttempts": 1})
    for reward in NOT_FINITE:
        lease = await job.next()
        for route, body in [
            ("result", '{"reward": %s}'),
            ("steps", '{"steps": [{"kind": "env_step", "reward": %s}]}'),
        ]:
            message = refusal(await job.post(lease, route, (body % reward).encode()))
            assert re.match("400 .*(reward: |NaN or Infinity)", message), reward
        await job.finish(lease, f'{{"reward": {reward}}}')
        with pytest.raises(ValueError, match="reward"):
            EnvStep(reward=json.loads(reward))
    assert {(r.state, r.error.kind, r.reward, len(r.steps)) for r in await job.rollouts()} == {
        ("failed", "agent", None, 0)
    }
    assert (await job.status()).rewarded == 0


async def test_a_metric_that_is_not_a_number_is_refused(admin):
    job = await Driver.start(admin)
    lease = await job.next()
    for metric in (True, "1", [1], 10**400):
        assert "400 the result is malformed (metrics.m: " in refusal(
            await job.post(lease, "result", {"metrics": {"m": metric}})
        )


async def test_a_number_too_large_for_a_float_is_not_stored_as_null(admin):
    job = await Driver.start(admin)
    lease = await job.next()
    assert "too large" in refusal(await job.post(lease, "result", b'{"output": [1e999]}'))
    assert (await job.post(lease, "result", b'{"output": ["Infinity", 1e308]}'))[0] == 204


@pytest.mark.parametrize(
    ("rewards", "mean"),
    [([1.7e308] * 3, 1.7e308), ([-1.7e308] * 3, -1.7e308), ([1e308, -1e308, 5e-324, 2], 0.5), ([10**30], 1e30)],
)
async def test_extreme_rewards_keep_their_mean(admin, rewards, mean):
    job = await Driver.start(admin, [{}] * len(rewards))
    for reward in rewards:
        await job.finish(await job.next(), {"reward": reward})
    assert [rollout.reward for rollout in await job.rollouts()] == list(map(float, rewards))
    assert (await job.status()).mean_reward == pytest.approx(mean)
