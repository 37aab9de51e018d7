"""No child outlives its owner."""

import os
import signal
import subprocess
import sys

import pytest
import redis

from rollyard import RollyardError
from rollyard.local.children import Program, owned
from rollyard.local.model import local_model
from rollyard.local.network import answers
from rollyard.local.redis import embedded_redis
from tests.support.processes import eventually, is_alive, pids_in

OWNER = """
import sys, time, pathlib
from rollyard.local.children import Program, owned
with owned(Program(["sh", "-c", sys.argv[1]], grace_seconds=0.2), pathlib.Path("child.log")):
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_killed_owner_takes_even_stubborn_descendants_along(tmp_path):
    script = "trap '' TERM; setsid sleep 600 & echo $$ $! $PPID > pids; wait"
    with subprocess.Popen([sys.executable, "-c", OWNER, script], cwd=tmp_path) as owner:
        pids = pids_in(tmp_path / "pids", 3)
        owner.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_fork_of_the_owner_does_not_keep_the_child(tmp_path):
    with owned(Program(["sleep", "600"]), tmp_path / "child.log") as child:
        if not (fork := os.fork()):
            signal.pause()
    os.kill(fork, signal.SIGKILL)
    os.waitpid(fork, 0)
    assert child.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize(("log_bytes", "whole"), [(0, True), (200_000, False)])
def test_a_log_is_cut_only_if_asked_and_keeps_the_last_words(tmp_path, log_bytes, whole):
    printed = "".join(f"{number}\n" for number in range(1, 300_001)) + "last words\n"
    program = Program(["sh", "-c", "seq 300000; echo last words >&2"], log_bytes=log_bytes)
    with owned(program, tmp_path / "child.log") as child:
        child.wait()
    kept = (tmp_path / "child.log").read_text()
    assert printed.endswith(kept)
    assert kept == printed if whole else 1 << 16 <= len(kept) <= log_bytes


def test_redis_is_private_and_keeps_acknowledged_writes(tmp_path):
    data_dir = tmp_path / ("long name " * 15) / 'it\'s "é"'
    with embedded_redis(data_dir) as url, redis.from_url(url) as client:
        settings = client.config_get("appendfsync", "maxmemory-policy", "port", "unixsocketperm")
        assert settings == {
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
            "port": "0",
            "unixsocketperm": "600",
        }
        client.set("kept", "yes")
        os.kill(client.info()["process_id"], signal.SIGKILL)
    with embedded_redis(data_dir) as again, redis.from_url(again) as client:
        assert (again, client.get("kept")) == (url, b"yes")
        pid = client.info()["process_id"]
    assert not is_alive(pid)


@pytest.mark.parametrize(("version", "used"), [("6.2.14", False), ("7.0.15", True)])
def test_redis_on_path_is_used_if_new_enough_and_its_failure_is_shown(tmp_path, monkeypatch, version, used):
    binary = tmp_path / "redis-server"
    banner = f'[ "$1" = --version ] && echo "Redis server v={version}" && exit'
    binary.write_text(f"#!/bin/sh\n{banner}\necho no room\necho no luck\n")
    binary.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    if used:
        shown = r"Redis did not start\. Its log, .*redis\.log, ends:\nno room\nno luck$"
        with pytest.raises(RollyardError, match=shown), embedded_redis(tmp_path):
            pass
    else:
        with embedded_redis(tmp_path) as url, redis.from_url(url) as client:
            assert client.ping()


def test_a_local_model_serves_while_entered(tmp_path):
    with local_model("stub", tmp_path) as url:
        assert url.endswith("/v1")
        assert answers(url, "/v1/models")
    assert not answers(url, "/v1/models")


def test_a_model_that_cannot_load_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rollyard.local.model.python_module", lambda *_: ["sh", "-c", "echo 1; echo no weights; exit 2"]
    )
    with pytest.raises(RollyardError, match="the model big did not start: no weights"), local_model("big", tmp_path):
        pass
