"""Jobs run on this machine, against the real server."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rollyard import AsyncRolloutStore, JobSpec, Model, RollyardError
from rollyard.client.runner import RunnerClient
from rollyard.local.embedded import embedded_server
from rollyard.local.runner import check_runnable, local_runner
from rollyard.schemas.runner import LeaseRequest
from tests.support.processes import eventually, is_alive, pids_in

WAITS_ONCE = ["sh", "-c", "[ -e go ] && exit; echo $$ $PPID >> pids; exec sleep 600"]
RUN = """
import asyncio, pathlib, sys
from rollyard import AsyncRolloutStore
from rollyard.local.runner import local_runner
async def main():
    async with AsyncRolloutStore.open(sys.argv[1]) as store:
        async with local_runner(store, await store.get_job(sys.argv[2]), pathlib.Path.cwd()):
            await asyncio.sleep(600)
asyncio.run(main())
"""
AGENT = """
import json, os, sys
seen = {"prefix": sys.prefix, "env": sorted(os.environ), "row": json.load(open(os.environ["ROLLYARD_INPUT_FILE"]))}
json.dump({"output": seen}, open(os.environ["ROLLYARD_RESULT_FILE"], "w"))
"""


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        # Longer than any test, so that nothing passes by waiting for a lease to expire.
        patch.setenv("ROLLYARD_LEASE_SECONDS", "600")
        patch.setenv("UPSTREAM_KEY", "secret")
        with embedded_server(folder):
            yield folder


@pytest.fixture
async def store(data_dir):
    async with AsyncRolloutStore.open(data_dir) as store:
        yield store


async def submit(store, command, rows=({},), config=None, **spec):
    spec = {"config": {"command": command, "maxAttempts": 1, **(config or {})}, "tasks": {"keepOpen": True}, **spec}
    job = await store.create_job("test", spec)
    await store.add_tasks(job.job_id, rows)
    return await store.close_job(job.job_id)


async def finish(store, job, workdir):
    async with local_runner(store, job, workdir) as runner:
        finished = await store.wait_for_job(job.job_id, timeout=60)
        runner.check()
    assert not list(Path(tempfile.gettempdir()).glob(f"rollyard-{job.job_id}-*"))
    return finished


async def test_both_stages_run_with_our_python_and_no_secrets(store, tmp_path, monkeypatch):
    secrets = {"ROLLYARD_ADMIN_KEY", "ROLLYARD_REDIS_URL", "ROLLYARD_WORKER_KEY", "UPSTREAM_KEY"}
    for name in (*secrets, "HARMLESS"):
        monkeypatch.setenv(name, "value")
    monkeypatch.setenv("PATH", os.defpath)
    await store.add_model(Model(name="m", endpoints=["http://127.0.0.1:1"], api_key_env="UPSTREAM_KEY"), check=False)
    (tmp_path / "agent.py").write_text(AGENT)
    row = {"text": "$(HOME) $$ '\"\n🙂" + "x" * 1_000_000}
    verifier = {"command": ["sh", "-c", """echo '{"reward": 0.5}' > "$ROLLYARD_RESULT_FILE" """]}
    job = await finish(store, await submit(store, ["python", "agent.py"], [row], verifier=verifier), tmp_path)

    [rollout] = [rollout async for rollout in store.iter_rollouts(job.job_id)]
    assert (rollout.state, rollout.reward) == ("succeeded", 0.5)
    assert (rollout.output["prefix"], rollout.output["row"]) == (sys.prefix, row)
    assert {*secrets, "HARMLESS"} & set(rollout.output["env"]) == {"HARMLESS"}


async def test_an_interpreter_of_another_name_is_python_and_a_proxy_is_passed_by(store, tmp_path, monkeypatch):
    interpreter = tmp_path / "my python3.x"
    interpreter.write_text(f'#!/bin/sh\nVIA=ours exec "{sys.executable}" "$@"\n')
    interpreter.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "example.test")
    script = 'unset VIA; python -c \'import os; print(os.environ["VIA"], os.environ["no_proxy"])\' > seen'
    await finish(store, await submit(store, ["sh", "-c", script]), tmp_path)
    assert (tmp_path / "seen").read_text() == "ours example.test,127.0.0.1\n"


async def test_leaving_releases_attempts_at_no_cost(store, tmp_path):
    job = await submit(store, WAITS_ONCE, [{}] * 3, {"maxLostAttempts": 1}, parallelism=2)
    async with local_runner(store, job, tmp_path):
        pids = pids_in(tmp_path / "pids", 4)
    assert not any(map(is_alive, pids))
    assert (await store.get_job(job.job_id)).counts.queued == 3
    (tmp_path / "go").touch()
    assert (await finish(store, job, tmp_path)).counts.succeeded == 3


async def test_a_dead_worker_is_noticed_and_leaves_nothing(store, tmp_path):
    job = await submit(store, WAITS_ONCE)
    async with local_runner(store, job, tmp_path) as runner:
        agent, worker = pids_in(tmp_path / "pids", 2)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(RollyardError, match="the worker stopped with exit code 137"):
            eventually(runner.check)
        assert sys.platform != "linux" or not is_alive(agent)
    assert (await store.get_job(job.job_id)).counts.queued == 1


async def test_a_resume_takes_back_a_killed_runs_attempts_and_nobody_elses(store, data_dir, tmp_path):
    job = await submit(store, WAITS_ONCE, [{}] * 2)
    client = RunnerClient(store, job.job_id)
    [elsewhere] = (await client.lease(LeaseRequest())).leases
    with subprocess.Popen([sys.executable, "-c", RUN, data_dir, job.job_id], cwd=tmp_path) as run:
        _, worker = pids_in(tmp_path / "pids", 2)
        os.kill(worker, signal.SIGKILL)
        run.kill()
    (tmp_path / "go").touch()
    async with local_runner(store, job, tmp_path), asyncio.timeout(30):
        while not (await store.get_job(job.job_id)).counts.succeeded:
            await asyncio.sleep(0.05)
    assert [lease.id for lease in await client.live_leases()] == [elsewhere.id]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"config": {"command": ["python", "plain.py"]}, "verifier": {"command": ["sh"]}}, None),
        ({"config": {"command": ["tool"], "env": {"PATH": "."}}, "verifier": {"command": ["./tool"]}}, None),
        ({"config": {}, "tasks": {"keepOpen": True, "commandField": "run"}}, None),
        ({"tasks": {"keepOpen": True, "imageField": "image"}}, "imageField needs a cluster"),
        ({"config": {"command": ["python", "plain.py"], "workspace": "."}}, None),
        ({"config": {"command": ["sh"], "workspace": "gone"}}, "config.workspace: there is no folder .*gone"),
        ({"config": {"command": ["python", "plain.py"], "workspace": ".."}}, "not found.*ROLLYARD_JOB_DIR"),
        ({"config": {"command": ["tool"]}}, "write './tool'"),
        ({"config": {"command": ["./plain.py"]}}, "not executable"),
        ({"config": {"command": ["python", "gone.py"]}}, "config.command: the script 'gone.py' was not found"),
        ({"config": {"command": ["sh"], "setup": ["./gone"]}}, "config.setup: './gone' was not found"),
        ({"verifier": {"command": ["no-such-program"]}}, "verifier.command: 'no-such-program' was not found"),
    ],
)
def test_check_runnable(tmp_path, change, problem):
    (tmp_path / "plain.py").touch()
    (tmp_path / "tool").touch(0o700)
    spec = JobSpec.model_validate({"config": {"command": ["sh"]}, "tasks": {"keepOpen": True}} | change)
    if problem:
        with pytest.raises(RollyardError, match=problem):
            check_runnable(spec, tmp_path)
    else:
        assert check_runnable(spec, tmp_path) is None
