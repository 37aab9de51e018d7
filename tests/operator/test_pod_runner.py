"""The runner against a real server, with a cluster whose watch shows nothing."""

import asyncio
import copy
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from rollyard.kube.api import KubeError
from rollyard.schemas.errors import ErrorCode
from rollyard_operator import pod_runner
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import Owner
from rollyard_operator.pod_runner import PodRunner
from rollyard_operator.pods import JobPods
from rollyard_operator.runner import Context
from rollyard_operator.settings import Settings

SETTINGS = Settings(url="http://server", admin_key="key", platform_image="platform")
START = datetime.now(UTC) - timedelta(seconds=100)
RUNNING = {"running": {"startedAt": START.isoformat()}}
IN_TIME = {
    "terminated": {
        "exitCode": 0,
        "startedAt": START.isoformat(),
        "finishedAt": (START + timedelta(seconds=5)).isoformat(),
    }
}


class Cluster:
    """Its one pod is created overdue. Reading it gives each of `states` in turn, and then the last for ever."""

    def __init__(self, states):
        self._states = list(states)

    async def create(self, path, body):
        self._pod = body
        body["metadata"] |= {"uid": "pod", "creationTimestamp": START.isoformat()}
        return self._in(RUNNING)

    async def get(self, path):
        state = self._states.pop(0) if len(self._states) > 1 else self._states[0]
        if isinstance(state, ErrorCode):
            raise KubeError("no pod", state)
        return self._in(state)

    async def request(self, *_, **__):
        return b""

    async def delete(self, *_):
        pass

    def _in(self, state):
        return copy.deepcopy(self._pod) | {"status": {"containerStatuses": [{"name": "agent", "state": state}]}}


@pytest.mark.parametrize(
    ("states", "kind"),
    [
        ([RUNNING], "timeout"),
        ([IN_TIME], None),
        ([ErrorCode.NOT_FOUND], "infrastructure"),
        ([ErrorCode.UNAVAILABLE, RUNNING, IN_TIME], None),
        ([ErrorCode.UNAVAILABLE, RUNNING], "timeout"),
    ],
)
async def test_old_news_of_a_pod_is_no_timeout(admin, monkeypatch, states, kind):
    monkeypatch.setattr(pod_runner, "_KUBELET_LAG_SECONDS", 600 if IN_TIME in states else 1)
    config = {"command": ["true"], "timeoutSeconds": 10, "maxAttempts": 1, "maxLostAttempts": 1}
    spec = {"image": "image", "config": config, "tasks": {"keepOpen": True}, "parallelism": 1}
    job = await admin.create_job(f"late-{uuid.uuid4().hex}", spec)
    (group,) = await admin.add_tasks(job.job_id, [{}])
    owner = Owner(job.name, "default", job.job_id)
    cluster = Cluster(states)
    context = Context(owner, job.spec, SETTINGS, admin, JobPods(cluster, PodCache(cluster, []), owner), lambda: None)
    running = asyncio.create_task(PodRunner(context, job, ["agent"]).run())
    try:
        (rollout,) = await admin.wait_for_rollouts(group.rollout_ids, timeout=60)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    assert (rollout.error and rollout.error.kind) == kind
