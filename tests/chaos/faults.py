"""Each fault breaks one part of a `Rig`, and returns once that part is back."""

import asyncio
import os
import random
import signal

from tests.chaos.rig import LEASE_SECONDS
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
    process = rig.redis.process
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(dice.uniform(1.5, 3))
    finally:
        process.send_signal(signal.SIGCONT)


async def kill_redis(rig, dice):
    rig.redis.kill()
    await asyncio.sleep(dice.uniform(0, 1.5))
    await asyncio.to_thread(rig.redis.start)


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
    await _drop(rig.back, dice)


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
}
FEED_THEIR_OWN = (kill_a_sandbox, kill_sandboxes_owners)
"""These add the task whose sandbox they hit."""


def plan(count, seed):
    """Every kind in a shuffled order, again and again, each with dice of its own."""
    dice, faults = random.Random(seed), []
    while len(faults) < count:
        faults += dice.sample(list(PART_BROKEN_BY), len(PART_BROKEN_BY))
    return [(fault, random.Random(dice.random())) for fault in faults[:count]]
