"""In a rolling upgrade, a release's server and today's work on one Redis for a while."""

import asyncio
import uuid

import pytest

from rollyard import AsyncRolloutStore
from rollyard.sequences import to_sequences
from rollyard_operator.controller import JobController
from rollyard_operator.pod_cache import PodCache
from tests.compatibility.releases import RELEASES
from tests.compatibility.trees import unpack
from tests.operator.test_controller import SETTINGS, SPEC, Cluster
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, sdk

pytestmark = [pytest.mark.heavy, pytest.mark.long]


@pytest.fixture(params=RELEASES)
def servers(request, tmp_path, tmp_path_factory):
    tree = unpack(request.param, tmp_path_factory.mktemp("release"))
    with RedisProcess(tmp_path) as redis:
        old = ServerProcess(redis.url, tmp_path / "old.log")
        old.env["PYTHONPATH"] = str(tree / "src")
        with old, ServerProcess(redis.url, tmp_path / "new.log") as new:
            yield old, new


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
