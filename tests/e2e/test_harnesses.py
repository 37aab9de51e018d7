"""The jobs of examples/harnesses, from their own files and image, with the scripted policy in a pod."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml

from rollyard import Model
from tests.harnesses import policy, test_claude_code, test_codex, test_gemini_cli, test_mini_swe_agent, test_opencode
from tests.harnesses.rig import calls_per_sequence
from tests.support.cluster import installed
from tests.support.harbor import EXAMPLE as HARBOR_EXAMPLE
from tests.support.tokenizers import qwen_folder

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "harnesses"
SCRIPTS = {
    "codex": test_codex.FIX,
    "claude-code": test_claude_code.FIX,
    "gemini-cli": test_gemini_cli.FIX,
    "opencode": test_opencode.FIX,
    "mini-swe-agent": test_mini_swe_agent.FIX,
}
SUM = """awk -F, '$2 == "paid" { sum += $3 } END { print sum }' "$ORDERS_FILE" >total.txt"""
# What each is told to do on the Harbor task whose agent is not root.
HARBOR_TURNS = {
    "codex": [policy.call("exec_command", yield_time_ms=30_000, cmd=SUM), "Done."],
    "claude-code": [policy.call("Bash", description="Add them up", command=SUM), "Done."],
    "gemini-cli": [policy.call("run_shell_command", description="Add them up", command=SUM), "Done."],
    "opencode": [policy.call("bash", description="Add them up", command=SUM), "Done."],
    "mini-swe-agent": [policy.call("bash", command=f"{SUM}; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")],
}
SERVE = 'until [ -e /tmp/copied ]; do sleep 0.2; done; exec python /tmp/policy/policy.py /tmp/policy "$1"'


@pytest.fixture(scope="module")
def release():
    """One of its own, since the job files name `policy`, which in the shared one is the stub."""
    with installed() as release:
        yield release


@pytest.fixture(params=SCRIPTS)
def agent(request, release, tmp_path):
    """An agent's name, while the model `policy` follows that agent's script."""
    with following(SCRIPTS[request.param], release, f"policy-{request.param}", tmp_path):
        yield request.param


@contextmanager
def following(script, release, pod, tmp_path):
    container = {
        "name": "model",
        "image": "rollyard/platform:dev",
        "command": ["sh", "-c", SERVE, "serve", json.dumps(asdict(script))],
        "readinessProbe": {"tcpSocket": {"port": policy.PORT}, "periodSeconds": 1},
    }
    release.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod}, "spec": {"containers": [container]}})
    release.kubectl("wait", "--for=jsonpath={.status.phase}=Running", "--timeout=120s", f"pod/{pod}")
    folder = qwen_folder(tmp_path, "qwen3_5_think")
    shutil.copy(policy.__file__, folder)
    release.kubectl("cp", folder, f"{pod}:/tmp/policy")
    release.kubectl("exec", pod, "--", "touch", "/tmp/copied")
    release.kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"pod/{pod}")
    address = release.get("pod", pod)["status"]["podIP"]
    release.store.add_model(Model(name="policy", endpoints=[f"http://{address}:{policy.PORT}/v1"]))
    try:
        yield
    finally:
        release.store.remove_model("policy")
        release.kubectl("delete", "pod", pod, "--wait=false")


def test_a_fix_is_one_sequence(release, agent, tmp_path):
    first_task = tmp_path / "tasks.jsonl"
    first_task.write_text((EXAMPLE / "tasks.jsonl").read_text().splitlines()[0])
    release.rollyard("submit", EXAMPLE / f"job-{agent}.yaml", "--tasks", first_task, cwd=tmp_path)
    release.wait(agent, seconds=300, phase="Complete")
    [rollout] = release.rollouts(agent)
    assert (rollout.reward, rollout.stop_reason) == (1, "completed"), rollout.error
    assert calls_per_sequence(rollout) == [len(SCRIPTS[agent].turns)]
    patch = release.store.get_artifact(rollout.id, "patch.diff").decode()
    assert "intervals.py" in re.findall(r"^\+\+\+ b/(.*)", patch, re.MULTILINE)


@pytest.mark.parametrize("name", HARBOR_TURNS)
def test_an_agent_is_copied_into_a_harbor_task(release, name, tmp_path):
    job = yaml.safe_load((HARBOR_EXAMPLE / "job-agent.yaml").read_text().replace("mini-swe-agent", name))
    job["metadata"]["name"] = f"harbor-{name}"
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    with following(replace(SCRIPTS[name], turns=HARBOR_TURNS[name]), release, f"harbor-policy-{name}", tmp_path):
        release.rollyard("submit", "job.yaml", "--tasks", HARBOR_EXAMPLE / "tasks/total-orders", cwd=tmp_path)
        release.wait(f"harbor-{name}", seconds=300, phase="Complete")
    [rollout] = release.rollouts(f"harbor-{name}")
    assert (rollout.reward, rollout.stop_reason) == (1, "completed"), release.store.list_attempts(rollout.id)
    assert calls_per_sequence(rollout) == [len(HARBOR_TURNS[name])]
    assert "names a CSV file of orders" in str(rollout.steps[-1].request)


def test_the_image_does_not_hold_the_hidden_tests(release):
    search = "grep -rlE 'test_nested|def merge' /app /home"
    options = ["--image=rollyard/harnesses:dev", "--image-pull-policy=Never", "--restart=Never", "--command"]
    release.kubectl("run", "search-harnesses", *options, "--", "sh", "-c", search)
    release.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s", "pod/search-harnesses")
    assert release.kubectl("logs", "search-harnesses").stdout.split() == ["/app/coding/repos/intervals/intervals.py"]
