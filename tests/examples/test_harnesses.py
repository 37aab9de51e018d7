"""What the five jobs share, with a shell script as the agent. tests/harnesses runs the real agents."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.processes import eventually
from tests.support.scripted_coder import FIXES

EXAMPLES = Path(__file__).parents[2] / "examples"
TASKS = [json.loads(line) for line in (EXAMPLES / "harnesses/tasks.jsonl").read_text().splitlines()]


def start(folder, stage, command, given):
    """As an attempt runs: in its own copy of the repositories."""
    workspace = shutil.copytree(EXAMPLES / "coding/repos", folder / stage)
    (folder / "input").write_text(json.dumps(given))
    files = {"INPUT_FILE": folder / "input", "RESULT_FILE": folder / "result", "ARTIFACTS": folder}
    env = os.environ | {f"ROLLYARD_{name}": str(path) for name, path in files.items()}
    return subprocess.Popen([sys.executable, *command], cwd=workspace, env=env)


def start_agent(folder, task, script):
    (folder / "agents").mkdir()
    (folder / "agents/mine.sh").write_text(script)
    return start(folder, "agent", [shutil.copy(EXAMPLES / "harnesses/run.py", folder), "mine"], task)


def reward(folder, task):
    assert start(folder, "verifier", [EXAMPLES / "harnesses/verify.py"], {"task": task}).wait() == 0
    return json.loads((folder / "result").read_text())["reward"]


def test_the_tasks_are_the_coding_examples():
    rows = yaml.safe_load((EXAMPLES / "coding/job.yaml").read_text())["spec"]["tasks"]["inline"]
    assert [{name: row[name] for name in ("id", "issue", "tests")} for row in rows] == TASKS


@pytest.mark.heavy
def test_a_fix_counts_whatever_the_agent_does_to_git_and_its_exit_code_is_passed_on(tmp_path):
    task = TASKS[1] | {"issue": '--help "$(exit)" `x`\n'}
    script = (
        f'{FIXES["durations"]}; rm -rf .git; mkdir __pycache__; touch __pycache__/a.pyc; printf %s "$1" >issue; exit 3'
    )
    assert start_agent(tmp_path, task, script).wait() == 3
    assert reward(tmp_path, task) == 1
    assert (tmp_path / "verifier/durations/issue").read_text() == task["issue"]
    assert "pyc" not in (tmp_path / "patch.diff").read_text()


@pytest.mark.heavy
def test_an_agent_that_changes_nothing_scores_0(tmp_path):
    assert start_agent(tmp_path, TASKS[0], "true").wait() == 0
    assert reward(tmp_path, TASKS[0]) == 0


@pytest.mark.heavy
def test_the_patch_is_saved_while_the_agent_runs(tmp_path):
    agent = start_agent(tmp_path, TASKS[2], f"{FIXES['cache']}; until [ -e ../../stop ]; do sleep 0.1; done")
    try:
        eventually((tmp_path / "patch.diff").exists)
        assert reward(tmp_path, TASKS[2]) == 1
        assert agent.poll() is None
    finally:
        (tmp_path / "stop").touch()
        agent.wait()
