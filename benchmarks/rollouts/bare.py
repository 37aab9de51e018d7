"""The baselines: the same agent with no platform, as an Indexed Job or as processes in one pod."""

import json
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness import PATIENCE_SECONDS, background
from benchmarks.rollouts.cluster import AGENT, NODE_ADDRESS, Namespace, job_manifest
from benchmarks.rollouts.rewards import check_rewards
from rollyard.schemas.errors import RollyardError


def indexed_job(namespace: Namespace, count: int, parallelism: int) -> float:
    """Seconds to run `count` agents, each in a pod."""
    return _time_job(namespace, AGENT, count, pods=count, parallelism=parallelism)


def processes(namespace: Namespace, count: int, parallelism: int) -> float:
    """Seconds to start one pod and run `count` agents in it."""
    command = ["python", "spawn.py", str(count), str(min(count, parallelism))]
    return _time_job(namespace, command, count, pods=1, parallelism=1)


def _time_job(namespace: Namespace, command: list[str], count: int, *, pods: int, parallelism: int) -> float:
    with _sink() as (url, rewards):
        spec = {"completionMode": "Indexed", "completions": pods, "parallelism": parallelism}
        started = time.monotonic()
        namespace.create(job_manifest("bare", command, {"SINK_URL": url}, **spec))
        seconds = _last_success(namespace, pods) - started
    check_rewards("the bare Job", [(reward, reward) for reward in rewards], count)
    namespace.clear_jobs()
    return seconds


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
def _sink() -> Iterator[tuple[str, list[int]]]:
    """A URL to post rewards to, and the list that they land in."""
    rewards: list[int] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            rewards.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["reward"])
            self.send_response_only(204)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server((NODE_ADDRESS, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{NODE_ADDRESS}:{server.server_port}", rewards
        finally:
            server.shutdown()
