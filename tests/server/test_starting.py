"""A server's port, between the server's start and its joining the others."""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from rollyard import RollyardError
from rollyard.local.network import LOOPBACK, bind, listen
from rollyard.store.redis import keys
from tests.chaos.proxy import Proxy
from tests.support.processes import eventually
from tests.support.servers import RedisProcess, ServerProcess
from tests.support.upstream import until

WAITS_FOR_EVER = "import rollyard.server.__main__ as server; server._JOINING_SECONDS = 1e6; server.main()"


@contextmanager
def waiting_for_redis(folder, workers):
    with bind(LOOPBACK, 0) as no_redis:
        server = ServerProcess(f"redis://{LOOPBACK}:{no_redis.getsockname()[1]}", folder / "log", workers=workers)
        with server.log.open("w") as log:
            server.process = subprocess.Popen([sys.executable, "-c", WAITS_FOR_EVER], env=server.env, stderr=log)
        try:
            eventually(lambda: "waiting_for_redis" in server.log.read_text(), seconds=90)
            yield server
        finally:
            server.kill()


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_that_waits_for_redis_keeps_its_port_and_stops_when_told(tmp_path, workers):
    with waiting_for_redis(tmp_path, workers) as server:
        assert not server.takes_connections()
        with pytest.raises(RollyardError, match="already in use"):
            bind(LOOPBACK, server.port)
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a socket is listening")
def test_the_replacement_of_a_worker_that_never_listened_also_waits_to_join(tmp_path):
    with waiting_for_redis(tmp_path, workers=2) as server:
        eventually(lambda: len(server.workers()) == 2)
        for pid in server.workers():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: "waiting_for_redis" in server.log.read_text().partition("worker_replaced")[2], seconds=90)
        assert not server.takes_connections()


@pytest.mark.heavy
async def test_a_server_counts_as_serving_only_once_it_has_nothing_left_to_do_but_listen(tmp_path):
    with RedisProcess(tmp_path) as redis:
        async with Proxy([redis.port], seed=0) as slow_redis:
            slow_redis.delay_seconds = 0.1
            server = ServerProcess(f"redis://{LOOPBACK}:{slow_redis.port}", tmp_path / "log")
            starting = asyncio.create_task(asyncio.to_thread(server.start))
            try:
                await until(lambda: redis.client.exists(keys.key(keys.REGISTRY_TAG, "lifespans")))
                assert redis.client.exists(keys.key(keys.REGISTRY_TAG, "duties"))
            finally:
                await starting
                server.kill()


def test_a_port_is_free_again_while_its_closed_connections_linger():
    with listen() as first, socket.create_connection(address := first.getsockname()):
        first.accept()[0].close()
    with listen(*address) as second:
        assert second.getsockname() == address


def test_a_host_without_ipv6_gets_a_message(monkeypatch):
    monkeypatch.setattr(socket, "socket", Mock(side_effect=OSError(errno.EAFNOSUPPORT, "not supported")))
    with pytest.raises(RollyardError, match=r"cannot listen on ::1 port 0: .*not supported"):
        bind("::1", 0)
