"""Two teams on one Redis, of which one floods it."""

import asyncio
import json
import os
import uuid

import aiohttp
import pytest
from pydantic import ValidationError

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.schemas.quotas import Quotas
from rollyard.store.redis import keys
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisClusterProcesses, ServerProcess, chosen_redis
from tests.support.upstream import ScriptedModel, until

pytestmark = pytest.mark.heavy

QUOTA = 1 << 20
QUOTAS = json.dumps({"default": {"memory": "1Mi"}, "namespaces": {"few": {"jobs": 2}, "free": {"memory": None}}})


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with chosen_redis(tmp_path_factory.mktemp("redis")) as process:
        yield process


@pytest.fixture(scope="module")
def server(redis, tmp_path_factory):
    with ServerProcess(redis.url, tmp_path_factory.mktemp("quotas") / "log", quotas=QUOTAS) as process:
        yield process
    assert "Traceback" not in process.log.read_text()


@pytest.fixture
async def store(server):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as client:
        yield client


async def start(store, namespace, tasks=2, **spec):
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}} | spec
    job = Driver(store, await store.create_job(f"job-{uuid.uuid4().hex[:8]}", spec, namespace=namespace))
    await store.add_tasks(job.id, [{"n": n} for n in range(tasks)])
    return job


def noise():
    """100 kB, and half of that once it is compressed."""
    return os.urandom(50_000).hex()


async def add_task(job):
    """With no client, which would wait."""
    return await http(
        "POST", f"{job.runner.url}/v1/jobs/{job.id}/tasks", ADMIN_KEY, {"tasks": [{"input": {"x": noise()}}]}
    )


async def flood(write):
    """How many writes were taken, and the refusal's status and message."""
    for taken in range(60):
        status, reply = await write()
        if status >= 400:
            return taken, status, reply["error"]["message"]
    return 60, None, None


async def gauges(url, team):
    """Waits for the team to appear, since a server answers with the same gauges for a second."""
    label, text = f'{{team="{team}"}} ', ""
    while label not in text:
        async with aiohttp.request("GET", f"{url}/metrics") as response:
            text = await response.text()
    lines = [line.partition(label) for line in text.splitlines()]
    return {name.removeprefix("rollyard_namespace_"): float(value) for name, found, value in lines if found}


async def check_runs(job):
    assert (await add_task(job))[0] == 200
    await job.finish(await job.next(), {"reward": 1})
    status = await job.status()
    assert (status.counts.succeeded, status.message) == (1, None)


async def check_flood_of_tasks(store):
    quiet, loud = await start(store, "team-a"), await start(store, "team-a")
    running = await quiet.next()
    taken, status, message = await flood(lambda: add_task(loud))
    assert (taken, status) == (11, 503)
    assert "namespace team-a has reached its memory quota of 1.0 MiB" in message

    async def told():
        return (await quiet.status()).message == message

    await until(told)
    assert await loud.lease() == await quiet.lease() == []
    with pytest.raises(RollyardError, match="memory quota"):
        await start(store, "team-a")
    await check_runs(await start(store, "team-b"))
    # What was running finishes.
    assert (await quiet.post(running, "steps", {"steps": [{"kind": "event", "name": "late"}]}))[0] < 300
    await quiet.finish(running, {"reward": 1})
    seen = await gauges(quiet.runner.url, "team-a")
    assert QUOTA < seen.pop("memory_bytes") < 1.2 * QUOTA
    assert seen == {"memory_limit_bytes": QUOTA, "jobs": 2}

    await store.delete_job(loud.id)
    await quiet.finish(await quiet.next(), {"reward": 1})
    assert (await quiet.status()).counts.succeeded == 2


async def test_a_flood_of_tasks_holds_up_only_its_own_namespace(store):
    await check_flood_of_tasks(store)


