"""Running jobs for TRL's trainer to collect from, and its processes."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollyard import Model, RolloutStore
from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import stub_engine
from tests.support.servers import ADMIN_KEY, free_port

ROOT = Path(__file__).parents[2]
WHY = "needs the trl extra"


def store_for_trl(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pytest.importorskip("trl", reason=WHY)
    return RolloutStore.connect(server.url, key=ADMIN_KEY)


@contextmanager
def running_job(store, folder, agent):
    """Gives the name of an open job that runs this source on the stub. Its model has the same name."""
    name = f"trl-{os.urandom(4).hex()}"
    (folder / "agent.py").write_text(agent)
    config = {"command": ["python", "agent.py"], "maxAttempts": 1}
    spec = {"isolation": "Session", "config": config, "tasks": {"keepOpen": True}, "model": {"name": name}}
    with serve_in_thread(stub_engine()) as url:
        store.add_model(Model(name=name, endpoints=[url]))
        store.create_job(name, spec | {"parallelism": 8})
        with store.running_here(name, folder):
            yield name
        store.remove_model(name)


def run_two_processes(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    env = os.environ | meeting | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    ranks = [subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
