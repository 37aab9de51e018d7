"""Each fault breaks one part of a `Rig`, and returns once that part is back."""

import asyncio
import os
import random
import shutil
import signal
import time

from tests.chaos.checker import Violation
from tests.chaos.rig import LEASE_SECONDS
from tests.chaos.topologies import BUSY_NODE
from tests.support.upstream import until

_PAST_A_LEASE = 1.4 * LEASE_SECONDS


async def kill_a_server(rig, dice):
    server = dice.choice(rig.servers)
    server.kill()
    await asyncio.to_thread(server.start)


async def kill_one_of_a_servers_processes(rig, dice):
    server = rig.servers[-1]
    before = server.workers()
    victim = dice.choice(before)
    os.kill(victim, signal.SIGKILL)
    await until(lambda: len(set(server.workers()) - {victim}) == len(before))


async def kill_every_server_past_a_lease(rig, _):
    for server in rig.servers:
        server.kill()
    await asyncio.sleep(LEASE_SECONDS)
    await asyncio.gather(*(asyncio.to_thread(server.start) for server in rig.servers))


async def stall_a_server_past_a_lease(rig, dice):
    server = dice.choice(rig.servers)
    server.send(signal.SIGSTOP)
    try:
        await asyncio.sleep(_PAST_A_LEASE)
    finally:
        server.send(signal.SIGCONT)


async def stall_redis(rig, dice):
    process = rig.redis.primary.process
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(dice.uniform(1.5, 3))
    finally:
        process.send_signal(signal.SIGCONT)


async def kill_redis(rig, dice):
    rig.redis.primary.kill()
    await asyncio.sleep(dice.uniform(0, 1.5))
    await asyncio.to_thread(rig.redis.primary.start)


async def fail_over_behind_one_address(rig, _):
    """The old primary keeps its connections, and answers their writes with READONLY."""
    old, new = rig.redis.primary, await rig.redis.start_another()
    folder = old.client.config_get("dir")["dir"]
    new.client.replicaof("127.0.0.1", old.port)
    await until(lambda: _has_a_durable_copy(new.client.info()))
    await until(lambda: old.client.info("replication")["slave0"]["state"] == "online")
    old.client.execute_command("FAILOVER")
    await until(lambda: old.client.info("replication").get("master_link_status") == "up")
    rig.redis.primary, rig.redis.proxy.ports = new, [new.port]
    await _expect_progress(rig, "after a planned failover")
    old.kill()
    shutil.rmtree(folder)


def _has_a_durable_copy(info):
    is_rewriting = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
    return info["master_link_status"] == "up" and not is_rewriting


async def fail_over_by_sentinel(rig, _):
    await asyncio.to_thread(rig.redis.group.fail_over)
    await asyncio.to_thread(rig.redis.group.wait_until_whole)
    await _expect_progress(rig, "after Sentinel's planned failover")


async def lose_the_primary_and_its_disk(rig, dice):
    """Its last writes reach no replica. On loopback they always would, so the replicas are kept from taking them."""
    group = rig.redis.group
    primary, replicas = group.primary(), group.replicas()
    for replica in replicas:
        replica.client.client_pause(60_000, all=False)
    await asyncio.sleep(dice.uniform(0.5, 1))
    primary.kill()
    primary.wipe()
    for replica in replicas:
        replica.client.client_kill_filter(_type="master")
        replica.client.client_unpause()
    # Half of the time the empty node is back before the Sentinels have missed it.
    if dice.random() < 0.5:
        await _expect_progress(rig, "without the primary")
    primary.start()
    await asyncio.to_thread(group.wait_until_whole)


async def kill_a_cluster_node(rig, _):
    node = rig.redis.nodes[BUSY_NODE]
    node.kill()
    await _expect_progress(rig, "while another job's node was dead")
    await asyncio.to_thread(node.start)


async def freeze_a_cluster_node(rig, _):
    process = rig.redis.nodes[BUSY_NODE].process
    process.send_signal(signal.SIGSTOP)
    try:
        await _expect_progress(rig, "while another job's node was frozen")
    finally:
        process.send_signal(signal.SIGCONT)


