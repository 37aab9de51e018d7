"""A Redis whose primary changes: behind one address, or under Sentinel as the chart runs it."""

import asyncio
import itertools
import signal
import time
from contextlib import asynccontextmanager, suppress

import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, with_retries
from rollyard.store.redis.primary import Replication
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes
from tests.support.jobs import Driver, http
from tests.support.processes import eventually
from tests.support.replicated_redis import PASSWORD, ReplicatedRedis
from tests.support.servers import ADMIN_KEY, RedisClusterProcesses, RedisProcess, ServerProcess, free_port
from tests.support.upstream import HELLO, ScriptedModel, until


@asynccontextmanager
async def linked(*arguments):
    link = Link(*arguments)
    try:
        yield link
    finally:
        await link.close()


@asynccontextmanager
async def address_of(nodes):
    """One address for the first of `nodes`. Like a Service or a DNS name, it leaves open connections as they are."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        node_reader, node_writer = await asyncio.open_connection("127.0.0.1", nodes[0].port)
        await asyncio.gather(copy(reader, node_writer), copy(node_reader, writer))

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    yield f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


@pytest.fixture
def pair(tmp_path):
    """A primary and its replica."""
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        RedisProcess(tmp_path / "a", "--repl-diskless-sync-delay", "0") as primary,
        RedisProcess(tmp_path / "b", "--replicaof", "127.0.0.1", str(primary.port)) as replica,
    ):
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        yield [primary, replica]


async def hears(node, woken):
    woken.clear()
    async with asyncio.timeout(30):
        while not woken.is_set():
            node.client.publish(keys.WAKE_CHANNEL, "job:work")
            await asyncio.sleep(0.05)


async def test_writes_and_wakes_follow_a_planned_failover_behind_one_address(pair):
    old, new = pair
    async with address_of(pair) as url, linked(url, None) as link:
        wakes = Wakes(link)
        woken, listening = wakes.subscribe("job", "work"), asyncio.create_task(wakes.listen())
        await link.call("SET", "before", 1)
        await link.check_writes()
        await hears(old, woken)
        # A primary may begin to stream only a second after the link is up.
        await until(lambda: new.client.exists("before"))

        new.client.replicaof("NO", "ONE")
        # Of a port that is not the new primary's, so that it passes on none of that one's messages.
        old.client.replicaof("127.0.0.1", old.port)
        with pytest.raises(RollyardError, match="not available"):
            await link.check_writes()
        with pytest.raises(RollyardError, match="leads to a replica"):
            await link.call("GET", "before")

        pair.reverse()
        await link.call("SET", "after", 1)
        await link.check_writes()
        assert new.client.mget("before", "after") == [b"1", b"1"]
        await hears(new, woken)
        listening.cancel()


async def test_no_reply_shows_what_the_replica_lacks(pair):
    primary, replica = pair
    replication = Replication(min_replicas=1)
    async with linked(primary.url, None, replication) as first, linked(primary.url, None, replication) as second:
        await asyncio.gather(first.call("PING"), second.call("PING"), second.call("PING", is_urgent=True))
        replica.process.send_signal(signal.SIGSTOP)
        write = asyncio.create_task(first.call("SADD", "done", "it"))
        await asyncio.to_thread(eventually, lambda: primary.client.exists("done"))
        repeat = asyncio.create_task(second.call("SADD", "done", "it"))
        read = asyncio.create_task(second.call("SCARD", "done", is_urgent=True))
        answered, _ = await asyncio.wait([write, repeat, read], timeout=0.6)
        assert not answered

        replica.process.send_signal(signal.SIGCONT)
        assert await asyncio.gather(write, repeat, read) == [1, 0, 1]
        primary.client.config_set("maxmemory", 1)
        await first.check_writes()


async def test_too_few_replicas_are_named_as_the_cause(pair, monkeypatch):
    monkeypatch.setattr("rollyard.store.redis.primary._REPLICAS_SECONDS", 0)
    pair[1].kill()
    async with linked(pair[0].url, None, Replication(min_replicas=2)) as link:
        with pytest.raises(RollyardError, match="0 of its replicas answer, and 2 must"):
            await link.call("SET", "key", 1)


@pytest.mark.heavy
@pytest.mark.long
async def test_an_agent_sees_no_reply_until_the_replica_has_its_step(pair, tmp_path):
    primary, replica = pair
    with ServerProcess(primary.url, tmp_path / "log", redis_min_replicas=1) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store, ScriptedModel().serving() as model:
            await model.register(store)
            job = await Driver.start(store, [{}], model={"name": model.name})
            lease, released = await job.next(expires=False), model.hold()
            url = f"{server.url}/v1/chat/completions"
            call = asyncio.create_task(http("POST", url, lease.model_key, {"messages": HELLO}))
            await until(lambda: model.requests)
            replica.process.send_signal(signal.SIGSTOP)
            released.set()
            answered, _ = await asyncio.wait([call], timeout=1)
            replica.process.send_signal(signal.SIGCONT)
            assert not answered
            assert (await call)[0] == 200
            assert replica.client.hget(keys.key(job.id, "job"), "model_calls") == b"1"


@pytest.mark.heavy
@pytest.mark.long
async def test_writes_follow_a_clusters_failovers(tmp_path):
    script = Script("redis/probe_write")
    flags = ["--repl-diskless-sync-delay", "0"]
    (tmp_path / "spare").mkdir()
    bus_port = free_port()
    with (
        RedisClusterProcesses(tmp_path, *flags) as cluster,
        RedisProcess(tmp_path / "spare", *flags, "--cluster-enabled", "yes", "--cluster-port", str(bus_port)) as spare,
    ):
        first = cluster.nodes[0]  # It has the slot of the tag "b".

        def promote(node, *how):
            node.client.execute_command("CLUSTER FAILOVER", *how)
            eventually(lambda: node.client.info("replication")["role"] == "master")

        def is_in_sync(node):
            return node.client.info("replication").get("master_link_status") == "up"

        for node in cluster.nodes:
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", spare.port, bus_port)
        eventually(lambda: spare.client.execute_command("CLUSTER INFO")["cluster_slots_ok"] == "16384")
        spare.client.execute_command("CLUSTER REPLICATE", first.client.execute_command("CLUSTER MYID"))
        eventually(lambda: is_in_sync(spare))
        for node in cluster.nodes:
            eventually(lambda node=node: "slave" in str(node.client.execute_command("CLUSTER NODES")))

        # The URL's own node is the one that dies.
        async with linked(spare.url, None) as link, asyncio.timeout(30):
            await link.call("SADD", "{b}", "before")
            promote(spare)
            await with_retries(link.run, script, "b")
            await with_retries(link.call, "SADD", "{b}", "planned")
            eventually(lambda: is_in_sync(first))
            assert spare.client.smembers("{b}") == {b"before", b"planned"}

            spare.kill()
            await link.check_writes()
            promote(first, "TAKEOVER")
            await with_retries(link.call, "SADD", "{b}", "unplanned")
            assert first.client.sismember("{b}", "unplanned")


@pytest.mark.heavy
@pytest.mark.long
async def test_nothing_acknowledged_is_lost_under_sentinel(tmp_path):
    acknowledged = set()

    async def write(link):
        for number in itertools.count():
            await with_retries(link.call, "SADD", "numbers", number)
            acknowledged.add(str(number).encode())
            await asyncio.sleep(0.005)

    def writes_go_on():
        count = len(acknowledged)
        eventually(lambda: len(acknowledged) > count + 20, seconds=90)
        assert set(acknowledged) <= redis.client.smembers("numbers")

    def cause_faults():
        writes_go_on()
        # Promoted behind the Sentinels' backs, as one is before they all know. The other replica still takes writes.
        promoted = redis.replicas()[0]
        time.sleep(1)  # For the link to hear of both replicas.
        promoted.client.replicaof("NO", "ONE")
        time.sleep(0.3)
        assert set(acknowledged) <= promoted.client.smembers("numbers")
        promoted.client.replicaof(redis.primary().host, promoted.client.config_get("port")["port"])
        redis.wait_until_whole()

        redis.fail_over()
        writes_go_on()
        redis.wait_until_whole()

        # Back without its data before any Sentinel has missed it.
        lost = redis.primary()
        lost.kill()
        lost.wipe()
        lost.start()
        writes_go_on()
        assert redis.primary() is not lost
        redis.wait_until_whole()

        # All at once, and the primary's disk too.
        lost, others = redis.primary(), redis.replicas()
        redis.kill()
        lost.wipe()
        for node in (lost, *others):
            node.start()
        writes_go_on()
        redis.wait_until_whole()
        redis.replicas()[0].kill()
        writes_go_on()

    with ReplicatedRedis(tmp_path) as redis:
        async with linked(redis.url, PASSWORD, Replication(redis.sentinels, PASSWORD, 1)) as link:
            writing = asyncio.create_task(write(link))
            try:
                await asyncio.to_thread(cause_faults)
            finally:
                writing.cancel()
