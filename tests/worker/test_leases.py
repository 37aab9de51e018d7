"""How the worker follows the server."""

import json
import threading

import pytest

from rollyard.worker.api import JobApi
from rollyard.worker.loop import LeaseLoop
from tests.support.processes import eventually, is_alive, pids_in

SLEEPER = "echo $$ >> pids; exec sleep 600"


def test_many_attempts_share_three_connections_and_the_job_ends_the_worker(scripted, worker):
    attempts = [scripted.add(["true"]) for _ in range(300)]
    assert {scripted.report(attempt).exit_code for attempt in attempts} == {0}
    scripted.finished = True
    assert worker.wait() == 0
    assert scripted.connections <= 3


@pytest.mark.parametrize("outage", [503, "hang up"])
def test_an_outage_costs_nothing(scripted, worker, tmp_path, outage):
    ending = scripted.add("echo $$ >> pids; until [ -e go ]; do sleep 0.02; done; echo done")
    lasting = scripted.add(SLEEPER)
    pids = pids_in(tmp_path / "pids", 2)
    scripted.outage = outage
    (tmp_path / "go").touch()
    eventually(lambda: scripted.turned_away > 12 and sum(map(is_alive, pids)) == 1)
    scripted.outage = None
    assert scripted.report(ending).log == "done\n"
    assert scripted.report(scripted.add(["true"])).exit_code == 0
    assert lasting not in scripted.reports
    assert sum(map(is_alive, pids)) == 1


def test_heartbeats_decide_when_an_attempt_stops(scripted, worker, tmp_path):
    with scripted.changed:
        held, dropped = scripted.add(SLEEPER, timeout_seconds=0), scripted.add(SLEEPER)
        scripted.held[held] = 600
    pids = pids_in(tmp_path / "pids", 2)
    eventually(lambda: scripted.beats > 3)
    assert all(map(is_alive, pids))
    del scripted.held[dropped]
    scripted.report(dropped)
    assert sum(map(is_alive, pids)) == 1
    scripted.held[held] = 0
    assert scripted.report(held).ending == "timeout"


def test_sigterm_releases_attempts(scripted, worker, tmp_path):
    attempt = scripted.add(SLEEPER)
    [pid] = pids_in(tmp_path / "pids")
    worker.terminate()
    worker.wait()
    assert scripted.reports[attempt].ending == "released"
    assert not is_alive(pid)


def test_a_refusal_ends_the_worker(scripted, worker, tmp_path):
    scripted.add(SLEEPER)
    [pid] = pids_in(tmp_path / "pids")
    scripted.outage = 401
    assert (worker.stderr.read(), worker.wait()) == ("the server answered 401: scripted refusal\n", 1)
    assert not is_alive(pid)


def test_slots_bound_any_executor(scripted):
    running = {}

    class Manual:
        def start(self, lease, done):
            running[lease["id"]] = done

        def stop(self, attempt_id):
            running.pop(attempt_id)({"id": attempt_id})

        def held_seconds(self, attempt_id):
            return 0

    first, second, third, fourth = (scripted.add(["unused"]) for _ in range(4))
    loop = LeaseLoop(JobApi(scripted.url, "job", "worker-key"), Manual(), slots=2)
    thread = threading.Thread(target=loop.run, daemon=True)
    thread.start()
    eventually(lambda: scripted.beats)
    assert set(running) == {first, second}
    running.pop(first)({"id": first, "exit_code": 0})
    eventually(lambda: third in running)
    loop.stop()
    thread.join()
    endings = {name: report.ending for name, report in scripted.reports.items()}
    assert endings == {first: "exited", second: "released", third: "released"}
    assert [lease["id"] for lease in scripted.queue] == [fourth]


@pytest.mark.parametrize("settings", [{"SLOTS": "2", "MAX_ATTEMPTS": "3"}])
def test_a_worker_takes_its_share_and_ends(scripted, worker, tmp_path):
    attempts = [scripted.add("echo $$ >> pids; until [ -e go ]; do sleep 0.02; done") for _ in range(5)]
    pids_in(tmp_path / "pids", 2)
    eventually(lambda: scripted.beats > 1)
    assert len(scripted.queue) == 3
    (tmp_path / "go").touch()
    assert worker.wait() == 0
    assert {name: report.exit_code for name, report in scripted.reports.items()} == dict.fromkeys(attempts[:3], 0)
    assert len(scripted.queue) == 2


@pytest.mark.parametrize("settings", [{"DRAIN_SECONDS": "3"}])
def test_sigterm_drains(scripted, worker, tmp_path):
    short, long = scripted.add("echo $$ >> pids; until [ -e go ]; do sleep 0.02; done"), scripted.add(SLEEPER)
    pids_in(tmp_path / "pids", 2)
    worker.terminate()
    beats = scripted.beats
    eventually(lambda: scripted.beats > beats + 3)
    late = scripted.add(["true"])
    (tmp_path / "go").touch()
    assert worker.wait() == 0
    assert {name: report.ending for name, report in scripted.reports.items()} == {short: "exited", long: "released"}
    assert [lease["id"] for lease in scripted.queue] == [late]


@pytest.mark.parametrize("settings", [{"SLOTS": "many"}])
def test_a_bad_setting_is_named(worker):
    assert worker.stderr.read() == "ROLLYARD_WORKER_SLOTS must be a whole number, at least 1, not 'many'\n"
    assert worker.wait() == 1


def test_a_stopped_worker_hangs_up_on_its_poll_and_releases_what_that_was_given(scripted):
    attempt = scripted.add(["unused"])
    answer, polls, over = scripted.answer, [], threading.Event()

    def reply_only_to_a_repeat(route, body):
        if route != "leases":
            return answer(route, body)
        polls.append(json.loads(body))
        if len(polls) == 1:
            over.wait()
        return {"leases": scripted.queue, "heartbeat_seconds": 1, "job_finished": False}

    scripted.answer = reply_only_to_a_repeat
    others = threading.enumerate()
    loop = LeaseLoop(JobApi(scripted.url, "job", "worker-key"), executor=None)
    thread = threading.Thread(target=loop.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: polls)
        loop.stop()
        thread.join()
        assert "_lease" not in [each.name for each in threading.enumerate() if each not in others]
    finally:
        over.set()
    assert polls[1:] == [{"id": polls[0]["id"], "limit": 0}]
    assert scripted.reports[attempt].ending == "released"
