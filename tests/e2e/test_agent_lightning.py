"""Agent Lightning's own rollout manager, with its two kinds of agent in pods."""

import pytest

from rollyard.kube.discovery import cluster_server
from tests.support.agent_lightning import manager
from tests.support.cluster import eventually, manifest
from tests.support.manual import ROOT

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(600)]

AGENT = (ROOT / "examples/agent-lightning/agent.py").read_text()
# Attempts in one pod share /tmp, so the module appears whole or not at all.
WRITE_MODULE = ["sh", "-c", 'printf %s "$1" > /tmp/$$.py && mv /tmp/$$.py /tmp/sums.py', "sh", AGENT]
AWKWARD = 'it\'s $(HOME) $$ "so": 3 + 4?'


@pytest.mark.parametrize("isolation", ["Pod", "Process"])
@pytest.mark.parametrize("kind", ["class", "program"])
def test_its_agents_run_in_pods(release, kind, isolation):
    name = f"lightning-{kind}-{isolation.lower()}"
    [stub] = [model for model in release.store.list_models() if model.name == "policy"]
    settings = {"envMap": {"QUESTION": "input.question", "ANSWER": "input.answer"}}
    config = {"command": ["python", "-c", AGENT]}
    if kind == "class":
        settings["agentClass"] = "sums:SumAgent"
        config = {"command": ["python"], "setup": WRITE_MODULE, "env": {"PYTHONPATH": "/tmp"}}
    spec = {"image": "rollyard/math:dev", "isolation": isolation, "model": {"name": name}, "tasks": {"keepOpen": True}}
    release.create(manifest(name, config=config, agentLightning=settings, **spec))
    eventually(lambda: name in [job.name for job in release.store.list_jobs()], "the job to reach the server")

    with cluster_server(release.context, release.namespace) as (url, key):
        made = manager(f"{url}/v1/agent-lightning/{release.namespace}/{name}", key=key, poll_interval_seconds=0.5)
        made.register_model(stub.endpoints)
        [completed] = made.enqueue_and_wait_until_completed({"question": [AWKWARD], "answer": [7]}, is_train=True)
    release.kubectl("delete", "rolloutjob", name)
    assert (completed.rollout_state, completed.error_message) == ("succeeded", None)
    assert completed.final_reward in (0, 1)
    assert len(completed.triplets) == 2
    assert completed.events[0]["data"]["request"]["messages"][0]["content"] == AWKWARD
