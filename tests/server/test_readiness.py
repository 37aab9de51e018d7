"""/readyz, for a server that cannot write to Redis."""

import pytest
from pydantic import ValidationError

from rollyard.server.settings import Settings
from tests.support.jobs import http
from tests.support.servers import RedisProcess, ServerProcess


async def statuses(server):
    paths = ("/healthz", "/readyz", "/readyz?last_resort=true")
    return [(await http("GET", server.url + path, "no key"))[0] for path in paths]


@pytest.mark.heavy
@pytest.mark.long
async def test_a_server_that_cannot_write_is_not_ready_but_is_kept_as_the_last_resort(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with RedisProcess(tmp_path / "a") as redis, RedisProcess(tmp_path / "b") as peers_redis:
        server = ServerProcess(redis.url, tmp_path / "log", peers_host="127.0.0.21")
        peer = ServerProcess(peers_redis.url, tmp_path / "peer.log", host="127.0.0.21", port=server.port)
        peer.url = f"http://127.0.0.21:{server.port}"
        with server, peer:
            redis.client.config_set("maxmemory", 1)
            assert await statuses(server) == [200, 200, 200]
            redis.client.config_set("maxmemory", 0)

            redis.client.replicaof("127.0.0.1", redis.port)
            assert await statuses(server) == [200, 503, 503]
            peers_redis.kill()
            assert await statuses(server) == [200, 503, 200]
            redis.client.replicaof("NO", "ONE")
            assert await statuses(server) == [200, 200, 200]


def test_sentinels_are_given_as_addresses_and_turn_on_the_wait_for_a_replica():
    replication = Settings(redis_url="redis://name", redis_sentinels="a:1, [::1]:2").replication()
    assert (replication.sentinels, replication.min_replicas) == ([("a", 1), ("::1", 2)], 1)
    for addresses in ("a", "a:1,", "a:b"):
        with pytest.raises(ValidationError, match="redis_sentinels"):
            Settings(redis_url="redis://name", redis_sentinels=addresses)
