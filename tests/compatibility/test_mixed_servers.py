"""In a rolling upgrade, a release's server and today's work on one Redis for a while."""

import asyncio
import signal
import uuid

import pytest

from rollyard import AsyncRolloutStore
from rollyard.sequences import to_sequences
from rollyard.store.redis import keys
from rollyard_operator.controller import JobController
from rollyard_operator.pod_cache import PodCache
from tests.compatibility.releases import RELEASES
from tests.compatibility.trees import unpack
from tests.operator.test_controller import SETTINGS, SPEC, Cluster
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, sdk, until

pytestmark = [pytest.mark.heavy, pytest.mark.long]


@pytest.fixture
def shared_redis(tmp_path):
    with RedisProcess(tmp_path) as redis:
        yield redis


@pytest.fixture(params=RELEASES)
def servers(request, shared_redis, tmp_path, tmp_path_factory):
    """Only the new one would archive anything in the time of a test."""
    tree = unpack(request.param, tmp_path_factory.mktemp("release"))
    archive = tmp_path / "archive"
    old = ServerProcess(shared_redis.url, tmp_path / "old.log", archive_url=archive)
    old.env["PYTHONPATH"] = str(tree / "src")
    new = ServerProcess(shared_redis.url, tmp_path / "new.log", archive_url=archive, archive_after_seconds=0)
    with old, new:
        yield old, new


async def start_old_job(old, store):
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}
    await http("POST", f"{old.url}/v1/jobs", ADMIN_KEY, {"job_id": str(uuid.uuid4()), "name": "job", "spec": spec})
    job = Driver(store, await store.get_job("job"))
    await store.add_tasks(job.id, [{}])
    return job, await job.next(expires=False)


async def test_an_old_server_that_is_slow_to_find_redis_again_can_still_read(servers, shared_redis):
    old, new = servers
    async with AsyncRolloutStore.connect(new.url, key=ADMIN_KEY) as store:
        job, lease = await start_old_job(old, store)
        old.send(signal.SIGSTOP)
        await until(lambda: shared_redis.client.zcard(keys.key(keys.REGISTRY_TAG, "replicas")) == 1)
        step = {"kind": "event", "name": "posted", "data": "long " * 1000}
        await job.post(lease, "steps", {"steps": [step]})
        old.send(signal.SIGCONT)
        status, attempts = await http("GET", f"{old.url}/v1/rollouts/{lease.rollout_id}/attempts", ADMIN_KEY)
        assert status == 200
        assert attempts[0]["steps"][0]["data"] == step["data"]


async def test_todays_server_archives_nothing_until_the_old_one_has_gone(servers, tmp_path):
    old, new = servers
    async with AsyncRolloutStore.connect(new.url, key=ADMIN_KEY) as store:
        job, lease = await start_old_job(old, store)
        await job.finish(lease, {"reward": 1})
        # Many of the archiver's rounds.
        await asyncio.sleep(5)
        status, rollout = await http("GET", f"{old.url}/v1/rollouts/{lease.rollout_id}", ADMIN_KEY)
        assert status == 200, rollout
        assert rollout["reward"] == 1
        old.stop()
        await until(lambda: any(tmp_path.glob("archive/*/*.parquet")))


async def test_each_reads_the_steps_that_the_other_stores(servers):
    old, new = servers
    async with AsyncRolloutStore.connect(new.url, key=ADMIN_KEY) as store, ScriptedModel().serving() as model:
        await model.register(store)
        spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": model.name}}
        new_job = {"job_id": str(uuid.uuid4()), "name": "job", "spec": spec}
        # The old server could not read a job that the new one stored.
        assert (await http("POST", f"{new.url}/v1/jobs", ADMIN_KEY, new_job))[0] == 503
        await http("POST", f"{old.url}/v1/jobs", ADMIN_KEY, new_job)
        job = Driver(store, await store.get_job("job"))
        await store.add_tasks(job.id, [{}])
        lease = await job.next(expires=False)
        messages, sent = [], []

        async def call(server, text):
            messages.append({"role": "user", "content": text})
            sent.append(list(messages))
            reply = await sdk(server.url, lease).chat.completions.create(model="any", messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})

        await call(new, "short")
        await call(old, "long " * 1000)
        await call(new, "longer " * 1000)
        await job.post(lease, "steps", {"steps": [{"kind": "event", "name": "posted"}]})
        status, attempts = await http("GET", f"{old.url}/v1/rollouts/{lease.rollout_id}/attempts", ADMIN_KEY)
        assert status == 200
        *calls, event = attempts[0]["steps"]
        assert ([call["request"]["messages"] for call in calls], event["name"]) == (sent, "posted")

        old.stop()
        await store.create_job("later", spec)
        await call(new, "after")
        await job.finish(lease, {"reward": 1})
        [rollout] = await job.rollouts()
        calls = [step for step in rollout.steps if step.kind == "model_call"]
        assert (rollout.state, [call.request["messages"] for call in calls]) == ("succeeded", sent)
        last = to_sequences(rollout)[-1]
        assert list(last.token_ids) == calls[-1].prompt_token_ids + calls[-1].completion_token_ids


async def test_todays_operator_does_not_fail_a_job_that_the_old_server_refuses(servers):
    statuses = asyncio.Queue()

    class Watched(Cluster):
        async def patch(self, path, body):
            if "status" in body:
                statuses.put_nowait(body["status"])
            return await super().patch(path, body)

    metadata = {"name": "eval", "namespace": "a", "uid": str(uuid.uuid4()), "generation": 1, "resourceVersion": "1"}
    body = {"metadata": metadata, "spec": SPEC, "status": {}}
    cluster = Watched(body)
    async with AsyncRolloutStore.connect(servers[0].url, key=ADMIN_KEY) as store:
        running = asyncio.create_task(JobController(body, SETTINGS, cluster, PodCache(cluster, []), store).run())
        status = await statuses.get()
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    assert (status["phase"], status["reason"]) == ("Pending", "Retrying")
    assert "unknown field" in status["message"]