async def break_an_engine(rig, dice):
    engine = dice.choice(rig.engines)
    enough = engine.errors + dice.randint(3, 12)
    engine.is_broken = True
    ends_at = time.monotonic() + 3
    await _expect_progress(rig, "with one engine broken", lambda: engine.errors >= enough or time.monotonic() > ends_at)
    engine.is_broken = False
    answered = engine.agents_answered
    await _expect_progress(rig, "on an engine that had healed", lambda: engine.agents_answered > answered)


async def _expect_progress(rig, when, condition=lambda: True):
    if not await rig.witness.work_until(condition):
        rig.violations.append(Violation("progress", f"a job's rollouts did not run {when}"))


async def kill_workers(rig, dice):
    for worker in dice.sample(rig.workers, 2):
        await worker.send(signal.SIGKILL)


async def stall_workers_past_a_lease(rig, dice):
    workers = dice.sample(rig.workers, 2)
    try:
        for worker in workers:
            await worker.send(signal.SIGSTOP)
        await asyncio.sleep(_PAST_A_LEASE)
    finally:
        for worker in workers:
            await worker.send(signal.SIGCONT)


async def kill_a_sandbox(rig, _):
    async with rig.holding_a_sandbox() as sandbox_id:
        rig.provider.kill(sandbox_id)
        rig.killed_sandboxes.add(sandbox_id)


async def kill_sandboxes_owners(rig, _):
    """One of each kind: an attempt's worker, and a client."""
    async with rig.holding_a_sandbox():
        client = await rig.start_client()
        client.kill()
        await asyncio.gather(client.wait(), *(worker.send(signal.SIGKILL) for worker in rig.sandbox_owners))


async def drop_server_replies(rig, dice):
    await _drop(rig.front, dice)


async def drop_redis_replies(rig, dice):
    await _drop(rig.redis.proxy, dice)


async def _drop(proxy, dice):
    proxy.dropping = dice.uniform(0.1, 0.6)
    await asyncio.sleep(dice.uniform(1, 2.5))
    proxy.dropping = 0


PART_BROKEN_BY = {
    kill_a_server: "servers",
    kill_one_of_a_servers_processes: "servers",
    kill_every_server_past_a_lease: "servers",
    stall_a_server_past_a_lease: "servers",
    stall_redis: "redis",
    kill_redis: "redis",
    kill_workers: "workers",
    stall_workers_past_a_lease: "workers",
    kill_a_sandbox: "workers",
    kill_sandboxes_owners: "workers",
    drop_server_replies: "front",
    drop_redis_replies: "back",
    fail_over_behind_one_address: "redis",
    fail_over_by_sentinel: "redis",
    lose_the_primary_and_its_disk: "redis",
    kill_a_cluster_node: "redis",
    freeze_a_cluster_node: "redis",
    break_an_engine: "engines",
}
ONLY_ON = {
    "single": [stall_redis, kill_redis, drop_redis_replies, fail_over_behind_one_address],
    "sentinel": [fail_over_by_sentinel, lose_the_primary_and_its_disk],
    "cluster": [kill_a_cluster_node, freeze_a_cluster_node],
}
NEED_A_WITNESS = (fail_over_behind_one_address, *ONLY_ON["sentinel"], *ONLY_ON["cluster"], break_an_engine)
FEED_THEIR_OWN = (kill_a_sandbox, kill_sandboxes_owners)
"""These add the task whose sandbox they hit."""


def kinds_for(topology):
    others = {fault for name, faults in ONLY_ON.items() if name != topology for fault in faults}
    return [fault for fault in PART_BROKEN_BY if fault not in others]


def plan(kinds, count, seed):
    """Every kind in a shuffled order, again and again, each with dice of its own."""
    dice, faults = random.Random(seed), []
    while len(faults) < count:
        faults += dice.sample(kinds, len(kinds))
    return [(fault, random.Random(dice.random())) for fault in faults[:count]]
