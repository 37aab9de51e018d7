"""Real Redis and server processes that a test can kill and start again at the same address."""

import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import redis

from rollyard.local.redis import _find_binary
from tests.support.processes import eventually

ADMIN_KEY = "test-admin-key"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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


class ServerProcess(Restartable):
    def __init__(self, redis_url, log, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        settings = {"port": self.port, "redis_url": redis_url, "admin_key": ADMIN_KEY} | settings
        self.env = os.environ | {f"ROLLYARD_{name.upper()}": str(value) for name, value in settings.items()}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen([sys.executable, "-m", "rollyard.server"], env=self.env, stderr=log)
        eventually(self._ready, seconds=90)

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/readyz", timeout=5):
            return True
