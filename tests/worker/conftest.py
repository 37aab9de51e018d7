"""The worker's zipapp, against a scripted server that holds it to the protocol's schemas."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollyard.schemas.runner import Heartbeat, Lease, LeaseRequest, Reports
from rollyard.worker.bundle import build_zipapp
from tests.support.processes import eventually


class ScriptedServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.changed = threading.Condition()
        self.queue, self.held, self.reports = [], {}, {}
        self.added = self.beats = self.connections = self.turned_away = 0
        self.finished = False
        self.outage = None  # a status, or "hang up"

    def add(self, command, **fields):
        with self.changed:
            self.added += 1
            lease = {"id": f"attempt-{self.added}", "rollout_id": "r", "task_id": "0", "sample": 2, "split": "train"}
            lease |= {"stage": "agent", "attempt": 1, "image": None, "env": {}, "input": "{}", "timeout_seconds": 600}
            lease |= {"token": "token", "model": None, "model_key": None}
            lease["command"] = ["sh", "-c", command] if isinstance(command, str) else command
            self.queue.append(Lease(**lease | fields).model_dump())
            self.held[lease["id"]] = 0
            self.changed.notify_all()
        return lease["id"]

    def report(self, attempt):
        return eventually(lambda: self.reports.get(attempt))

    def answer(self, route, body):
        with self.changed:
            if route == "leases":
                request = LeaseRequest.model_validate_json(body)
                self.changed.wait_for(lambda: self.queue, min(0.1, request.wait_seconds))
                leases, self.queue = self.queue[: request.limit], self.queue[request.limit :]
                return {"leases": leases, "heartbeat_seconds": 0.1, "job_finished": self.finished}
            if route == "heartbeats":
                self.beats += 1
                ids = Heartbeat.model_validate_json(body).ids
                return {"held_seconds": {name: self.held[name] for name in ids if name in self.held}}
            self.reports |= {report.id: report for report in Reports.model_validate_json(body).reports}
            return {"refused": []}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        assert self.headers["authorization"] == "Bearer worker-key"
        if status := self.server.outage:
            self.server.turned_away += 1
            reply = {"error": {"code": "internal", "message": "scripted refusal"}}
        else:
            reply = self.server.answer(self.path.removeprefix("/v1/jobs/job/"), body)
        if status == "hang up":
            self.close_connection = True
            return
        content = json.dumps(reply).encode()
        self.send_response(status or 200)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def python(request):
    if getattr(request, "param", None) != "3.9":
        return sys.executable
    if named := os.environ.get("ROLLYARD_TEST_PYTHON39"):
        assert subprocess.check_output([named, "-V"]).startswith(b"Python 3.9."), f"{named} is not Python 3.9"
        return named
    found = shutil.which("python3.9")
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip("no Python 3.9: set ROLLYARD_TEST_PYTHON39, or put python3.9 on PATH")
    return found


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def launcher():
    return []


@pytest.fixture
def arguments():
    """Python's. With -S it has no site-packages, as in an image that has nothing of ours."""
    return ["-S", "worker.pyz"]


@pytest.fixture
def worker(scripted, python, settings, launcher, arguments, tmp_path):
    (tmp_path / "worker.pyz").write_bytes(build_zipapp())
    (tmp_path / "scratch").mkdir()
    env = {
        "PATH": os.environ["PATH"],
        "LC_ALL": "C",
        "http_proxy": "http://127.0.0.1:0",
        "ROLLYARD_URL": scripted.url,
        "ROLLYARD_JOB_ID": "job",
        "ROLLYARD_WORKER_KEY": "worker-key",
        "ROLLYARD_SCRATCH": str(tmp_path / "scratch"),
    } | {f"ROLLYARD_WORKER_{name}": value for name, value in settings.items()}
    command = [*launcher, python, *arguments]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        yield process
        scripted.outage = None
        process.terminate()
