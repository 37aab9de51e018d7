"""A data directory's server, and who keeps it running."""

import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import redis

from rollyard import RolloutStore, RollyardError
from rollyard.local.admin_key import AdminKey
from rollyard.local.embedded import embedded_server, serve
from rollyard.local.network import answers, listen
from rollyard.local.redis import embedded_redis
from rollyard.local.service import Service
from tests.support.processes import eventually

OPENER = """
import sys, time
from rollyard import RolloutStore
with RolloutStore.open(sys.argv[1]) as store:
    try:
        print("ready", flush=True)
        time.sleep(600)
    except KeyboardInterrupt:
        time.sleep(0.3)
        print(store.list_jobs(), flush=True)
"""
SERVE = """
import sys, pathlib
from rollyard.local.embedded import serve
serve(pathlib.Path(sys.argv[1]), "127.0.0.1", 0, None, "chosen-key", lambda url: print(url, flush=True))
"""


def running(data_dir):
    return [name for name in ("server", "redis") if Service(data_dir, name).is_running()]


def files_that_hold(key, folder):
    return [file for file in folder.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]


@contextmanager
def user(script, data_dir):
    command = [sys.executable, "-c", script, data_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.heavy
def test_openers_share_one_server_and_the_last_waits_for_its_end(tmp_path):
    openers = [ExitStack() for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        [(url, key)] = set(pool.map(lambda held: held.enter_context(embedded_server(tmp_path)), openers))
    with RolloutStore.connect(url, key=key) as store:
        store.create_job("kept", {"config": {"command": ["true"]}, "tasks": {"keepOpen": True}})
    for held in openers:
        assert answers(url, "/readyz")
        held.close()
    assert running(tmp_path) == []
    assert files_that_hold(key, tmp_path) == []
    key_file = AdminKey(tmp_path).file
    assert (key_file.read_text(), stat.S_IMODE(key_file.stat().st_mode)) == (key, 0o600)
    with embedded_server(tmp_path) as (url, same_key), RolloutStore.connect(url, key=key) as store:
        assert (same_key, [job.name for job in store.list_jobs()]) == (key, ["kept"])


def test_a_key_in_the_data_directory_is_taken_over_and_removed(tmp_path):
    (tmp_path / "admin.key").write_text("an-old-key")
    (tmp_path / "server.json").write_text(json.dumps({"url": "http://127.0.0.1:1", "key": "an-old-key"}))
    with embedded_server(tmp_path) as (url, key), RolloutStore.connect(url, key="an-old-key") as store:
        assert (key, store.list_jobs()) == ("an-old-key", [])
        assert files_that_hold(key, tmp_path) == []


def test_a_new_directory_does_not_get_a_key_that_was_left_behind(tmp_path):
    AdminKey(tmp_path).keep("left-behind")
    assert AdminKey(tmp_path).choose() != "left-behind"


@pytest.mark.heavy
def test_the_server_outlives_a_killed_opener_but_not_the_last(tmp_path):
    with user(OPENER, tmp_path) as (first, _), user(OPENER, tmp_path):
        first.kill()
        first.wait()
        assert answers(json.loads((tmp_path / "server.json").read_text())["url"], "/readyz")
    eventually(lambda: not running(tmp_path))


@pytest.mark.heavy
def test_ctrl_c_leaves_the_server_for_the_clean_up(tmp_path):
    with user(OPENER, tmp_path) as (opener, _):
        os.killpg(opener.pid, signal.SIGINT)
        assert (opener.stdout.read(), opener.wait()) == ("[]\n", 0)
    assert running(tmp_path) == []


@pytest.mark.heavy
def test_serve_can_be_attached_to_and_ends_on_sigterm(tmp_path):
    with user(SERVE, tmp_path) as (process, url):
        with embedded_server(tmp_path) as address:
            assert address == (url, "chosen-key")
        assert files_that_hold("chosen-key", tmp_path) == []
        with pytest.raises(RollyardError, match=f"in use by the server at {url}"):
            serve(tmp_path, "127.0.0.1", 0, None, None, print)
        process.terminate()
        assert process.wait() == 0
    assert running(tmp_path) == []


@pytest.mark.heavy
def test_the_death_of_redis_ends_a_call_and_a_new_opening_with_its_log(tmp_path):
    shown = r"(?s)the embedded Redis stopped\. Its log, .*redis\.log, ends:\n.*eady to accept connections"
    with RolloutStore.open(tmp_path) as store:
        with embedded_redis(tmp_path) as url, redis.from_url(url) as client:
            os.kill(client.info()["process_id"], signal.SIGKILL)
        with pytest.raises(RollyardError, match=shown):
            store.list_jobs()
        with pytest.raises(RollyardError, match=shown):
            RolloutStore.open(tmp_path)
    assert running(tmp_path) == []


def test_failed_starts_give_their_cause_and_leave_nothing(tmp_path, monkeypatch):
    with pytest.raises(RollyardError, match="set ROLLYARD_ADMIN_KEY"):
        serve(tmp_path, "0.0.0.0", 0, None, None, print)
    with listen() as taken, pytest.raises(RollyardError, match="already in use"):
        serve(tmp_path, "127.0.0.1", taken.getsockname()[1], None, None, print)
    (tmp_path / "file").touch()
    with pytest.raises(RollyardError, match="as a data directory"), embedded_server(tmp_path / "file"):
        pass
    monkeypatch.setenv("ROLLYARD_LEASE_SECONDS", "soon")
    with pytest.raises(RollyardError, match=r"(?i)server did not start.*\n.*lease_seconds"), embedded_server(tmp_path):
        pass
    assert running(tmp_path) == []