@pytest.mark.long
async def test_the_same_on_a_redis_cluster(tmp_path):
    with RedisClusterProcesses(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", quotas=QUOTAS) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
            await check_flood_of_tasks(store)


@pytest.mark.parametrize("kind", ["steps", "artifacts", "calls"])
async def test_a_live_attempt_that_floods_is_stopped_and_never_scored(store, kind):
    async with ScriptedModel().serving() as model:
        await model.register(store)
        job = await start(store, kind, model={"name": model.name})
        lease = await job.next()
        url = job.runner.url

        def call():
            body = {"model": model.name, "messages": [{"role": "user", "content": noise() + noise()}]}
            return http("POST", f"{url}/v1/chat/completions", lease.model_key, body)

        writes = {
            "steps": lambda: job.post(lease, "steps", {"steps": [{"kind": "event", "name": "x", "data": noise()}]}),
            "artifacts": lambda: http(
                "PUT", f"{url}/v1/attempt/artifacts/{uuid.uuid4()}", lease.token, noise().encode()
            ),
            "calls": call,
        }
        taken, status, message = await flood(writes[kind])
        assert (status, "twice its memory quota" in message) == (400, True)
        assert (await job.post(lease, "result", {"reward": 1}))[0] == 400
        await job.finish(lease, {"reward": 1})

    rollout = (await job.rollouts())[0]
    assert (rollout.state, rollout.reward, len(rollout.steps) + len(rollout.artifacts)) == ("queued", None, taken)
    [attempt] = await store.list_attempts(rollout.id)
    assert (attempt.error.kind, attempt.error.message) == ("infrastructure", message)
    assert await job.lease() == []


async def test_small_calls_count_for_about_what_redis_spends_on_them(store, server, redis):
    async with ScriptedModel().serving() as model:
        await model.register(store)
        job = await start(store, "small", model={"name": model.name})
        lease = await job.next()
        for number in range(40):
            body = {"messages": [{"role": "user", "content": str(number)}]}
            await http("POST", f"{server.url}/v1/chat/completions", lease.model_key, body)
    spent = sum(redis.client.memory_usage(keys.key(job.id, name), samples=0) for name in ("data", "notes"))
    assert 0.7 < (await gauges(server.url, "small"))["memory_bytes"] / spent < 2


@pytest.mark.parametrize("kind", ["metadata", "events"])
async def test_what_agent_lightnings_trainer_adds_to_tasks_counts(store, kind):
    job = await start(store, kind, model={"name": "policy"}, agentLightning={})
    rollouts = f"{job.runner.url}/v1/agent-lightning/{job.id}/api/rollouts"

    async def add():
        name, large = uuid.uuid4().hex, {"x": noise()}
        rollout = {"rollout_id": name, "input": {}, "metadata": large if kind == "metadata" else {}}
        status, reply = await http("POST", rollouts, ADMIN_KEY, [rollout])
        if status < 300 and kind == "events":
            await http("POST", f"{rollouts}/{name}/attempt/0/events", ADMIN_KEY, {"event_type": "x", "data": large})
        return status, reply

    assert (await flood(add))[:2] == (11, 503)


async def test_the_number_of_jobs(store):
    made = await asyncio.gather(*(start(store, "few") for _ in range(4)), return_exceptions=True)
    first, _ = [each for each in made if isinstance(each, Driver)]
    assert all("namespace few has reached its quota of 2 jobs" in str(e) for e in made if isinstance(e, Exception))
    await store.create_job(first.name, (await first.status()).spec, job_id=first.id, namespace="few")
    await store.delete_job(first.id)
    await start(store, "few")


@pytest.mark.parametrize("namespace", [None, "free"])
async def test_some_jobs_have_no_quota(store, namespace):
    job = await start(store, namespace)
    assert (await flood(lambda: add_task(job)))[0] == 60


@pytest.mark.long
async def test_the_archive_frees_room_at_once_and_a_quota_can_be_taken_away(tmp_path):
    settings = {"quotas": QUOTAS, "archive_url": tmp_path / "archive"}
    with chosen_redis(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", **settings) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
            job = await start(store, "team-a", tasks=0)

            def held():
                return int(redis.client.hget(keys.key(job.id, "job"), "bytes"))

            empty = held()

            async def run_one():
                lease = await job.next()
                await job.post(lease, "steps", {"steps": [{"kind": "event", "name": "x", "data": noise()}]})
                for content in (b"first", b"the second"):
                    await http("PUT", f"{server.url}/v1/attempt/artifacts/file", lease.token, content)
                await job.post(lease, "result", {"reward": 1})
                await job.finish(lease)

            async def run_all():
                for _ in range(14):
                    await run_one()

            # More than the quota, with ten minutes to go until any group is old enough to move.
            await asyncio.gather(store.add_tasks(job.id, [{"x": noise()} for _ in range(14)]), run_all())
            assert [each.reward for each in await job.rollouts()] == [1] * 14

            server.stop()
            server.env |= {"ROLLYARD_QUOTAS": "", "ROLLYARD_ARCHIVE_AFTER_SECONDS": "0"}
            server.start()

            async def all_is_freed():
                return held() == empty and not redis.client.hexists(keys.key(job.id, "job"), "quota")

            await until(all_is_freed)


@pytest.mark.parametrize("quota", [{"memory": "lots"}, {"memory": 0}, {"jobs": -1}, {"tasks": 1}])
def test_a_bad_quota_is_refused(quota):
    with pytest.raises(ValidationError):
        Quotas(default=quota)
