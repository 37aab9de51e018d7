"""The reconciler between a scripted server and a scripted cluster. tests/e2e has it between the real ones."""

import asyncio
import copy
import uuid
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web

from rollyard.kube.api import KubeError, Listing
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.sandboxes import WantedSandbox, WantedSandboxes
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.sandboxes import reconciler, verdicts
from rollyard_operator.sandboxes.reconciler import SandboxReconciler
from rollyard_operator.settings import Settings

SETTINGS = Settings(url="u", admin_key="k", platform_image="p", namespaces=["home"], release_namespace="home")
TIME = "2030-01-01T00:00:00Z"
RUNNING = {"running": {"startedAt": TIME}}


def exited(code, **more):
    return {"terminated": {"exitCode": code, "startedAt": TIME, "finishedAt": TIME} | more}


async def until(check):
    async with asyncio.timeout(20):
        while not check():
            await asyncio.sleep(0.005)


class Server:
    def __init__(self):
        self.to_start, self.running, self.reports = {}, set(), {}
        self.version, self.asked, self.away = 0, 0, False
        self.told = {}

    def want(self, **fields):
        given = {"container": {"image": "env"}, "secret": "hush", "namespace": None, "job_id": None, "pod_template": {}}
        sandbox = WantedSandbox(id=uuid.uuid4().hex, **given | fields)
        self.to_start[sandbox.id] = sandbox
        self.version += 1
        return sandbox.id

    def drop(self, sandbox):
        self.to_start.pop(sandbox, None)
        self.running.discard(sandbox)
        self.version += 1

    async def hears(self, sandbox, state):
        await until(lambda: sandbox in self.reports and self.reports[sandbox].state == state)
        return self.reports[sandbox]

    async def fetch(self, kind, method, route, query):
        self._check()
        while query.get("version") == str(self.version):
            await asyncio.sleep(0.005)
        now = self.told[str(self.version)] = dict.fromkeys(self.running) | self.to_start
        before = self.told.get(query.get("version")) if query.get("changes") else None
        changed = {key: value for key, value in now.items() if not before or (key, value) not in before.items()}
        return WantedSandboxes(
            version=str(self.version),
            to_start=[sandbox for sandbox in changed.values() if sandbox],
            running=[key for key, sandbox in changed.items() if not sandbox],
            ended=[*before.keys() - now.keys()] if before else None,
        )

    async def request(self, method, route, body):
        self._check()
        for report in body.reports:
            self.reports[report.id] = report
            if report.state != "waiting":
                self.drop(report.id)
            if report.state == "running":
                self.running.add(report.id)

    def _check(self):
        self.asked += 1
        if self.away:
            raise RollyardError("away", ErrorCode.UNAVAILABLE)


class Cluster:
    def __init__(self):
        self.pods, self.calls, self.refusal, self.watch = {}, Counter(), None, None

    async def items(self, path, **query):
        return [{"metadata": {"name": "job", "uid": "job-uid"}}] if path.endswith("rolloutjobs") else []

    async def listing(self, path, trim, **query):
        return Listing([trim(copy.deepcopy(pod)) for pod in self.pods.values()], "1")

    async def get(self, path):
        return {"kind": "Role", "metadata": {"uid": "role-uid"}}

    async def create(self, path, body):
        self.calls["create"] += 1
        if self.refusal:
            raise self.refusal
        sandbox = body["metadata"]["uid"] = body["metadata"]["labels"]["rollyard.dev/sandbox"]
        self.pods[sandbox] = body | {"status": {"phase": "Pending"}}
        return copy.deepcopy(self.pods[sandbox])

    async def delete(self, path, uid, grace):
        if pod := self.pods.pop(uid, None):
            self.watch(pod, gone=True)

    async def show(self, sandbox, status=None, **states):
        await until(lambda: sandbox in self.pods)
        self.pods[sandbox]["status"] = {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "conditions": [{"type": "Initialized", "status": "True"}],
            "containerStatuses": [{"name": name, "state": state} for name, state in states.items()],
        } | (status or {})
        self.watch(copy.deepcopy(self.pods[sandbox]))


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def cluster():
    return Cluster()


@pytest.fixture
async def operator(server, cluster, monkeypatch):
    async def health(request):
        return web.Response(status=204 if request.headers["authorization"] == "Bearer hush" else 401)

    app = web.Application()
    app.router.add_get("/health", health)
    daemon = web.AppRunner(app)
    await daemon.setup()
    await web.TCPSite(daemon, "127.0.0.1", 0).start()
    monkeypatch.setattr(verdicts, "DAEMON_PORT", daemon.addresses[0][1])
    monkeypatch.setattr(reconciler, "_RETRY_SECONDS", 0.01)

    @asynccontextmanager
    async def running(settings=SETTINGS):
        cache = PodCache(cluster, settings.namespaces)
        made = SandboxReconciler(settings, cluster, cache, server)
        cluster.watch = cache.observe
        task = asyncio.create_task(made.run())
        yield made
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    yield running
    await daemon.cleanup()


async def started(server, cluster, **fields):
    sandbox = server.want(**fields)
    await cluster.show(sandbox, agent=RUNNING)
    await server.hears(sandbox, "running")
    return sandbox


