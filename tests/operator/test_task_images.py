"""Pulling ahead, against a real server and a cluster whose pods do only what a test says."""

import copy
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from rollyard.kube.api import KubeError
from rollyard.schemas.errors import ErrorCode
from rollyard_operator import task_images
from rollyard_operator.manifests import attempt_pod
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import Owner
from rollyard_operator.pod_runner import PodRunner
from rollyard_operator.pods import JobPods
from rollyard_operator.runner import Context
from rollyard_operator.settings import Settings
from rollyard_operator.task_images import TaskImages
from tests.support.jobs import Driver

SETTINGS = Settings(url="http://server", admin_key="key", platform_image="platform")
PULLING = {"waiting": {"reason": "ContainerCreating"}}
PULLED = {"terminated": {"reason": "StartError", "containerID": "c"}}
MISSING = {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}}
LIMITED = {"waiting": {"reason": "ErrImagePull", "message": "429 Too Many Requests"}}


class Scene:
    """It is also the cluster."""

    @classmethod
    async def start(cls, admin, images, **spec):
        self = cls()
        rows = [{"image": image} for image in images]
        self.job = await Driver.start(admin, rows, tasks={"imageField": "image"}, **spec)
        status = await self.job.status()
        owner = Owner(status.name, "default", status.job_id)
        self.cache, self.created = PodCache(self, []), {}
        self.pods = JobPods(self, self.cache, owner)
        self.context = Context(owner, status.spec, SETTINGS, admin, self.pods, lambda: None)
        self.runner = TaskImages(self.context, status)
        self.refusals = []
        return self

    async def create(self, path, body):
        if self.refusals:
            raise self.refusals.pop()
        body["metadata"] |= {"uid": uuid.uuid4().hex, "creationTimestamp": datetime.now(UTC).isoformat()}
        self.created[body["metadata"]["name"]] = body
        return body | {"status": {}}

    async def delete(self, path, *_):
        self.cache.observe(self.pods.get(path.rpartition("/")[2]), gone=True)

    async def start_attempt(self):
        lease = await self.job.next()
        pod = attempt_pod(self.context.owner, self.context.spec, lease, SETTINGS)
        await self.pods.create(pod)
        return lease, pod

    def pull_pods(self):
        return {
            pod["spec"]["containers"][0]["image"]: self.created[name]
            for name, pod in self.pods.of_stages("pull").items()
        }

    def show(self, pod, state, *, age=0):
        pod = copy.deepcopy(pod)
        pod["spec"].setdefault("nodeName", "node")
        started = (datetime.now(UTC) - timedelta(seconds=age)).isoformat()
        self.cache.observe(
            pod | {"status": {"startTime": started, "containerStatuses": [{"name": "agent", "state": state}]}}
        )

    async def step(self):
        await self.runner._step()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(task_images, "_STEP_SECONDS", 0)
    monkeypatch.setattr(task_images, "_READ_SECONDS", 0)


async def test_a_few_pods_pull_the_next_images_and_fail_the_tasks_of_a_missing_one(admin):
    scene = await Scene.start(admin, "abcdefa")
    await scene.step()
    assert list(scene.pull_pods()) == list("abcd")
    scene.show(scene.pull_pods()["a"], MISSING)
    scene.show(scene.pull_pods()["b"], PULLED)
    await scene.step()
    assert list(scene.pull_pods()) == list("cdef")
    assert [each.input["image"] for each in await scene.job.rollouts() if each.state == "failed"] == ["a", "a"]
    assert scene.runner.problem is None


async def test_a_pull_pod_goes_where_an_attempt_could_and_takes_nothing_else(admin):
    placing = {"imagePullSecrets": [{"name": "s"}], "nodeSelector": {"a": "b"}, "tolerations": [{"key": "c"}]}
    agent = {"name": "agent", "imagePullPolicy": "Never", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    rest = {"containers": [agent, {"name": "sidecar"}], "volumes": [{"name": "v"}], "priorityClassName": "high"}
    scene = await Scene.start(admin, "a", podTemplate={"spec": placing | rest})
    await scene.step()
    pod = scene.pull_pods()["a"]
    (container,) = pod["spec"]["containers"]
    assert placing.items() <= pod["spec"].items()
    assert pod["spec"].keys().isdisjoint(["volumes", "priorityClassName"])
    assert container["imagePullPolicy"] == "Never"
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert pod["metadata"]["ownerReferences"][0]["uid"] == scene.job.id


async def test_a_refused_pull_pod_is_not_the_jobs_problem(admin):
    scene = await Scene.start(admin, "a")
    scene.refusals.append(KubeError("exceeded quota", ErrorCode.FORBIDDEN))
    await scene.step()
    await scene.step()
    assert (scene.pull_pods(), scene.runner.problem) == ({}, None)


async def test_a_suspended_job_pulls_nothing(admin):
    scene = await Scene.start(admin, "a", suspend=True)
    await scene.step()
    assert not scene.pull_pods()


async def test_one_pods_failure_frees_the_places_of_all_that_wait_for_its_image(admin):
    scene = await Scene.start(admin, "ab", samplesPerTask=3, parallelism=2)
    (_, failing), _ = await scene.start_attempt(), await scene.start_attempt()
    scene.show(failing, LIMITED)
    await scene.step()
    assert [lease.image for lease in await scene.job.lease()] == ["b", "b"]
    assert (await scene.job.status()).counts.failed == 0
    assert scene.runner.problem.reason == "ImageUnavailable"


async def test_one_nodes_failure_ends_no_attempt_on_another(admin):
    scene = await Scene.start(admin, "a", samplesPerTask=3)
    (running, first), (starting, _), (failing, third) = [await scene.start_attempt() for _ in range(3)]
    scene.show(first, {"running": {"startedAt": "2030-01-01T00:00:00Z"}})
    await scene.step()
    scene.show(third, MISSING)
    await scene.step()
    assert set(await scene.job.runner.heartbeat([running.id, starting.id, failing.id])) == {running.id, starting.id}
    assert (await scene.job.status()).counts.failed == 0


async def test_a_slow_pull_goes_on_in_a_pull_pod_while_a_ready_task_takes_its_place(admin):
    scene = await Scene.start(admin, ["slow", "ready"], parallelism=1)
    lease, pod = await scene.start_attempt()
    scene.show(pod, PULLING, age=30)
    await scene.step()
    assert scene.pull_pods()["slow"]["spec"]["nodeName"] == "node"
    scene.show(scene.pull_pods()["slow"], PULLING, age=30)
    await scene.step()
    assert await scene.job.runner.heartbeat([lease.id])
    scene.show(scene.pull_pods()["ready"], PULLED)
    await scene.step()
    assert (await scene.job.next()).image == "ready"
    assert list(scene.pull_pods()) == ["slow"]


async def test_a_pod_that_is_left_pulling_holds_no_place(admin):
    scene = await Scene.start(admin, "ab", parallelism=2)
    (_, pulling), (_, running) = await scene.start_attempt(), await scene.start_attempt()
    scene.show(pulling, PULLING)
    scene.show(running, {"running": {"startedAt": "2030-01-01T00:00:00Z"}})
    await scene.step()
    # Neither pod is of an attempt that this runner holds.
    assert PodRunner(scene.context, await scene.job.status(), ["agent"])._room() == 1
