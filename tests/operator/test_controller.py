"""The controller against a real server, with a cluster that holds one RolloutJob and no pods."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import pytest

from rollyard.kube.api import Listing
from rollyard_operator.controller import JobController
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.settings import Settings

SETTINGS = Settings(url="http://server", admin_key="key", platform_image="platform")
SPEC = {"image": "any", "config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}


class Cluster:
    def __init__(self, body):
        self._body = body

    async def get(self, path):
        return self._body

    async def listing(self, path, trim, **_):
        return Listing([], "1")

    async def patch(self, path, body):
        return self._body

    async def create(self, path, body):
        return body


@asynccontextmanager
async def controlled(admin, job_id, status):
    metadata = {"name": "eval", "namespace": "team-a", "uid": job_id, "generation": 1, "resourceVersion": "1"}
    body = {"metadata": metadata, "spec": SPEC, "status": status}
    cluster = Cluster(body)
    running = asyncio.create_task(JobController(body, SETTINGS, cluster, PodCache(cluster, []), admin).run())
    try:
        async with asyncio.timeout(20):
            yield
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        await admin.delete_job(job_id)


async def test_a_new_job_is_never_seen_without_its_namespace(admin):
    job_id = str(uuid.uuid4())
    async with controlled(admin, job_id, {}):
        while not (found := [job for job in await admin.list_jobs() if job.job_id == job_id]):
            await asyncio.sleep(0.01)
        assert found[0].namespace == "team-a"


@pytest.mark.parametrize("status", [{}, {"phase": "Complete", "completionTime": "2026-01-01T00:00:00Z"}])
async def test_a_job_that_was_stored_without_a_namespace_gets_its_own(admin, status):
    job_id = (await admin.create_job("eval", SPEC)).job_id
    async with controlled(admin, job_id, {"jobId": job_id} | status):
        while not (namespace := (await admin.get_job(job_id)).namespace):
            await asyncio.sleep(0.01)
        assert namespace == "team-a"
