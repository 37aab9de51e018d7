"""The Python API, with no server."""

import array
import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rollyard import DevTaskLoader, EnvStep, Result, RollyardError, Session, SessionFactory, run_agent


def rollouts(agent, tasks=({},), **options):
    loader = DevTaskLoader(tasks, **options)
    run_agent(agent, loader=loader)
    return loader.posted_rollouts


async def test_a_function_runs_on_the_callers_thread_even_inside_an_event_loop():
    def agent(attempt):
        observation = array.array("i", [1, 2])
        attempt.record(EnvStep(observation=observation))
        observation[0] = 9
        attempt.metrics["sample"] = attempt.sample
        return Result(reward=attempt.input.pop("n"), output=threading.get_ident())

    posted = rollouts(agent, [{"n": 3}, {"n": 4}], samples_per_task=2)
    seen = [(rollout.task_id, rollout.metrics["sample"], rollout.reward) for rollout in posted]
    assert seen == [("0", 0, 3), ("0", 1, 3), ("1", 0, 4), ("1", 1, 4)]
    assert (posted[0].output, posted[0].steps) == (threading.get_ident(), [EnvStep(observation=[1, 2])])


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        (lambda _: float("nan"), "the result cannot be kept as JSON"),
        (lambda _: {"answer": 5}, "answer: unknown field"),
        (lambda _: {"output": object()}, "a value of type object"),
        (lambda _: next(iter([])), "StopIteration"),
        (lambda attempt: attempt.record({"name": "x"}), "takes a rollyard.EnvStep or a rollyard.Event"),
    ],
)
def test_mistakes_fail_the_rollout_by_name(agent, problem):
    [rollout] = rollouts(agent)
    assert (rollout.state, rollout.reward) == ("failed", None)
    assert problem in rollout.error.message


def test_a_session_is_closed_in_the_task_whose_setup_failed():
    tasks = []

    class Broken(Session):
        async def setup(self):
            tasks.append(asyncio.current_task())
            raise OSError("no sandbox")

        def run(self):
            tasks.append("run")

        async def close(self):
            tasks.append(asyncio.current_task())

    class Factory(SessionFactory):
        def create(self, attempt):
            return Broken()

    assert "OSError: no sandbox" in rollouts(Factory())[0].error.message
    assert tasks == [tasks[0]] * 2
    with pytest.raises(RollyardError, match="an instance of a SessionFactory"):
        rollouts(Factory)


def test_outside_a_job_the_error_points_to_the_loader():
    with pytest.raises(RollyardError, match="DevTaskLoader"):
        run_agent(lambda _: 1)


def test_a_breakpoint_stops_in_a_coroutine_and_quitting_ends_the_run():
    script = """
import rollyard
async def agent(attempt):
    breakpoint()
    return 1
rollyard.run_agent(agent, loader=rollyard.DevTaskLoader([{"n": 41}, {"n": 0}]))
"""
    typed = "p attempt.input['n'] + 1\nq\n"
    done = subprocess.run([sys.executable, "-c", script], input=typed, capture_output=True, text=True)
    assert "(Pdb) 42" in done.stdout
    assert (done.stdout.count("agent()"), done.returncode) == (1, 1)


def test_an_attempt_imports_nothing_heavy(tmp_path):
    script = """
import sys
from rollyard import Attempt, DevTaskLoader, Session, SessionFactory, run_agent
import rollyard.agent.pool
run_agent(lambda attempt: attempt.input["n"])
print({"pydantic", "aiohttp", "openai"} & sys.modules.keys())
"""
    (tmp_path / "in").write_text('{"n": 2}')
    contract = {"URL": "http://127.0.0.1:0", "TOKEN": "t", "INPUT_FILE": "in", "RESULT_FILE": "out"}
    contract |= {"ROLLOUT_ID": "r", "SAMPLE": "0", "ATTEMPT": "1", "SPLIT": "train"}
    env = os.environ | {f"ROLLYARD_{name}": value for name, value in contract.items()}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, cwd=tmp_path) == b"set()\n"
    assert (tmp_path / "out").read_text() == '{"reward":2.0}'


@pytest.mark.heavy
def test_a_users_type_checker_sees_the_concrete_session():
    command = [sys.executable, "-m", "mypy", "tests/agent/typed_agent.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_failing_close_leaves_the_result():
    class Leaky(Session):
        def run(self):
            return 1

        def close(self):
            raise OSError("already shut")

    class Factory(SessionFactory):
        def create(self, attempt):
            return Leaky()

    loader = DevTaskLoader([{}])
    run_agent(Factory(), loader=loader)
    assert [(rollout.state, rollout.reward) for rollout in loader.posted_rollouts] == [("succeeded", 1)]


def test_a_judge_is_debugged_on_a_transcript_file(tmp_path, monkeypatch):
    def judge(attempt):
        return len(attempt.transcript["messages"])

    assert "there is no transcript" in rollouts(judge)[0].error.message
    (tmp_path / "transcript.json").write_text('{"messages": [{}, {}]}')
    monkeypatch.setenv("ROLLYARD_TRANSCRIPT_FILE", str(tmp_path / "transcript.json"))
    assert rollouts(judge)[0].reward == 2
