import asyncio
import subprocess
import sys

import pytest

from rollyard import AsyncRolloutStore, Model
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess, chosen_redis

LEASE_SECONDS = 3


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outages")
    models = '[{"name": "seeded", "endpoints": ["http://127.0.0.1:1"]}]'
    with (
        chosen_redis(folder) as redis,
        ServerProcess(redis.url, folder / "log", lease_seconds=LEASE_SECONDS, models=models) as server,
    ):
        yield redis, server


@pytest.fixture
async def store(own):
    async with AsyncRolloutStore.connect(own[1].url, key=ADMIN_KEY) as store:
        yield store


async def test_a_silent_worker_loses_its_lease_but_the_operator_does_not(store):
    job = await Driver.start(store, samplesPerTask=2, config={"maxAttempts": 1})
    kept, dropped = await job.next(expires=False), await job.next()
    retry = await job.next()
    assert (retry.rollout_id, retry.attempt) == (dropped.rollout_id, 2)
    assert {lease.id for lease in await job.runner.live_leases()} == {kept.id, retry.id}
    assert (await store.list_attempts(retry.rollout_id))[0].error.kind == "infrastructure"


async def test_an_attempt_and_its_writes_outlive_a_killed_redis(own, store):
    job = await Driver.start(store)
    lease = await job.next()
    await job.post(lease, "steps", {"steps": [{"kind": "event", "name": "before"}]})
    own[0].kill()
    waiting = asyncio.create_task(job.post(lease, "steps", {"steps": [{"kind": "event", "name": "during"}]}))
    await asyncio.sleep(LEASE_SECONDS + 0.5)
    assert not waiting.done()
    own[0].start()
    assert await waiting == (200, {"stored": True})
    await asyncio.sleep(0.6)  # The reaper gets its turn before the heartbeat does.
    assert (await job.runner.heartbeat([lease.id]))[lease.id] > LEASE_SECONDS
    await job.finish(lease)
    [rollout] = await job.rollouts()
    assert (rollout.attempt, [step.name for step in rollout.steps]) == (1, ["before", "during"])


async def test_a_restarted_server_keeps_tokens_and_registry_changes(own, store):
    assert [model.endpoints for model in await store.list_models()] == [["http://127.0.0.1:1/v1"]]
    await store.add_model(Model(name="seeded", endpoints=["http://127.0.0.1:2"]), check=False)
    job = await Driver.start(store)
    lease = await job.next()
    own[1].kill()
    own[1].start()
    assert (await job.post(lease, "result", {"reward": 1}))[0] == 204
    assert [model.endpoints for model in await store.list_models()] == [["http://127.0.0.1:2/v1"]]


async def test_a_full_redis_lets_work_finish_and_starts_no_agent(own, store):
    job = await Driver.start(store, samplesPerTask=2, verifier=VERIFIER)
    agent = await job.next()
    own[0].client.config_set("maxmemory", 1)
    try:
        assert (await job.post(agent, "steps", {"steps": [{"kind": "event", "name": "x"}]}))[0] == 200
        await job.finish(agent)
        [verifier] = await job.lease()
        await job.finish(verifier, {"reward": 1})
        assert await job.lease() == []
        assert "Redis is full" in (await job.status()).message
    finally:
        own[0].client.config_set("maxmemory", 0)
    assert (await job.next()).sample == 1


async def test_a_job_says_when_redis_has_no_room_for_its_tasks(own, store):
    job = await Driver.start(store, close=False)
    url, tasks = f"{job.runner.url}/v1/jobs/{job.id}/tasks", {"tasks": [{"input": {"q": "x" * 4_000_000}}]}
    # Redis is not full, but would be with these tasks.
    own[0].client.config_set("maxmemory", own[0].client.info("memory")["used_memory"] + 2_000_000)
    try:
        status, refusal = await http("POST", url, ADMIN_KEY, tasks)
        assert (status, refusal["error"]["message"]) == (503, (await job.status()).message)
        assert "no room for more of this job's tasks" in refusal["error"]["message"]
    finally:
        own[0].client.config_set("maxmemory", 0)
    assert (await http("POST", url, ADMIN_KEY, tasks))[0] == 200
    assert (await job.status()).message is None


def test_data_of_a_newer_format_is_refused(tmp_path):
    with RedisProcess(tmp_path) as redis:
        redis.client.set("rollyard:format", 99)
        env = ServerProcess(redis.url, None).env
        ended = subprocess.run([sys.executable, "-m", "rollyard.server"], env=env, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "format 99" in ended.stderr
    assert "Traceback" not in ended.stderr


async def test_a_lease_request_that_arrives_again_late_does_not_revive_the_old_attempts_token(store):
    job = await Driver.start(store)
    old = await job.next(id="delayed")
    await job.finish(old, ending="released")
    new = await job.next(id="delayed")
    assert (await job.post(old, "steps", {"steps": [{"kind": "event", "name": "stale"}]}))[0] != 200
    await job.finish(old, {"reward": 0})
    await job.finish(new, {"reward": 1})
    [rollout] = await job.rollouts()
    assert (rollout.attempt, rollout.reward, rollout.steps) == (2, 1, [])
