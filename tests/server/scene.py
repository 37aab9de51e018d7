"""A job with something for every route to act on, and a good request for each."""

import uuid
from urllib.parse import quote

import aiohttp

from rollyard.gateway.routes import find_route
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO

MODEL_KEY = "the-model-servers-key"
ROW_TEXT = "only-for-this-team"
SANDBOXES = {"images": ["tools"]}
CONTENTS = [{"parts": [{"text": "hello"}]}]


def operations(document):
    return [f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods]


class Scene:
    """Rollout 0 has succeeded, 1 has a live verifier, 2 and 3 have live agents, and 4 is queued."""

    @classmethod
    async def start(cls, admin, model):
        self = cls()
        await model.register(admin, api_key=MODEL_KEY)
        spec = {"model": {"name": model.name}, "verifier": VERIFIER | {"transcript": True}, "parallelism": 16}
        spec["sandboxes"] = SANDBOXES
        self.job = job = await Driver.start(admin, [{"q": n, "note": ROW_TEXT} for n in range(5)], close=False, **spec)
        self.url, self.model = job.runner.url, model
        self.namespace = (await job.status()).namespace
        self.spare_key = await admin.create_key("spare", role="read", namespace=self.namespace or "some-team")
        *ended, self.agent, self.neighbour = await job.lease(4, expires=False)
        # They never start: nothing here is their provider.
        self.sandbox, self.other_sandbox = await self._sandbox(), await self._sandbox()
        for lease in ended:
            assert (await self.send("PUT /v1/attempt/artifacts/{name}", lease.token))[0] == 204
            await job.finish(lease)
        self.ended, (done, self.verifier) = ended[0], await job.lease(2, stage="verifier", expires=False)
        await job.finish(done, {"reward": 1})
        return self

    async def _sandbox(self):
        asked = {"container": {"image": "tools"}}
        return (await http("POST", f"{self.url}/v1/sandboxes", self.neighbour.token, asked))[1]

    def parameters(self, route):
        name = self.model.name if "registry" in route else "file"
        hexes = {"batch_id": "a" * 32, "update_id": "b" * 32, "sandbox_id": self.sandbox["id"]}
        return {"job": self.job.id, "rollout_id": f"{self.job.id}.0", "name": name, "key_id": self.spare_key.id} | hexes

    def body(self, route):
        method, path = route.split()
        if method in ("GET", "DELETE"):
            return None
        if found := find_route(path):
            asks = {
                "completions": {"prompt": "hello"},
                "responses": {"input": "hello"},
                "gemini": {"contents": CONTENTS},
            }
            return {"model": self.model.name} | asks.get(found.dialect.name, {"messages": HELLO, "max_tokens": 8})
        spec = {"config": {"command": ["agent"], "env": {"A": "b"}}, "tasks": {"keepOpen": True, "idField": "id"}}
        task = {"input": {"q": 9}, "task_id": "9", "group_id": uuid.uuid4().hex}
        report = {"id": self.agent.id, "exit_code": 0, "result": "{}", "message": "", "log": "x", "run_seconds": 1}
        bodies = {
            "jobs": {"job_id": str(uuid.uuid4()), "name": "new", "spec": spec},
            "{job}": {"parallelism": 17},
            "tasks": {"tasks": [task], "samples": 1, "sampling": {"temperature": 1}, "split": "train", "priority": 0},
            "leases": {"id": uuid.uuid4().hex, "limit": 1},
            "heartbeats": {"ids": [self.agent.id]},
            "containers": {"attempt": self.agent.id},
            "reports": {"reports": [report]},
            "namespace": {"namespace": "team-a"},
            "fail": {"message": "no image"},
            "image-faults": {
                "faults": [{"image": "a", "message": "b", "retry_seconds": 1, "rollout_ids": [self.agent.rollout_id]}]
            },
            "keys": {"scope": "runner"},
            "lookups": {"ids": [f"{self.job.id}.0"]},
            "task-settings": {"ids": [f"{self.job.id}.0"]},
            "cancellations": {"ids": [f"{self.job.id}.4"]},
            "exclusion": {"reason": "leaked"},
            "batches": {"groups": 1, "split": "train", "max_staleness": 1, "max_unconsumed": 9, "straggler_seconds": 9},
            "acknowledgements": {"receipts": [1]},
            "checkpoints": {},
            "rewinds": {"digest": "0" * 32},
            "registry": {"name": "no-job-uses-this", "endpoints": [self.model.url], "servedName": "served"},
            "{update_id}": {"version": 1},
            "steps": {
                "id": "1",
                "steps": [{"kind": "event", "name": "a", "data": 1}, {"kind": "env_step", "reward": 1}],
            },
            "sandboxes": {"container": {"image": "tools", "cpus": 1, "memory_mb": 64, "entrypoint_env": {"A": "b"}}},
            "commands": {"command": ["true"], "folder": ".", "user": "0", "env": {"A": "b"}, "timeout_seconds": 1},
            "sandbox-pods": {"reports": [{"id": "c" * 32, "state": "waiting", "message": "a node"}]},
            "result": {"reward": 1, "output": "x", "metrics": {"a": 1}},
        }
        if path == "/v1/keys":
            return {"name": "new", "role": "read"}
        return bodies.get(path.rpartition("/")[2], {})

    async def send(self, route, key=ADMIN_KEY, *, namespace=None, **parameters):
        """The status and text of the reply to the route's good request, with these in place of its parameters."""
        method, path = route.split()
        parameters = self.parameters(route) | parameters
        url = self.url + path.format_map({name: quote(value) for name, value in parameters.items()})
        query = {"path": "file"} if path.endswith("/files") else {}
        if path == "/v1/keys" and key == ADMIN_KEY:
            namespace = self.spare_key.namespace
        if namespace:
            query["namespace"] = namespace
        headers = {"authorization": f"Bearer {key}"} if key else {}
        async with aiohttp.request(method, url, params=query, json=self.body(route), headers=headers) as response:
            return response.status, await response.text()
