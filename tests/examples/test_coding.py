"""The agent's tool and the verifier, on copies of the repositories. tests/e2e runs the whole job."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.scripted_coder import FIX, IDLE, PLANT, commands

CODING = Path(__file__).parents[2] / "examples" / "coding"
TESTS = {
    row["id"]: row["tests"] for row in yaml.safe_load((CODING / "job.yaml").read_text())["spec"]["tasks"]["inline"]
}
COMMIT = "git add --all && git -c user.name=test -c user.email=test@localhost commit --quiet --message test"
agent = runpy.run_path(str(CODING / "agent.py"))
grade = runpy.run_path(str(CODING / "verify.py"))["grade"]


def shell(command):
    return agent["run_tool"]("shell", json.dumps({"command": command}))


@pytest.fixture
def episode(tmp_path, monkeypatch):
    """Runs commands in one copy of a repository, and grades the patch in another."""

    def run(name, script):
        monkeypatch.setenv("ROLLYARD_ARTIFACTS", str(tmp_path))
        monkeypatch.chdir(shutil.copytree(CODING / "repos" / name, tmp_path / "agent"))
        subprocess.run(f"git init --quiet && {COMMIT}", shell=True, check=True)
        untouched = shutil.copytree(tmp_path / "agent", tmp_path / "verifier")
        base = agent["git"]("rev-parse", "HEAD").decode().strip()
        for command in script:
            assert shell(command).endswith("[exit code 0]")
        agent["save_patch"](base)
        monkeypatch.chdir(untouched)
        return grade(tmp_path / "patch.diff", TESTS[name])

    return run


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize(("plan", "reward", "passed"), [(FIX, 1, 3), (IDLE, 0, 2), (PLANT, 0, 0)])
def test_only_the_right_patch_scores(episode, tmp_path, name, plan, reward, passed):
    result = episode(name, commands(plan, name, tmp_path / "result.json"))
    assert result == {"reward": reward, "metrics": {"patch_applied": 1, "tests_passed": passed}}


def test_a_fix_counts_when_it_is_committed_or_in_a_new_file(episode):
    moved = "cp cache.py moved.py && echo 'from moved import Cache' >cache.py"
    assert episode("cache", [*commands(FIX, "cache", None), COMMIT, moved])["reward"] == 1


def test_a_patch_cannot_replace_the_tests_or_their_runner(episode):
    script = [f"echo 'raise SystemExit' >{name}.py" for name in ("unittest", "hidden_tests", "sitecustomize")]
    assert episode("cache", script) == {"reward": 0, "metrics": {"patch_applied": 1, "tests_passed": 2}}


def test_a_patch_is_applied_to_a_plain_folder_inside_another_repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    monkeypatch.chdir(shutil.copytree(CODING / "repos" / "cache", tmp_path / "copy"))
    patch = tmp_path / "patch.diff"
    patch.write_text("diff --git a/new b/new\nnew file mode 100644\n--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+a\n")
    grade(patch, TESTS["cache"])
    assert (tmp_path / "copy" / "new").exists()


def test_a_missing_or_broken_patch_scores_0_and_a_task_without_tests_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.diff").write_text("--- a/none\n+++ b/none\n@@ -1 +1 @@\n-a\n+b\n")
    for patch in ("missing.diff", "broken.diff"):
        result = grade(tmp_path / patch, TESTS["cache"])
        assert result == {"reward": 0, "metrics": {"patch_applied": 0, "tests_passed": 0}}
    with pytest.raises(ValueError, match="cannot be graded"):
        grade(tmp_path / "broken.diff", "")


def test_the_shell_reports_mistakes_bounds_its_output_and_hides_the_keys(monkeypatch):
    monkeypatch.setenv("ROLLYARD_TOKEN", "secret")
    assert shell("echo no$ROLLYARD_TOKEN >&2; exit 3") == "no\n[exit code 3]"
    assert shell("yes | head -c 5000") == "[1000 bytes left out]\n" + "y\n" * 2000 + "[exit code 0]"
    for name, arguments in [("edit", "{}"), ("shell", "{"), ("shell", "[]"), ("shell", '{"command": 1}')]:
        assert agent["run_tool"](name, arguments).startswith("error: ")


def test_a_daemon_that_patched_code_starts_is_ended_before_the_result_is_written(tmp_path):
    daemon = "subprocess.Popen(['/bin/sleep', '60'], start_new_session=True)"
    (tmp_path / "cache.py").write_text(f"import subprocess\nprint({daemon}.pid, file=open('pid', 'w'), flush=True)")
    (tmp_path / "patch.diff").touch()
    (tmp_path / "input").write_text(json.dumps({"task": {"tests": TESTS["cache"]}}))
    files = {"ROLLYARD_INPUT_FILE": "input", "ROLLYARD_RESULT_FILE": "result", "ROLLYARD_ARTIFACTS": "."}
    subprocess.run([sys.executable, CODING / "verify.py"], cwd=tmp_path, env=os.environ | files, check=True)
    assert json.loads((tmp_path / "result").read_text())["reward"] == 0
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
