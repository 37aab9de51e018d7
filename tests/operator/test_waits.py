"""The controller against a real server, with a cluster whose quota has room for one pod."""

import asyncio
import uuid

from rollyard.client.runner import RunnerClient
from rollyard.kube.api import KubeError
from rollyard.schemas.errors import ErrorCode
from rollyard.schemas.runner import Waiting
from rollyard_operator.controller import JobController
from rollyard_operator.pod_cache import PodCache
from tests.operator.test_controller import SETTINGS, SPEC, Cluster


class Crowded(Cluster):
    room = 1

    async def create(self, path, body):
        if path.endswith("/pods"):
            if not self.room:
                raise KubeError("exceeded quota", ErrorCode.FORBIDDEN)
            self.room -= 1
            body["metadata"] |= {"uid": uuid.uuid4().hex, "creationTimestamp": "2100-01-01T00:00:00Z"}
        return body


async def test_attempts_without_pods_are_queued_until_they_have_them(admin):
    job_id = str(uuid.uuid4())
    metadata = {"name": "crowded", "namespace": "team-a", "uid": job_id, "generation": 1, "resourceVersion": "1"}
    body = {"metadata": metadata, "spec": SPEC | {"parallelism": 3, "tasks": {"inline": [{}] * 4}}}
    cluster = Crowded(body)
    await admin.create_job("crowded", body["spec"], job_id=job_id, namespace="team-a")

    async def shown(running, queued, message):
        while True:
            job = await admin.get_job(job_id)
            if (job.counts.running, job.counts.queued, job.message) == (running, queued, message):
                return
            await asyncio.sleep(0.05)

    controller = asyncio.create_task(JobController(body, SETTINGS, cluster, PodCache(cluster, []), admin).run())
    try:
        async with asyncio.timeout(30):
            await shown(1, 3, "cannot create a pod: exceeded quota")
            cluster.room = 2
            await shown(3, 1, None)
        # A count that is out of date still adds up.
        job = await RunnerClient(admin, job_id).set_waiting(Waiting(attempts={"agent": 9, "verifier": 9}))
        assert (job.counts.running, job.counts.queued) == (0, 4)
    finally:
        controller.cancel()
        await asyncio.gather(controller, return_exceptions=True)
        await admin.delete_job(job_id)
