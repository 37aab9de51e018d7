"""What only a Redis Cluster does. With $ROLLYARD_TEST_REDIS_CLUSTER set, the other tests run on one too."""

import asyncio
import signal
import uuid

import pytest
from redis.crc import key_slot

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, RedisFullError
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes
from tests.support.jobs import Driver
from tests.support.servers import ADMIN_KEY, RedisClusterProcesses, ServerProcess

PROBE = Script("jobs/probe_room", when_full=False)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisClusterProcesses(tmp_path_factory.mktemp("cluster")) as processes:
        yield processes


@pytest.fixture
async def link(cluster):
    link = Link(cluster.url, None)
    yield link
    await link.close()


def tag_on(index):
    """A job id whose slot is in the middle of a node's share."""
    ids = (str(uuid.UUID(int=n)) for n in range(10_000))
    return next(tag for tag in ids if key_slot(tag.encode()) // 1000 == (2, 8, 13)[index])


async def probe_all(link):
    results = await asyncio.gather(*(link.run(PROBE, tag_on(i)) for i in range(3)), return_exceptions=True)
    return [result if isinstance(result, Exception) else None for result in results]


async def test_a_node_that_is_full_stalled_or_dead_affects_only_its_own_keys(cluster, link):
    first = cluster.nodes[0]
    first.client.config_set("maxmemory", 1)
    full, *others = await probe_all(link)
    first.client.config_set("maxmemory", 0)
    assert (type(full), others) == (RedisFullError, [None, None])

    first.process.send_signal(signal.SIGSTOP)
    stalled = asyncio.create_task(link.run(PROBE, tag_on(0)))
    await asyncio.wait_for(asyncio.gather(*(link.run(PROBE, tag_on(i)) for i in (1, 2))), 10)
    assert not stalled.done()

    first.kill()
    with pytest.raises(RollyardError, match="Redis is not available"):
        await stalled
    away, *others = await probe_all(link)
    assert (away.code, others) == ("unavailable", [None, None])

    first.start()
    async with asyncio.timeout(30):
        while any(await probe_all(link)):
            await asyncio.sleep(0.1)


async def test_a_wake_from_any_node_arrives_even_after_the_subscription_is_cut(cluster, link):
    wakes = Wakes(link)
    woken = wakes.subscribe("job", "work")
    listening = asyncio.create_task(wakes.listen())
    for node in cluster.nodes:
        async with asyncio.timeout(30):
            while not woken.is_set():
                node.client.publish(keys.WAKE_CHANNEL, "job:work")
                await asyncio.sleep(0.05)
        assert sum(each.client.client_kill_filter(_type="pubsub") for each in cluster.nodes) == 1
        await asyncio.sleep(0.1)
        woken.clear()
    listening.cancel()


async def test_a_running_job_moves_to_another_node(cluster, link, tmp_path):
    with ServerProcess(cluster.url, tmp_path / "log") as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
            job = await Driver.start(store, samplesPerTask=2)
            lease = await job.next()
            slot = key_slot(job.id.encode())
            source = next(node for node in cluster.nodes if node.client.keys(f"*{job.id}*"))
            target = next(node for node in cluster.nodes if node is not source)
            source_id, target_id = (node.client.execute_command("CLUSTER MYID") for node in (source, target))
            target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
            source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
            names = source.client.execute_command("CLUSTER GETKEYSINSLOT", slot, 100)
            source.client.migrate("127.0.0.1", target.port, names, 0, 5000)

            # One key is served by way of ASK. Scripts name keys that do not exist yet, so they wait for the move.
            assert await link.call("HGET", keys.key(job.id, "job"), "name") == job.name.encode()
            writing = asyncio.create_task(job.post(lease, "steps", {"steps": [{"kind": "event", "name": "moving"}]}))
            leasing = asyncio.create_task(job.next())
            await asyncio.sleep(1)
            assert not leasing.done()
            for node in (target, *cluster.nodes):
                node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)

            assert await writing == (200, {"stored": True})
            for each in (lease, await leasing):
                await job.finish(each, {"reward": 1})
            found = [(each.state, each.attempt, len(each.steps)) for each in await job.rollouts()]
            assert found == [("succeeded", 1, 1), ("succeeded", 1, 0)]
            assert source.client.keys(f"*{job.id}*") == []
    assert "Traceback" not in server.log.read_text()
