"""Several processes on one port."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollyard import AsyncRolloutStore, RolloutStore
from rollyard.store.redis import keys
from tests.judge.test_server import ASK, call_and_give_up
from tests.server.test_metrics import exposition
from tests.support.jobs import Driver, http
from tests.support.processes import eventually, is_alive
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, start, until


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as model:
        yield model


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path) as redis:
        yield redis


def replicas(redis):
    return set(redis.client.zrange(keys.key(keys.REGISTRY_TAG, "replicas"), 0, -1))


@pytest.fixture
def server(redis, tmp_path):
    with ServerProcess(redis.url, tmp_path / "log", workers=2) as server:
        eventually(lambda: len(replicas(redis)) == 2)
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
async def store(server):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
        yield store


async def call(server, lease):
    """On a connection of its own."""
    return (await http("POST", f"{server.url}/v1/chat/completions", lease.model_key, ASK))[0]


async def calls_by_worker(server):
    families = list(text_string_to_metric_families(await exposition(server)))
    assert max(Counter(family.name for family in families).values()) == 1
    samples = [sample for family in families for sample in family.samples]
    assert [sample.labels for sample in samples if sample.name == "rollyard_redis_up"] == [{}]
    return {each.labels["worker"]: each.value for each in samples if each.name == "rollyard_model_call_seconds_count"}


async def test_workers_share_the_calls_are_all_scraped_and_drain(server, store, redis, model):
    _, lease, _ = await start(store, model)
    assert {await call(server, lease) for _ in range(40)} == {200}
    for _ in range(4):
        counts = await calls_by_worker(server)
        assert (counts.keys(), sum(counts.values())) == ({"0", "1"}, 40)

    released, workers = model.hold(), server.workers()
    calls = asyncio.gather(*(call(server, lease) for _ in range(20)))
    await until(lambda: len(model.requests) == 60)
    server.process.terminate()
    await until(lambda: not server.takes_connections())
    released.set()
    assert set(await calls) == {200}
    assert await asyncio.to_thread(server.process.wait) == 0
    assert not any(map(is_alive, workers))
    assert replicas(redis) == set()


@pytest.mark.heavy
async def test_a_dead_worker_is_replaced_and_no_worker_outlives_its_parent(server, store, redis, model):
    job, lease, _ = await start(store, model)
    before, (victim, survivor) = replicas(redis), server.workers()
    os.kill(victim, signal.SIGKILL)
    await until(lambda: not is_alive(victim))
    await job.finish(lease, {"reward": 0})
    assert (await store.list_attempts(lease.rollout_id))[0].error.kind == "infrastructure"
    lease = await job.next()
    assert {await call(server, lease) for _ in range(40)} == {200}
    assert (len(replicas(redis)), len(replicas(redis) & before)) == (2, 1)

    workers = server.workers()
    assert (len(workers), survivor in workers) == (2, True)
    server.process.kill()
    await until(lambda: not any(map(is_alive, workers)))


@pytest.mark.heavy
@pytest.mark.long
async def test_calls_given_up_on_in_the_workers_stall_are_not_scored(server, store, model):
    await model.register(store)
    job = await Driver.start(store, model={"name": model.name}, samplesPerTask=20, parallelism=20)
    bystander, *leases = await job.lease()
    stalled = server.workers()[0]
    model.hold()
    os.kill(stalled, signal.SIGSTOP)
    try:
        for lease in leases:
            call_and_give_up(server, lease)
        reports = asyncio.gather(*(job.finish(lease, {"reward": 0}) for lease in reversed(leases)))
        await asyncio.sleep(0.3)
    finally:
        os.kill(stalled, signal.SIGCONT)
    await reports
    await job.finish(bystander, {"reward": 1})
    assert [rollout.reward for rollout in await job.rollouts() if rollout.state != "queued"] == [1]


@pytest.mark.heavy
@pytest.mark.long
async def test_an_attempt_that_begins_long_into_a_workers_stall_is_not_scored(server, store, redis, model):
    await model.register(store)
    job = await Driver.start(store, model={"name": model.name}, samplesPerTask=2, parallelism=2)
    stalled = server.workers()[0]
    os.kill(stalled, signal.SIGSTOP)
    try:
        await asyncio.to_thread(eventually, lambda: len(replicas(redis)) == 1)
        asked = {"id": "a" * 32, "limit": 1}
        (lease,) = (await from_a_live_worker(server, f"/v1/jobs/{job.id}/leases", asked))["leases"]
        report = {"id": lease["id"], "ending": "exited", "exit_code": 0, "result": '{"reward": 0}'}
        await from_a_live_worker(server, f"/v1/jobs/{job.id}/reports", {"reports": [report]})
    finally:
        os.kill(stalled, signal.SIGCONT)
    (attempt,) = await store.list_attempts(lease["rollout_id"])
    assert (attempt.error and attempt.error.kind) == "infrastructure"

    await until(lambda: len(replicas(redis)) == 2)
    lease = await job.next()
    await job.finish(lease, {"reward": 1})
    assert (await store.get_rollout(lease.rollout_id)).reward == 1


async def from_a_live_worker(server, path, body):
    """Each try has a connection of its own, which may go to any worker."""
    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {ADMIN_KEY}"}) as session:
        for _ in range(30):
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5), session.get(f"{server.url}/healthz") as reply:
                    await reply.read()
                async with session.post(server.url + path, json=body, raise_for_status=True) as reply:
                    return await reply.json()
    raise AssertionError("no worker answered")


@pytest.mark.heavy
def test_a_worker_whose_loop_is_stuck_exits_and_says_where():
    program = """
import asyncio, time
from rollyard.server.workers import exit_when_stuck

async def blocks_the_loop():
    watching = asyncio.create_task(exit_when_stuck(1))
    await asyncio.sleep(1.2)
    print("alive", flush=True)
    time.sleep(30)

asyncio.run(blocks_the_loop())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, "blocks_the_loop" in done.stderr) == (1, "alive\n", True)


@pytest.mark.heavy
@pytest.mark.long
def test_workers_that_can_never_start_end_the_server(redis, tmp_path):
    redis.client.set(keys.FORMAT_KEY, keys.FORMAT + 1)
    env = ServerProcess(redis.url, tmp_path / "log", workers=2).env
    done = subprocess.run([sys.executable, "-m", "rollyard.server"], env=env, capture_output=True, text=True)
    assert (done.returncode, "upgrade Rollyard" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.heavy
@pytest.mark.long
def test_an_embedded_server_with_workers_starts_each_sandbox_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_WORKERS", "3")
    with RolloutStore.open(tmp_path / "data") as store:
        for _ in range(4):
            with store.sandbox("any") as sandbox:
                sandbox.upload("note", b"kept")
                assert {sandbox.exec("cat note").stdout for _ in range(5)} == {"kept"}
    log = (tmp_path / "data/server.log").read_text()
    assert (log.count('"ready"'), "Traceback" in log, "sandbox_failed" in log) == (3, False, False)
