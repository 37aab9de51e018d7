"""Agent Lightning's own rollout managers, and a job whose agents a test plays by hand."""

import asyncio
import sys
import uuid

import pytest

from rollyard.worker.contract import attempt_environment
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, until


def managers():
    """The module would load torch, which takes seconds, only to convert tensors in a data set."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None
    try:
        return pytest.importorskip("agentlightning.verl.agl_rollout_manager", reason="`make .venv/dev` installs it")
    finally:
        if hide_torch:
            del sys.modules["torch"]


def manager(base_url, kind="AglRolloutManager", key=ADMIN_KEY, **options):
    options = {"model": "/weights/policy", "step": 1, "poll_interval_seconds": 0.02} | options
    made = getattr(managers(), kind)(agl_base_url=base_url, agl_key=key, **options)
    made.client.max_retries = 0
    return made


class Agent:
    def __init__(self, job, lease):
        self.job, self.lease = job, lease
        self.env = attempt_environment(lease.model_dump(), url=job.runner.url, input_file="", result_file="")

    async def ask(self, messages=HELLO, **fields):
        body = {"model": "auto", "messages": messages} | fields
        return await http("POST", f"{self.env['AGL_OPENAI_BASE_URL']}/chat/completions", self.env["AGL_KEY"], body)

    async def post(self, event_type, **data):
        body = {"event_type": event_type, "data": data}
        return await http("POST", self.env["AGL_EVENT_URL"], self.env["AGL_KEY"], body)

    async def finish(self, reward=None, **report):
        if reward is not None:
            assert (await self.post("reward", value=reward))[0] == 200
        await self.job.finish(self.lease, **report)


class Job(Driver):
    @classmethod
    async def open(cls, admin, model, /, config=None, tasks=None, namespace=None, name=None, **spec):
        spec = {"agentLightning": {}, "model": {"name": model.name}} | spec
        spec |= {"config": {"command": ["agent"]} | (config or {}), "tasks": {"keepOpen": True} | (tasks or {})}
        job = cls(admin, await admin.create_job(name or f"job-{uuid.uuid4().hex[:8]}", spec, namespace=namespace))
        job.model, job.managers = model, []
        job.base_url = f"{job.runner.url}/v1/agent-lightning/{f'{namespace}/' if namespace else ''}{job.name}"
        return job

    async def send(self, method, path, body=None, key=ADMIN_KEY):
        return await http(method, self.base_url + path, key, body)

    async def register(self):
        status, reply = await self.send("POST", "/api/models", [{"model": "m", "endpoint": self.model.url}])
        assert status == 201, reply
        return reply[0]["version"]

    async def create(self, *ids, **fields):
        return await self.send(
            "POST", "/api/rollouts", [{"rollout_id": id_, "input": {"q": 1}} | fields for id_ in ids]
        )

    async def agent(self):
        return Agent(self, await self.next())

    async def pause(self):
        """As its trainer does."""

        async def is_drained():
            return (await self.send("GET", "/proxy/state"))[1]["inflight"] == 0

        assert (await self.send("POST", "/proxy/pause", {"reason": "a step"}))[1]["paused"]
        await until(is_drained)

    async def collect(self, rows=({"q": 1},), *, is_train=True, **options):
        """Registers the model and starts one of the trainer's steps, whose task gives the completed rollouts."""
        made = manager(self.base_url, **options)
        await asyncio.to_thread(made.delete_model)
        await asyncio.to_thread(made.register_model, [self.model.url.removeprefix("http://")])
        # A test that fails would otherwise leave the thread polling for ever.
        self.managers.append(made)
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return asyncio.create_task(asyncio.to_thread(made.enqueue_and_wait_until_completed, columns, is_train=is_train))
