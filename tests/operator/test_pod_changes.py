"""A runner's work follows what changes, against a real server and a cluster whose pods do only what a test says."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from rollyard.client.runner import RunnerClient
from rollyard_operator import pod_runner, runner, verdicts
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import Owner
from rollyard_operator.pod_runner import PodRunner
from rollyard_operator.pods import JobPods
from rollyard_operator.pool import Pool
from rollyard_operator.runner import Context
from rollyard_operator.settings import Settings
from tests.operator.test_pod_cache import until
from tests.support.jobs import Driver

SETTINGS = Settings(url="http://server", admin_key="key", platform_image="platform")
PODS = 20
DONE = {"terminated": {"exitCode": 0, "message": '{"reward": 1}'}}


def running(seconds=0):
    return {"running": {"startedAt": (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()}}


class Cluster:
    def __init__(self):
        self.cache, self.pods, self.created = PodCache(self, []), {}, 0

    async def create(self, path, body):
        name = body["metadata"]["name"]
        body["metadata"] |= {"uid": name, "creationTimestamp": datetime.now(UTC).isoformat()}
        self.pods[name] = body
        self.created += 1
        self.show(name, running())
        return body

    async def get(self, path):
        return self.pods[path.rpartition("/")[2]]

    async def request(self, *_, **__):
        return b""

    async def delete(self, path, uid, grace):
        self.cache.observe(self.pods.pop(uid), gone=True)

    def show(self, name, state):
        phase = "Running" if "running" in state else "Succeeded"
        self.pods[name]["status"] = {"phase": phase, "containerStatuses": [{"name": "agent", "state": state}]}
        self.cache.observe(self.pods[name])


@pytest.fixture
async def start(admin, monkeypatch):
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(pod_runner, "_COUNT_SECONDS", 0)
    monkeypatch.setattr(pod_runner, "_QUICK_COUNT_SECONDS", 0.05)
    started = []

    async def start(isolation="Pod", **spec):
        driver = await Driver.start(admin, [{}] * 2 * PODS, image="a", isolation=isolation, parallelism=PODS, **spec)
        job, cluster = await driver.status(), Cluster()
        owner = Owner(job.name, "default", job.job_id)
        context = Context(owner, job.spec, SETTINGS, admin, JobPods(cluster, cluster.cache, owner), lambda: None)
        made = PodRunner(context, job, ["agent"]) if isolation == "Pod" else Pool(context, job, "agent")
        made._has_worker = True
        started.append((driver, asyncio.create_task(made.run())))
        await until(lambda: len(cluster.pods) == PODS)
        await until(lambda: not (made._to_judge if isolation == "Pod" else made._changed))
        return driver, cluster

    yield start
    for driver, task in started:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await admin.delete_job(driver.id)


@pytest.mark.parametrize(
    "spec", [{}, {"isolation": "Process", "pool": {"attemptsPerPod": 1, "replaceAfterAttempts": 1}}]
)
async def test_one_pods_end_has_no_other_pod_read_and_no_lease_asked_about(start, monkeypatch, spec):
    _, cluster = await start(**spec)
    others = set(cluster.pods)
    ending = others.pop()
    read, asked = set(), Counter()
    states = verdicts._states
    monkeypatch.setattr(verdicts, "_states", lambda pod: read.add(pod["metadata"]["name"]) or states(pod))
    for method in ("heartbeat", "live_leases"):
        monkeypatch.setattr(RunnerClient, method, lambda *_, method=method: asked.update([method]))
    cluster.show(ending, DONE)
    await until(lambda: cluster.created == PODS + 1 and ending not in cluster.pods)
    assert ending in read
    assert (read & others, asked) == (set(), {})


async def test_the_pod_of_an_attempt_that_the_server_has_ended_is_replaced(start):
    driver, cluster = await start()
    before = set(cluster.pods)
    lease = (await driver.runner.live_leases())[0]
    await driver.finish(lease, {"reward": 1})
    await until(lambda: cluster.created == PODS + 1)
    assert before - cluster.pods.keys() == {Owner(driver.name, "default", driver.id).pod_name("agent", lease.id)}


async def test_a_pod_that_never_changes_still_times_out(start):
    driver, cluster = await start(config={"timeoutSeconds": 100, "maxAttempts": 1})
    name = next(iter(cluster.pods))
    cluster.show(name, running(seconds=100.8))
    await until(lambda: name not in cluster.pods)
    assert (await driver.status()).last_error.kind == "timeout"
