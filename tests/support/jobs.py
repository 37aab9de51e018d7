"""Driving a job by hand, as a runner and its attempts would."""

import json
import uuid

import aiohttp

from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import LeaseRequest, Report

VERIFIER = {"command": ["grade"]}


async def http(method, url, key=None, body=None, headers=None):
    """The status, and the reply's JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    async with aiohttp.request(method, url, data=data, headers=headers) as response:
        return response.status, json.loads(await response.read() or "null")


class Driver:
    def __init__(self, store, job):
        self.store, self.id, self.name = store, job.job_id, job.name
        self.runner = RunnerClient(store, job.job_id)

    @classmethod
    async def start(cls, store, rows=({"q": 1},), *, close=True, config=None, tasks=None, **spec):
        spec |= {"config": {"command": ["agent"]} | (config or {}), "tasks": {"keepOpen": True} | (tasks or {})}
        driver = cls(store, await store.create_job(f"job-{uuid.uuid4().hex[:8]}", spec))
        await store.add_tasks(driver.id, rows)
        if close:
            await store.close_job(driver.id)
        return driver

    async def lease(self, limit=256, **options):
        return (await self.runner.lease(LeaseRequest(limit=limit, **options))).leases

    async def next(self, **options):
        [lease] = await self.lease(1, wait_seconds=20, **options)
        return lease

    async def finish(self, lease, result=None, **report):
        text = result if isinstance(result, str | None) else json.dumps(result)
        await self.runner.finish([Report(id=lease.id, result=text, **{"exit_code": 0} | report)])

    async def post(self, lease, leaf, body):
        return await http("POST", f"{self.runner.url}/v1/attempt/{leaf}", lease.token, body)

    async def status(self):
        return await self.store.get_job(self.id)

    async def rollouts(self):
        return [rollout async for rollout in self.store.iter_rollouts(self.id)]
