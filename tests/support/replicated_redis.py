"""Three nodes on loopback, each a Redis and a Sentinel, started by the chart's own scripts."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rollyard.local.redis import _find_binary
from tests.support.processes import eventually
from tests.support.servers import Restartable, free_port

SCRIPTS = Path(__file__).parents[2] / "charts/rollyard/files"
HOSTS = ["127.0.0.11", "127.0.0.12", "127.0.0.13"]
PASSWORD = 'a "pass" $word\\'


class Node:
    process = sentinel_process = None

    def __init__(self, folder, host, env):
        self.folder, self.host = folder, host
        self._env = env | {"OWN_HOST": host, "LOCAL_HOST": host}
        options = {"password": PASSWORD, "socket_timeout": 2, "protocol": 2, "retry": Retry(NoBackoff(), 1)}
        self.client = redis.Redis(host, int(env["REDIS_PORT"]), **options)
        self.sentinel = redis.Redis(host, int(env["SENTINEL_PORT"]), **options)
        folder.mkdir()

    def start(self):
        """Does not wait, since a node may itself be waiting for the others."""
        self.sentinel_process = self._run("start-sentinel.sh")
        self.process = self._run("find-primary.sh", "start-redis.sh")

    def kill(self):
        for process in (self.process, self.sentinel_process):
            if process and process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def wipe(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def _run(self, *names):
        script = "\n".join((SCRIPTS / name).read_text() for name in names)
        with self.folder.with_suffix(".log").open("a") as log:
            command = ["sh", "-c", script, "sh", "--bind", self.host]
            return subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=log, stderr=log, process_group=0)


class ReplicatedRedis(Restartable):
    """Give a server `url` and `settings`. $ROLLYARD_TEST_REDIS_CLI names redis-cli, if it is not on PATH."""

    url = "redis://rollyard"

    def __init__(self, folder, down_after_ms=2000):
        if not (cli := shutil.which(os.environ.get("ROLLYARD_TEST_REDIS_CLI", "redis-cli"))):
            pytest.skip("the chart's scripts need redis-cli: put it on PATH, or set ROLLYARD_TEST_REDIS_CLI")
        server = shutil.which(os.environ.get("ROLLYARD_TEST_REDIS") or _find_binary())
        (programs := folder / "bin").mkdir(parents=True)
        for name, program in {"redis-cli": cli, "redis-server": server, "redis-check-rdb": server}.items():
            (programs / name).symlink_to(program)
        sentinel_port = free_port()
        env = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOSTS": " ".join(HOSTS),
            "REDIS_PORT": str(free_port()),
            "SENTINEL_PORT": str(sentinel_port),
            "REDISCLI_AUTH": PASSWORD,
            "MAX_MEMORY_BYTES": "0",
            "DOWN_AFTER_MS": str(down_after_ms),
        }
        self.nodes = [Node(folder / f"node-{i}", host, env) for i, host in enumerate(HOSTS)]
        self.sentinels = [(host, sentinel_port) for host in HOSTS]
        self.settings = {
            "redis_sentinels": ",".join(f"{host}:{sentinel_port}" for host in HOSTS),
            "redis_sentinel_password": PASSWORD,
            "redis_password": PASSWORD,
        }

    def start(self):
        try:
            for node in self.nodes:
                node.start()
            self.wait_until_whole()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        for node in self.nodes:
            node.kill()

    @property
    def client(self):
        return self.primary().client

    def primary(self):
        """According to the Sentinel that is most up to date."""
        _, host = max(eventually(self._states))
        return self.nodes[HOSTS.index(host)]

    def replicas(self):
        primary = self.primary()
        return [node for node in self.nodes if node is not primary]

    def fail_over(self):
        old = self.primary()

        def asked():
            with suppress(redis.ResponseError):
                return old.sentinel.execute_command("SENTINEL", "FAILOVER", "rollyard")

        eventually(asked)
        eventually(lambda: self.primary() is not old)

    def wait_until_whole(self):
        """The Sentinels look more often meanwhile. Faults meet them at their usual pace."""

        def hurry_and_check():
            self._set_pace(info_ms=300, hello_ms=300)
            return self._is_whole()

        eventually(hurry_and_check, seconds=90)
        self._set_pace(info_ms=10_000, hello_ms=2000)

    def _set_pace(self, info_ms, hello_ms):
        for node in self.nodes:
            with suppress(redis.ConnectionError, redis.TimeoutError):
                node.sentinel.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", info_ms, "PUBLISH-PERIOD", hello_ms)

    def _states(self):
        states = []
        for node in self.nodes:
            with suppress(redis.RedisError):
                epoch = node.sentinel.sentinel_master("rollyard")["config-epoch"]
                host, _ = node.sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "rollyard")
                states.append((epoch, host.decode()))
        return states

    def _is_whole(self):
        with suppress(redis.RedisError):
            primary = self.primary()
            for node in self.nodes:
                state = node.sentinel.sentinel_master("rollyard")
                replicas = node.sentinel.sentinel_slaves("rollyard")
                fit = [each for each in replicas if (each["flags"], each["master-link-status"]) == ("slave", "ok")]
                if (state["ip"], state["flags"], state["num-other-sentinels"], len(fit)) != (
                    primary.host,
                    "master",
                    2,
                    2,
                ):
                    return False
                if not all(each["slave-priority"] for each in fit):
                    return False
            return primary.client.info("replication")["connected_slaves"] == 2
