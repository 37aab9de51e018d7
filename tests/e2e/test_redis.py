"""One release, from a single Redis to a replicated one, through the loss of its primary, to a restored backup."""

import json
from contextlib import contextmanager

import pytest

from rollyard.client.blocking import RolloutStore
from rollyard.kube.discovery import cluster_server
from tests.support.cluster import CHART, eventually, installed, manifest
from tests.support.manual import ROOT, Reader, blocks

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(900)]

# It calls the model each half second until /tmp/stop exists, retries only if told to, and scores its answered calls.
AGENT = """
import json, os, sys, time, urllib.request

url, headers = os.environ["OPENAI_BASE_URL"], {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
calls = 0
while not os.path.exists("/tmp/stop"):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": str(calls)}]}).encode()
    try:
        urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, headers)).read()
        calls += 1
        print("answered", flush=True)
    except OSError:
        if "retry" not in sys.argv:
            raise
    time.sleep(0.5)
json.dump({"reward": calls}, open(os.environ["ROLLYARD_RESULT_FILE"], "w"))
"""
RESTRICTED = {
    "spec": {
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {"name": "agent", "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}
        ],
    }
}
READYZ = """
import http.client

connection = http.client.HTTPConnection("rollyard-server", 8000)
connection.request("GET", "/readyz")
print(connection.getresponse().status)
"""


@pytest.fixture(scope="module")
def release():
    values = "archive.volume.enabled=true,archive.afterSeconds=0,stubModel.enabled=true"
    with installed("--set", values, level="restricted") as release:
        release.create(manifest("early", 'echo \'{"reward": 7}\' > "$ROLLYARD_RESULT_FILE"', podTemplate=RESTRICTED))
        release.wait("early", phase="Complete")
        eventually(lambda: ".parquet" in in_server(release, "find", "/archive"), "the archive's file")
        release.helm("upgrade", "rollyard", CHART, "--reuse-values", "--set", "redis.replicated=true")
        settle(release)
        yield release


def settle(release):
    release.kubectl("rollout", "status", "deployments,statefulsets", "--timeout=400s")


def in_server(release, *command):
    return release.kubectl("exec", "deployment/rollyard-server", "--", *command).stdout


def primary(release):
    def is_primary(pod):
        return (
            release.kubectl("exec", pod, "-c", "redis", "--", "redis-cli", "role", check=False).stdout[:6] == "master"
        )

    return eventually(lambda: next(filter(is_primary, (f"rollyard-redis-{i}" for i in range(3))), None), "a primary")


@contextmanager
def connected(release):
    """The release's own connection ends with the server's pod."""
    with cluster_server(release.context, release.namespace) as (url, key), RolloutStore.connect(url, key=key) as store:
        yield store


def start_agent(release, name, *arguments):
    config = {"command": ["python", "-c", AGENT, *arguments], "maxAttempts": 1}
    release.create(manifest(name, config=config, model={"name": "policy"}, podTemplate=RESTRICTED))


def agent_after_more_calls(release, name):
    (pod,) = (pod["metadata"]["name"] for pod in release.running_pods(name, 1))
    before = release.kubectl("logs", pod).stdout.count("answered")
    eventually(lambda: release.kubectl("logs", pod).stdout.count("answered") > before + 2, "more calls")
    return pod


def stop_agent(release, name):
    release.kubectl("exec", agent_after_more_calls(release, name), "--", "touch", "/tmp/stop")
    release.wait(name, phase="Complete")


def test_an_agent_loses_no_call_with_the_primarys_volume_and_waits_while_all_of_redis_is_away(release):
    start_agent(release, "steady")
    agent_after_more_calls(release, "steady")
    lost = primary(release)
    release.kubectl("exec", lost, "-c", "redis", "--", "redis-cli", "config", "set", "maxmemory", "1")
    assert in_server(release, "python", "-c", READYZ).strip() == "200"
    agent_after_more_calls(release, "steady")

    claim = release.get("pvc", f"data-{lost}")["metadata"]["uid"]
    release.kubectl("delete", "pvc", f"data-{lost}", "--wait=false")
    release.kubectl("delete", "pod", lost, "--grace-period=1")
    agent_after_more_calls(release, "steady")
    assert primary(release) != lost
    settle(release)
    assert release.get("pvc", f"data-{lost}")["metadata"]["uid"] != claim

    release.kubectl("scale", "statefulset/rollyard-redis", "--replicas=0")
    eventually(lambda: in_server(release, "python", "-c", READYZ).strip() == "503", "/readyz to fail")
    # Longer than the readiness probe takes to give up on a pod.
    waited = release.kubectl(
        "wait", "deployment/rollyard-server", "--for=condition=Available=false", "--timeout=45s", check=False
    )
    assert "timed out" in waited.stderr
    release.kubectl("scale", "statefulset/rollyard-redis", "--replicas=3")

    stop_agent(release, "steady")
    with connected(release) as store:
        (rollout,) = store.iter_rollouts("steady")
        assert (rollout.attempt, rollout.reward) == (1, len(rollout.steps))
        assert [each.reward for each in store.iter_rollouts("early")] == [7]
    settle(release)


def test_the_manuals_commands_restore_redis_and_the_archive(release, tmp_path):
    backup, restore = (block.text for block in blocks(ROOT / "docs/operating.md") if "test_redis.py" in block.mark)
    (tmp_path / "kubeconfig").write_text(release.kubectl("config", "view", "--minify", "--flatten").stdout)
    reader = Reader(tmp_path)
    reader.type(f"kubectl config set-context --current --namespace {release.namespace}")
    with connected(release) as store:
        before = list(store.iter_rollouts("early"))
    start_agent(release, "running", "retry")
    agent_after_more_calls(release, "running")
    reader.type(backup)
    agent_after_more_calls(release, "running")

    in_server(release, "sh", "-c", "rm -r /archive/*")
    with connected(release) as store:
        store.delete_job("early")
    release.kubectl("exec", primary(release), "-c", "redis", "--", "redis-cli", "set", "later", "1")
    reader.type(restore)

    stop_agent(release, "running")
    with connected(release) as store:
        assert list(store.iter_rollouts("early")) == before
        (rollout,) = store.iter_rollouts("running")
        assert rollout.reward == len(rollout.steps)
    for index in range(3):
        found = release.kubectl("exec", f"rollyard-redis-{index}", "-c", "redis", "--", "redis-cli", "exists", "later")
        assert json.loads(found.stdout) == 0
