"""Real Redis and server processes that a test can kill and start again at the same address."""

import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from itertools import combinations

import redis
from redis.crc import key_slot

from rollyard.local.redis import _find_binary
from tests.support.processes import eventually, is_alive

ADMIN_KEY = "test-admin-key"
# Below those that the kernel hands out, so that no socket takes one before its server has started.
_PORTS = range(20_000, 29_000)
_unused_ports = random.SystemRandom().sample(_PORTS, len(_PORTS))
# A lock on byte N claims port N until this process exits, since another could take it while its server is not running.
_claims = os.open(f"{tempfile.gettempdir()}/rollyard-test-ports-{os.getuid()}", os.O_WRONLY | os.O_CREAT, 0o600)


def free_port():
    while True:
        port = _unused_ports.pop()
        with suppress(OSError):
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
            return port


class Restartable:
    process = None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class RedisProcess(Restartable):
    """$ROLLYARD_TEST_REDIS names another server program to test against."""

    def __init__(self, folder, *flags):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        binary = shutil.which(os.environ.get("ROLLYARD_TEST_REDIS") or _find_binary())
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self._command = [binary, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, *durable, *flags]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self._loaded)

    def _loaded(self):
        with suppress(redis.RedisError):
            return self.client.dbsize() >= 0


class RedisClusterProcesses(Restartable):
    """Three nodes that share the slots equally, with no replicas. `url` is the first one's."""

    def __init__(self, folder, *flags):
        self.nodes, self._bus_ports, self.client = [], [free_port() for _ in range(3)], None
        for port in self._bus_ports:
            (own := folder / f"node-{port}").mkdir()
            cluster = ["--cluster-enabled", "yes", "--cluster-port", str(port), "--cluster-require-full-coverage", "no"]
            self.nodes.append(RedisProcess(own, *cluster, *flags))
        self.url = self.nodes[0].url

    def start(self):
        try:
            for node in self.nodes:
                node.start()
            if not self.client:
                self._join()
            eventually(lambda: all(map(self._serves, self.nodes)))
        except BaseException:
            self.kill()
            raise
        self.client = self.client or _EveryNode.from_url(self.url)

    def kill(self):
        for node in self.nodes:
            node.kill()

    def job_id_on(self, index):
        """A new id, of a job that would be kept on that node."""
        while True:
            job_id = str(uuid.uuid4())
            if 16384 * index // 3 <= key_slot(job_id.encode()) < 16384 * (index + 1) // 3:
                return job_id

    def _join(self):
        for i, node in enumerate(self.nodes):
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", 16384 * i // 3, 16384 * (i + 1) // 3 - 1)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", i + 1)
        for (node, _), (other, bus_port) in combinations(zip(self.nodes, self._bus_ports, strict=True), 2):
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)

    @staticmethod
    def _serves(node):
        info = node.client.execute_command("CLUSTER INFO")
        return (info["cluster_state"], info["cluster_slots_ok"]) == ("ok", "16384")


class _EveryNode(redis.RedisCluster):
    def keys(self, pattern="*"):
        return super().keys(pattern, target_nodes=self.PRIMARIES)

    def config_set(self, name, value):
        return super().config_set(name, value, target_nodes=self.PRIMARIES)


def chosen_redis(folder, *flags):
    """One node, or a Redis Cluster if $ROLLYARD_TEST_REDIS_CLUSTER is set."""
    return (RedisClusterProcesses if os.environ.get("ROLLYARD_TEST_REDIS_CLUSTER") else RedisProcess)(folder, *flags)


class ServerProcess(Restartable):
    def __init__(self, redis_url, log, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        self.command = [sys.executable, "-m", "rollyard.server"]
        settings = {"port": self.port, "redis_url": redis_url, "admin_key": ADMIN_KEY} | settings
        self.env = os.environ | {f"ROLLYARD_{name.upper()}": str(value) for name, value in settings.items()}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stderr=log)
        eventually(self._ready, seconds=90)

    def workers(self):
        """The ids of its processes, if it has several."""
        if "ROLLYARD_WORKERS" not in self.env or not self.process or self.process.poll() is not None:
            return []
        return list(
            map(int, subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True).stdout.split())
        )

    def send(self, number):
        """To its workers too, as a fault of their machine would."""
        workers = self.workers()
        self.process.send_signal(number)
        for pid in workers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return workers

    def kill(self):
        if self.process:
            workers = self.send(signal.SIGKILL)
            self.process.wait()
            eventually(lambda: not any(map(is_alive, workers)))

    def takes_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        """It gets a moment to say that it is leaving: attempts that run just after a replica has died are lost."""
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        self.kill()

    def __exit__(self, *_):
        self.stop()

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/readyz", timeout=5):
            return True


@contextmanager
def serving(command, folder, environment=None):
    """Runs a model server on a free port, and gives its base URL."""
    port, log = free_port(), folder / "log"
    url = f"http://127.0.0.1:{port}/v1"

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(OSError), urllib.request.urlopen(f"{url}/models", timeout=5):
            return True

    with log.open("w") as out:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | (environment or {}))
    try:
        eventually(ready, seconds=150)
        yield url
    finally:
        process.kill()
        process.wait()
