"""The baselines: the same agent with no platform, as an Indexed Job or as processes in one pod."""

import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from benchmarks.harness import PATIENCE_SECONDS, background
from benchmarks.rollouts.cluster import AGENT, NODE_ADDRESS, Namespace, job_manifest
from benchmarks.rollouts.rewards import check_rewards
from rollyard.schemas.errors import RollyardError


class _Seconds(NamedTuple):
    to_last_reward: float
    to_last_pod: float


def indexed_job(namespace: Namespace, count: int, parallelism: int) -> float:
    """Seconds to run `count` agents, each in a pod."""
    return _time_job(namespace, AGENT, count, pods=count, parallelism=parallelism).to_last_pod


def processes(namespace: Namespace, count: int, parallelism: int, *, forked: bool = False) -> float:
    """Seconds to start one pod and run `count` agents in it. As with a warm pool, the pod's end is not timed."""
    command = ["python", "spawn.py", str(count), str(min(count, parallelism)), "fork" if forked else "spawn"]
    return _time_job(namespace, command, count, pods=1, parallelism=1).to_last_reward


def isolated_forks(namespace: Namespace, count: int, parallelism: int) -> float:
    """The same for forks that are kept apart as under Process, and whose rewards are synced to disk."""
    command = ["python", "isolate.py", str(count), str(parallelism)]
    return _time_job(namespace, command, count, pods=1, parallelism=1, durable=True).to_last_reward


def _time_job(
    namespace: Namespace, command: list[str], count: int, *, pods: int, parallelism: int, durable: bool = False
) -> _Seconds:
    with _sink(durable=durable) as (url, arrivals):
        spec = {"completionMode": "Indexed", "completions": pods, "parallelism": parallelism}
        started = time.monotonic()
        namespace.create(job_manifest("bare", command, {"SINK_URL": url}, **spec))
        ended = _last_success(namespace, pods)
    check_rewards("the bare Job", [(reward, reward) for _, reward in arrivals], count)
    namespace.clear_jobs()
    return _Seconds(max(at for at, _ in arrivals) - started, ended - started)


def _last_success(namespace: Namespace, pods: int) -> float:
    """Watches the pods themselves, since the Job's status lags them by up to a second."""
    watch = namespace.command(
        *("get", "pods", "--selector=batch.kubernetes.io/job-name=bare", "--watch"),
        f"--request-timeout={PATIENCE_SECONDS}s",
        '--output=jsonpath={.metadata.name} {.status.phase}{"\\n"}',
    )
    succeeded = set()
    with background(watch, stdout=subprocess.PIPE) as process:
        for line in process.stdout or ():
            name, phase = line.split()
            if phase == "Failed":
                raise RollyardError(f"pod {name} of the bare Job failed:\n{namespace.kubectl('logs', name)}")
            if phase == "Succeeded":
                succeeded.add(name)
            if len(succeeded) == pods:
                return time.monotonic()
    raise RollyardError(f"the watch on the bare Job ended with {len(succeeded)} of {pods} pods done")


@contextmanager
def _sink(*, durable: bool) -> Iterator[tuple[str, list[tuple[float, int]]]]:
    """A URL to post rewards to, and the list that they land in, each after its time of arrival."""
    arrivals: list[tuple[float, int]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if durable:
                os.write(journal.fileno(), b"%d\n" % body["reward"])
                os.fsync(journal.fileno())
            arrivals.append((time.monotonic(), body["reward"]))
            self.send_response_only(204)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with tempfile.TemporaryFile("ab") as journal, Server((NODE_ADDRESS, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{NODE_ADDRESS}:{server.server_port}", arrivals
        finally:
            server.shutdown()
