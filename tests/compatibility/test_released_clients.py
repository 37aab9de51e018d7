"""A trainer and an agent that still have a release installed, against today's server."""

import os
import subprocess
import sys

import pytest

from tests.compatibility.releases import RELEASES
from tests.compatibility.trees import unpack
from tests.support.servers import ADMIN_KEY

AGENT = """
import rollyard

rollyard.run_agent(lambda attempt: float(attempt.input["number"]))
"""
TRAINER = """
import sys

import rollyard

url, key, tree = sys.argv[1:]
assert rollyard.__file__.startswith(tree)
spec = {"isolation": "Session", "config": {"command": [sys.executable, "agent.py"]}, "tasks": {"keepOpen": True}}
with rollyard.RolloutStore.connect(url, key=key) as store:
    store.add_model(rollyard.Model(name="of-a-release", endpoints=["http://127.0.0.1:1"]), check=False)
    assert "of-a-release" in [model.name for model in store.list_models()]
    job = store.create_job("of-a-release", spec).job_id
    store.add_tasks(job, [{"number": 1}, {"number": 2}], samples=2)
    with store.running_here(job, "."):
        batch = store.take_groups(job, "trainer", 2, timeout=60)
    with store.updating_weights("of-a-release", version=1):
        store.acknowledge(batch)
    assert store.close_job(job).consumers["trainer"].acknowledged == 2
    store.remove_model("of-a-release")
    print(sorted(rollout.reward for group in batch.groups for rollout in group.rollouts))
"""


@pytest.mark.heavy
@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_client_trains_from_todays_server(commit, shared_server, tmp_path):
    tree = unpack(commit, tmp_path)
    (tree / "agent.py").write_text(AGENT)
    command = [sys.executable, "-c", TRAINER, shared_server.url, ADMIN_KEY, str(tree)]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[1.0, 1.0, 2.0, 2.0]\n"), done.stderr
