"""Bad rows and unruly agents, through the real commands."""

import json
import sys
import time

import pytest

from tests.cli.conftest import Shell
from tests.support.processes import is_alive, pids_in
from tests.support.servers import ADMIN_KEY

UNRULY = """
import os, subprocess, rollyard

def agent(attempt):
    if attempt.input["do"] == "fork":
        children = [subprocess.Popen(["sleep", "600"], start_new_session=n % 2 == 0) for n in range(50)]
        with open("pids", "w") as file:
            print(*(child.pid for child in children), file=file)
    if attempt.input["do"] == "print":
        subprocess.run(["head", "-c", "2147483648", "/dev/zero"], check=True)
        # Under Session this is the worker itself.
        worker = os.getpid() if os.environ["ISOLATION"] == "Session" else os.getppid()
        status = dict(line.split(":", 1) for line in open(f"/proc/{worker}/status"))
        return {"reward": 1, "output": int((status.get("VmHWM") or status["VmRSS"]).split()[0]) * 1024}
    return 1

rollyard.run_agent(agent)
"""
PAST_LIMITS = """
import time, rollyard
from rollyard import EnvStep, Event

def agent(attempt):
    return eval(attempt.input["do"], globals() | {"attempt": attempt})

def record_for_ever(attempt):
    step = Event(name="e")
    while True:
        for _ in range(5000):
            attempt.record(step)
        time.sleep(0.05)

def changed(step, **fields):
    return step.model_copy(update=fields)

rollyard.run_agent(agent)
"""
CAUSES = {
    "float('nan')": "the result cannot be kept",
    "float('inf')": "the result cannot be kept",
    "10**400": "too large",
    "True": "a reward is a number",
    "'1'": "returned a str",
    "{'reward': True}": "reward: ",
    "{'reward': 10**400}": "reward: ",
    "attempt.record(changed(EnvStep(), reward='1'))": "reward: ",
    "attempt.record(changed(EnvStep(), reward=float('nan')))": "the step cannot be kept",
    "attempt.record(Event(name='e', data='x' * 2**24))": "a step is over the limit of 16 MiB",
    "{'output': 'x' * 2**24}": "the result is over the limit of 16 MiB",
    "{'output': 'x' * 80_000_000}": "the request is over the limit of 64 MiB",
    "record_for_ever(attempt)": "limit of 100,000 steps",
}


@pytest.fixture
def shell(tmp_path, shared_server):
    shell = Shell(tmp_path)
    (tmp_path / "tmp").mkdir()
    shell.env |= {"ROLLYARD_URL": shared_server.url, "ROLLYARD_ADMIN_KEY": ADMIN_KEY, "TMPDIR": str(tmp_path / "tmp")}
    yield shell
    for process in shell.started:
        process.terminate()
        process.wait()


def write_agent(shell, script, deeds, isolation):
    (shell.folder / "agent.py").write_text(script)
    config = {"command": ["python", "agent.py"], "maxAttempts": 1, "env": {"ISOLATION": isolation}}
    shell.write_job(rows=[{"do": deed} for deed in deeds], config=config, isolation=isolation)


def disk_use(folder):
    try:
        return sum(file.stat().st_size for file in folder.rglob("*"))
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize("command", ["run", "submit"])
async def test_a_bad_last_row_starts_no_rollout(shell, admin, command):
    # The good rows would fill several requests. The last is one that only the server's limits refuse.
    shell.write_job("touch ran", rows=[{"q": "x" * 1000}] * 2500 + [json.loads('{"a":' * 99 + "1" + "}" * 99)])
    before = {job.job_id for job in await admin.list_jobs()}
    _, error = shell.run(command, "job.yaml", code=2)
    assert "line 2501: it is nested past the limit of 90 levels" in error
    assert {job.job_id for job in await admin.list_jobs()} == before
    assert not (shell.folder / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize("isolation", ["Process", "Session"])
@pytest.mark.heavy
def test_printing_and_forking_harm_nothing_else(shell, isolation):
    write_agent(shell, UNRULY, ["print", "fork", "behave"], isolation)
    run, most_disk = shell.start("run", "job.yaml", "--out", "out.jsonl"), 0
    while run.poll() is None:
        most_disk = max(most_disk, disk_use(shell.folder / "tmp"))
        time.sleep(0.02)
    assert run.returncode == 0, run.communicate()
    records = shell.records("out.jsonl")
    assert [record["reward"] for record in records] == [1, 1, 1]
    assert records[0]["output"] < 200 << 20
    assert most_disk < 17 << 20
    assert disk_use(shell.folder / "tmp") < 1 << 20
    assert not any(map(is_alive, pids_in(shell.folder / "pids", 50)))


@pytest.mark.heavy
def test_a_session_past_a_limit_fails_with_the_cause(shell):
    write_agent(shell, PAST_LIMITS, [*CAUSES, "0.5"], "Session")
    shell.run("run", "job.yaml", "--out", "out.jsonl", code=1)
    *failed, neighbour = shell.records("out.jsonl")
    assert neighbour["reward"] == 0.5
    for record, cause in zip(failed, CAUSES.values(), strict=True):
        assert (record["state"], record["reward"], record["error"]["kind"]) == ("failed", None, "agent")
        assert cause in record["error"]["message"].partition("\n")[0]
