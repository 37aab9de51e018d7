import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rollyard.devmodel.serving import serve_in_thread
from tests.support.replay import GSM8K, needs_gsm8k, read_lines, recorded_solutions, replay_engine

MATH = Path(__file__).parents[2] / "examples" / "math"
ROLLYARD = Path(sys.executable).with_name("rollyard")
grade = runpy.run_path(str(MATH / "grade.py"))["grade"]


def run_example(tmp_path, job_file, tasks, *flags, **changes):
    folder = shutil.copytree(MATH, tmp_path / "math")
    job = yaml.safe_load((folder / job_file).read_text())
    job["spec"]["tasks"] |= tasks
    job["spec"] |= changes
    (folder / job_file).write_text(json.dumps(job))
    out = tmp_path / "out.jsonl"
    command = [ROLLYARD, "run", folder / job_file, "--out", out, "--data-dir", tmp_path / "state", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return read_lines(out)


def download(*flags):
    return subprocess.run([sys.executable, MATH / "download_gsm8k.py", *flags], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("2 + 3 = 5 apples.", "5", 1),
        ("#### $1,250.00 after 3 days", "#### 1250", 1),
        ("#### 4\nNo, wait.\n#### 5", "#### 5", 1),
        ("\\boxed{7} in 2 steps", "7", 1),
        ("It is 9. ####", "9", 1),
        ("It falls to -$3.", "-3", 1),
        ("So 10-3", "-3", 0),
        ("#### .5", "0.5", 1),
        ("5, or maybe 6", "5", 0),
        ("#### 5.5", "5", 0),
        ("", "0", 0),
    ],
)
def test_grading(reply, answer, reward):
    assert grade(reply, answer) == reward


def test_a_task_without_an_answer_is_an_error_and_not_a_score():
    with pytest.raises(ValueError, match="holds no number"):
        grade("none", "none")


@needs_gsm8k
def test_grading_agrees_with_every_published_label():
    solutions = recorded_solutions()
    pairs = [(task, each) for task in read_lines(GSM8K / "test.jsonl") for each in solutions[task["question"]]]
    rewards = [grade(each["solution"], task["answer"]) for task, each in pairs]
    assert rewards == [each["is_correct"] for _, each in pairs]
    assert (sum(rewards), len(rewards)) == (2001, 5276)


@needs_gsm8k
@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.long
def test_replayed_gsm8k_rollouts_get_the_published_labels(tmp_path):
    tasks = tmp_path / "gsm8k.jsonl"
    assert download("--from", GSM8K, "--limit", "30", "--out", tasks).returncode == 0
    solutions = recorded_solutions()
    with serve_in_thread(replay_engine(solutions)) as url:
        rollouts = run_example(tmp_path, "job.yaml", {"file": str(tasks)}, "--model-url", url, parallelism=4)

    def scored(rollout):
        [call] = rollout["steps"]
        return rollout["input"]["question"], call["response"]["choices"][0]["message"]["content"], rollout["reward"]

    questions = [task["question"] for task in read_lines(tasks)]
    published = [(asked, each["solution"], each["is_correct"]) for asked in questions for each in solutions[asked]]
    assert sorted(map(scored, rollouts)) == sorted(published)
    assert (sum(rollout["reward"] for rollout in rollouts), len(rollouts)) == (38, 120)


@pytest.mark.heavy
def test_the_calculator_agent_calls_its_tool_and_then_answers(tmp_path):
    rollouts = run_example(tmp_path, "job-calculator.yaml", {"limit": 2}, "--local-model", "stub", samplesPerTask=1)
    assert [rollout["reward"] for rollout in rollouts] == [1, 1]
    first, second = rollouts[0]["steps"]
    assert second["request"]["messages"][-1]["content"] == "5"
    so_far = first["prompt_token_ids"] + first["completion_token_ids"]
    assert second["prompt_token_ids"][: len(so_far)] == so_far


def test_the_calculator_does_arithmetic_and_nothing_else():
    run_tool = runpy.run_path(str(MATH / "calculator_agent.py"))["run_tool"]

    def calculate(expression):
        return run_tool("calculator", json.dumps({"expression": expression}))

    assert [calculate(text) for text in [" -(2 + 3) * 4", "7 / 2", "0.1 + 0.2", 6]] == ["-20", "3.5", "0.3", "6"]
    for text in ["1 / 0", "2 ** 8", "len('a')", "'a' * 3", "2 +", "", "1+" * 5000 + "1", "9" * 400]:
        assert calculate(text).startswith("error: "), text
    for name, arguments in [("search", "{}"), ("calculator", "{"), ("calculator", "[]"), ("calculator", "{}")]:
        assert run_tool(name, arguments).startswith("error: ")


def test_the_download_script_refuses_a_missing_or_altered_file(tmp_path):
    flags = ["--from", tmp_path, "--out", tmp_path / "out.jsonl"]
    missing = download(*flags)
    (tmp_path / "test.jsonl").write_text('{"question": "?", "answer": "#### 1"}\n')
    altered = download(*flags)
    assert (missing.returncode, altered.returncode) == (1, 1)
    assert missing.stderr.startswith("Cannot read")
    assert "checksum differs" in altered.stderr
    assert not (tmp_path / "out.jsonl").exists()
