"""The jobs of examples/harnesses, from their own files and image, with the scripted policy in a pod."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from rollyard import Model
from tests.harnesses import policy, test_claude_code, test_codex, test_gemini_cli, test_mini_swe_agent, test_opencode
from tests.harnesses.rig import calls_per_sequence
from tests.support.cluster import installed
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
SERVE = 'until [ -e /tmp/copied ]; do sleep 0.2; done; exec python /tmp/policy/policy.py /tmp/policy "$1"'


@pytest.fixture(scope="module")
def release():
    """One of its own, since the job files name `policy`, which in the shared one is the stub."""
    with installed() as release:
        yield release


@pytest.fixture(params=SCRIPTS)
def agent(request, release, tmp_path):
    """An agent's name, while the model `policy` follows that agent's script."""
    pod = f"policy-{request.param}"
    container = {
        "name": "model",
        "image": "rollyard/platform:dev",
        "command": ["sh", "-c", SERVE, "serve", json.dumps(asdict(SCRIPTS[request.param]))],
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
    yield request.param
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


def test_the_image_does_not_hold_the_hidden_tests(release):
    search = "grep -rlE 'test_nested|def merge' /app /home"
    options = ["--image=rollyard/harnesses:dev", "--restart=Never", "--command"]
    release.kubectl("run", "search-harnesses", *options, "--", "sh", "-c", search)
    release.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s", "pod/search-harnesses")
    assert release.kubectl("logs", "search-harnesses").stdout.split() == ["/app/coding/repos/intervals/intervals.py"]
