"""A server and its Redis on loopback, and their CPU time."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import redis

from benchmarks.harness import accepts, background, free_port, wait_until
from rollyard import AsyncRolloutStore
from rollyard.local.redis import _find_binary
from rollyard.schemas.errors import RollyardError

KEY = "benchmark"
_REDIS_SETTINGS = {
    "bind": "127.0.0.1",
    "save": "",
    "appendonly": "yes",
    "appendfsync": "always",
    "auto-aof-rewrite-min-size": "256mb",
    # Its entries would count as memory.
    "slowlog-log-slower-than": "-1",
    "latency-monitor-threshold": "1",
}


@dataclass
class Rig:
    url: str
    redis: Any
    pids: tuple[int, int]

    def cpu_seconds(self) -> list[float]:
        """The server's and Redis's."""
        return [cpu_seconds_of(pid) for pid in self.pids]

    def micros_each(self, before: list[float], count: int) -> list[str]:
        return [f"{(now - then) / count * 1e6:,.0f}" for now, then in zip(self.cpu_seconds(), before, strict=True)]

    def scripts_run(self) -> int:
        return int(self.redis.info("commandstats")["cmdstat_evalsha"]["calls"])

    def used_memory(self) -> int:
        return int(self.redis.info("memory")["used_memory"])


def cpu_seconds_of(pid: int) -> float:
    """User and system time, with that of children which have ended, such as a rewrite of Redis's log."""
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")


class RedisServer(NamedTuple):
    url: str
    pid: int


@contextmanager
def start(redis_program: str | None) -> Iterator[Rig]:
    with start_redis(redis_program) as store, start_server(store) as rig:
        yield rig


@contextmanager
def start_redis(program: str | None) -> Iterator[RedisServer]:
    port = free_port()
    settings = _REDIS_SETTINGS | {"port": str(port)}
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with (
        tempfile.TemporaryDirectory() as folder,
        background([program or _find_binary(), *flags, "--dir", folder], stdout=subprocess.DEVNULL) as store,
    ):
        _wait_for(store, port)
        yield RedisServer(f"redis://127.0.0.1:{port}", store.pid)


@contextmanager
def start_server(store: RedisServer, **settings: str) -> Iterator[Rig]:
    port = free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLYARD_")}
    env |= {"ROLLYARD_PORT": str(port), "ROLLYARD_REDIS_URL": store.url, "ROLLYARD_ADMIN_KEY": KEY}
    env["ROLLYARD_LOG_LEVEL"] = "error"
    with background([sys.executable, "-m", "rollyard.server"], env=env | settings) as server:
        _wait_for(server, port)
        yield Rig(f"http://127.0.0.1:{port}", redis.Redis.from_url(store.url), (server.pid, store.pid))


def _wait_for(process: subprocess.Popen[str], port: int) -> None:
    wait_until(lambda: process.poll() is not None or accepts("127.0.0.1", port), f"port {port}")
    expect(process.returncode, None, f"the exit code of {process.args!r}")


async def open_job(store: AsyncRolloutStore, name: str, parallelism: int, **config: int) -> str:
    spec = {"config": {"command": ["agent"], **config}, "tasks": {"keepOpen": True}, "parallelism": parallelism}
    return (await store.create_job(name, spec)).job_id


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise RollyardError(f"{what} is {found}, not {wanted}")
