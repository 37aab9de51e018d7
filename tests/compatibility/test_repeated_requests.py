"""A request whose reply an upgrade cut off is repeated to today's server, which must know it for a repeat."""

import json
import os
import subprocess
import sys

import pytest

from tests.compatibility.releases import RELEASES
from tests.compatibility.trees import ROOT, unpack

# Runs on a release's tree and on today's, so it uses only what both have.
REQUESTS = """
import asyncio
import json
import sys

from rollyard import AsyncRolloutStore, Task
from tests.support.jobs import Driver

PROGRAM = {"command": ["true"], "env": {"A": "b"}, "timeoutSeconds": 900, "maxAttempts": 2}
SPEC = {
    "image": "environment",
    "isolation": "Process",
    "pool": {"attemptsPerPod": 2, "replaceAfterAttempts": 9},
    "config": PROGRAM | {"maxLostAttempts": 2, "onFailure": "Verify", "setup": ["true"], "artifacts": ["patch"]},
    "verifier": PROGRAM | {"image": "grader", "isolation": "Pod"},
    "tasks": {"keepOpen": True, "idField": "id", "hiddenFields": ["answer"]},
    "samplesPerTask": 2,
}
BATCHES = [
    {"steps": [{"kind": "event", "name": "short"}]},
    {"id": "2", "steps": [{"kind": "env_step", "observation": ["é", n / 7, 10**n]} for n in range(300)]},
]


async def main():
    async with AsyncRolloutStore.open(sys.argv[1]) as store:
        job = Driver(store, await store.create_job("job", SPEC, job_id="00000000-0000-4000-8000-000000000000"))
        await store.add_tasks(job.id, [Task(input={"id": "é", "answer": 0.1}, group_id="group")])
        [lease] = await job.lease(1, id="lease", expires=False)
        stored = [(await job.post(lease, "steps", batch))[1]["stored"] for batch in BATCHES]
        [attempt] = await store.list_attempts(lease.rollout_id)
        held = {"rollouts": len(await job.rollouts()), "lease": lease.id, "steps": len(attempt.steps)}
        print(json.dumps([stored, held]))


asyncio.run(main())
"""


def send_requests(tree, data):
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    command = [sys.executable, "-c", REQUESTS, data]
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.parametrize("commit", RELEASES)
def test_a_job_its_tasks_a_lease_and_steps_are_stored_once(commit, tmp_path, tmp_path_factory):
    stored, held = send_requests(unpack(commit, tmp_path_factory.mktemp("release")), tmp_path)
    assert (stored, held["steps"]) == ([True, True], 301)
    assert send_requests(ROOT, tmp_path) == [[False, False], held]