async def test_it_runs_once_its_own_daemon_answers_and_goes_when_it_is_no_longer_wanted(operator, server, cluster):
    async with operator() as made:
        stranger, sandbox = server.want(secret="another's"), server.want(job_id="job-uid")
        await cluster.show(stranger, agent=RUNNING)
        await cluster.show(sandbox, agent={"waiting": {"reason": "PodInitializing"}})
        assert (await server.hears(sandbox, "running")).address == f"127.0.0.1:{verdicts.DAEMON_PORT}"
        assert stranger not in server.reports
        owners = [cluster.pods[each]["metadata"]["ownerReferences"][0]["uid"] for each in (sandbox, stranger)]
        assert owners == ["job-uid", "role-uid"]
        server.drop(stranger)
        await until(lambda: [*cluster.pods] == [sandbox] and not made._tasks)
        assert cluster.calls["create"] == 2


async def test_a_restart_keeps_the_living_reports_the_dead_and_removes_the_unwanted(operator, server, cluster):
    async with operator():
        living, dead, unwanted = [await started(server, cluster) for _ in range(3)]
        starting = server.want()
        await until(lambda: starting in cluster.pods)
    del cluster.pods[dead]
    server.drop(unwanted)
    server.away, server.asked = True, 0
    async with operator():
        await until(lambda: server.asked > 3)
        assert cluster.pods.keys() == {living, unwanted, starting}
        server.away = False
        await server.hears(dead, "lost")
        await cluster.show(starting, agent=RUNNING)
        await until(lambda: cluster.pods.keys() == server.running == {living, starting})
    assert cluster.calls["create"] == 4


async def test_a_pod_that_goes_before_the_server_knows_that_it_ran_is_not_replaced(operator, server, cluster):
    async with operator():
        sandbox = server.want()
        await until(lambda: sandbox in cluster.pods)
        server.away, server.asked = True, 0
        await cluster.show(sandbox, agent=RUNNING)
        await until(lambda: server.asked)
        await cluster.delete("", sandbox, 0)
        server.away = False
        assert "deleted" in (await server.hears(sandbox, "lost")).message
    assert cluster.calls["create"] == 1


async def test_it_leaves_alone_another_releases_pods_and_attempts_that_copy_its_labels(operator, server, cluster):
    async with operator():
        theirs = await started(server, cluster)
    server.drop(theirs)
    async with operator(SETTINGS.model_copy(update={"role": "another"})):
        ours = await started(server, cluster)
        copier = cluster.pods["attempt"] = copy.deepcopy(cluster.pods[ours])
        copier["metadata"] |= {"uid": "attempt", "name": "attempt"}
        copier["metadata"]["labels"] |= {"rollyard.dev/stage": "agent", "rollyard.dev/sandbox": "b" * 32}
        cluster.watch(copier)
        server.drop(ours)
        await until(lambda: ours not in cluster.pods)
    assert cluster.pods.keys() == {theirs, "attempt"}


EVICTED = {"phase": "Failed", "reason": "Evicted", "message": "ephemeral storage"}
DRAINED = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]}
NO_IMAGE = {"waiting": {"reason": "ErrImagePull", "message": 'failed to resolve reference "env": env: not found'}}
NO_NODE = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient cpu"}]}


@pytest.mark.parametrize(
    ("status", "states", "state", "cause"),
    [
        (None, {"agent": exited(137, reason="OOMKilled")}, "lost", "out of memory"),
        (EVICTED, {"agent": exited(137)}, "lost", "(Evicted): ephemeral storage"),
        (DRAINED, {"agent": RUNNING}, "lost", "EvictionByEvictionAPI"),
        (None, {"agent": RUNNING, "entrypoint": exited(0, message="bye")}, "lost", "command exited with code 0: bye"),
        (None, {"agent": RUNNING, "db": exited(1)}, "lost", "sidecar db exited"),
        (None, {"agent": exited(128, reason="StartError")}, "refused", "image env, which must have sh"),
        (None, {"agent": NO_IMAGE}, "refused", "env: not found"),
        (NO_NODE, {}, "waiting", "Insufficient cpu"),
    ],
)
async def test_what_befalls_a_pod_is_reported_with_its_cause(operator, server, cluster, status, states, state, cause):
    async with operator():
        sandbox = await started(server, cluster) if state == "lost" else server.want()
        await cluster.show(sandbox, status, **states)
        assert cause in (await server.hears(sandbox, state)).message
        await until(lambda: (sandbox in cluster.pods) == (state == "waiting"))


@pytest.mark.parametrize(
    ("fields", "refusal", "cause"),
    [
        ({"namespace": "elsewhere"}, None, "does not watch namespace elsewhere"),
        ({"pod_template": {"spec": {"containers": [{}]}}}, None, "podTemplate"),
        ({}, KubeError("unknown field", ErrorCode.INVALID), "unknown field"),
        ({}, KubeError("violates PodSecurity", ErrorCode.FORBIDDEN), "PodSecurity"),
    ],
)
async def test_a_pod_that_can_never_be_made_is_refused(operator, server, cluster, fields, refusal, cause):
    cluster.refusal = refusal
    async with operator():
        assert cause in (await server.hears(server.want(**fields), "refused")).message


async def test_a_rollouts_own_container_is_left_to_its_job_when_its_image_is_missing(operator, server, cluster):
    async with operator():
        sandbox = server.want(job_id="job-uid", rollout_id="r")
        await cluster.show(sandbox, agent=NO_IMAGE)
        await server.hears(sandbox, "waiting")
        assert cluster.pods[sandbox]["metadata"]["annotations"]["rollyard.dev/rollout-id"] == "r"


async def test_a_full_quota_is_waited_out(operator, server, cluster):
    cluster.refusal = KubeError("exceeded quota", ErrorCode.FORBIDDEN)
    async with operator():
        sandbox = server.want()
        assert "exceeded quota" in (await server.hears(sandbox, "waiting")).message
        cluster.refusal = None
        await until(lambda: sandbox in cluster.pods)
