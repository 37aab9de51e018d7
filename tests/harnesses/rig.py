"""Runs a job of examples/harnesses with `rollyard run` and the scripted policy, where the only network is loopback.

A test's temporary folder keeps the run: `log`, `rollouts.jsonl` and the data directory.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from rollyard import Rollout, to_sequences
from tests.harnesses import policy
from tests.support.scripted_coder import FIXES
from tests.support.tokenizers import qwen_folder

ROOT = Path(__file__).parents[2]
# Folders, as in PATH. `make agents` fills the default.
AGENTS = os.environ.get("ROLLYARD_TEST_AGENTS", str(ROOT / ".venv/agents/bin"))
EPISODE_SECONDS = 170

# Ten shell commands that fix the bug of the first task.
COMMANDS = [
    "ls",
    "git log --oneline",
    "cat intervals.py",
    'python -c "from intervals import covered; print(covered([(0, 10), (2, 3)]))"',
    "grep -n 'merged\\[-1\\]' intervals.py",
    "test -f setup.py",
    FIXES["intervals"],
    "python - <<'END'\nfrom intervals import merge\nprint('→', merge([(1, 9), (2, 4)]))\nEND",
    "git diff",
    "git status --short",
]

# A template, and who renders it. CI has time for the first.
SETTINGS = [
    pytest.param(("qwen3_5_think", "engine"), id="qwen3.5-engine"),
    pytest.param(("qwen3_5_think", "gateway"), id="qwen3.5-gateway", marks=pytest.mark.long),
    pytest.param(("qwen3", "engine"), id="qwen3-engine", marks=pytest.mark.long),
    pytest.param(("qwen3", "gateway"), id="qwen3-gateway", marks=pytest.mark.long),
]

_IN_NAMESPACE = f"""
ip link set lo up
python "$1" "$2" "$3" &
shift 3
until (: </dev/tcp/127.0.0.1/{policy.PORT}) 2>/dev/null; do kill -0 $! || exit 1; sleep 0.1; done
rollyard run "$@" --model-url http://127.0.0.1:{policy.PORT}/v1
"""


def run_episode(folder, setting, agent, program, script, env=None):
    """The rollout of job-AGENT.yaml on its first task, which must score 1. `env` is added to the job's."""
    if not shutil.which(program, path=AGENTS):
        pytest.skip(f"{program} is not in {AGENTS}: run `make agents`")
    family, renderer = setting
    tokenizer, out, log = qwen_folder(folder, family), folder / "rollouts.jsonl", folder / "log"
    arguments = [policy.__file__, tokenizer, json.dumps(asdict(script)), _job_file(folder, agent, env), "--out", out]
    if renderer == "gateway":
        arguments += ["--tokenizer", tokenizer]
    # With processes of its own too, so that all of them end with it.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    path = os.pathsep.join([str(Path(sys.executable).parent), AGENTS, os.environ["PATH"], "/usr/sbin"])
    (folder / "home").mkdir()
    with log.open("w") as output:
        subprocess.run(
            [*unshare, "bash", "-c", _IN_NAMESPACE, "episode", *arguments],
            cwd=folder,
            env={"PATH": path, "HOME": str(folder / "home"), "LANG": "C.UTF-8", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            timeout=EPISODE_SECONDS,
        )
    assert out.exists(), log.read_text()
    rollout = Rollout.model_validate_json(out.read_text())
    print(_story(rollout))
    if (rollout.reward, rollout.stop_reason) != (1, "completed"):
        # It has the end of what the agent printed.
        subprocess.run([Path(sys.executable).with_name("rollyard"), "show", rollout.id], cwd=folder)
        pytest.fail(f"the reward is {rollout.reward}, and the stop reason is {rollout.stop_reason}")
    return rollout


def _job_file(folder, agent, env):
    for example in ("coding", "harnesses"):
        shutil.copytree(
            ROOT / "examples" / example, folder / example, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
        )
    file = folder / "harnesses" / f"job-{agent}.yaml"
    job = yaml.safe_load(file.read_text())
    job["spec"]["tasks"]["limit"] = 1
    config = job["spec"]["config"]
    config["env"] = config.get("env", {}) | (env or {})
    # So that an agent which hangs leaves its log.
    config |= {"timeoutSeconds": EPISODE_SECONDS - 50, "maxLostAttempts": 1}
    file.write_text(yaml.safe_dump(job))
    return file


def calls_per_sequence(rollout, overflows=0):
    """No call may have been refused, except for `overflows` whose prompts were too long."""
    refusals = [step.response for step in rollout.steps if step.status != 200]
    assert len(refusals) == overflows, refusals
    for step in rollout.steps:
        assert step.trainable == (step.status == 200 and not step.auxiliary), step.untrainable_reason
    return [len(sequence.calls) for sequence in to_sequences(rollout)]


def _story(rollout):
    lines = []
    for number, step in enumerate(rollout.steps):
        notes = [step.break_cause, step.untrainable_reason, step.dropped_fields, step.status != 200 and step.response]
        tokens = len(step.prompt_token_ids or [])
        lines.append(f"{number}: {step.request.get('model')}, {tokens} tokens {[note for note in notes if note]}")
    return "\n".join(lines)
