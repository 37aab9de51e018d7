"""Jobs of long episodes. A few are recorded through the gateway, and the rest are copies of those."""

import asyncio
from itertools import cycle
from typing import NamedTuple

import orjson

from benchmarks.gateway import load
from benchmarks.gateway.contenders import Attempt
from benchmarks.gateway.workload import MODEL, Call
from benchmarks.scale.rig import Rig, expect
from rollyard import AsyncRolloutStore, to_sequences
from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import MAX_BATCH, Lease, LeaseRequest, Report
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout

Episode = list[bytes]
"""An attempt's entries, as Redis holds them."""

_RECORDED = 2
GROUP_SIZE = 2


class LiveJob(NamedTuple):
    """A job whose every rollout has a live attempt."""

    id: str
    runner: RunnerClient
    leases: list[Lease]

    def attempt(self, lease: Lease) -> Attempt:
        return Attempt(lease.rollout_id, f"{self.runner.url}/v1/chat/completions", lease.model_key or "")

    async def finish(self) -> None:
        for start in range(0, len(self.leases), MAX_BATCH):
            leases = self.leases[start : start + MAX_BATCH]
            await self.runner.finish([Report(id=lease.id, exit_code=0, result='{"reward": 1}') for lease in leases])


async def start(store: AsyncRolloutStore, rollouts: int) -> LiveJob:
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": MODEL}}
    job = await store.create_job("episodes", spec | {"parallelism": rollouts, "samplesPerTask": GROUP_SIZE})
    await store.add_tasks(job.job_id, ({"number": number} for number in range(rollouts // GROUP_SIZE)))
    await store.close_job(job.job_id)
    runner = RunnerClient(store, job.job_id)
    leases = []
    for _ in range(0, rollouts, MAX_BATCH):
        leases += (await runner.lease(LeaseRequest(limit=MAX_BATCH, expires=False))).leases
    expect(len(leases), rollouts, "the count of leases")
    return LiveJob(job.job_id, runner, leases)


async def record(rig: Rig, store: AsyncRolloutStore, turns: int) -> list[Episode]:
    """Each must read back as one sequence of exactly the model's tokens."""
    job = await start(store, _RECORDED)
    callers = [
        load.Caller(job.attempt(lease), [Call("episode", number, turn) for turn in range(turns)])
        for number, lease in enumerate(job.leases)
    ]
    await load.drive(callers, at_once=1)
    await job.finish()
    episodes = []
    for caller in callers:
        [sequence] = to_sequences(await store.get_rollout(caller.attempt.rollout_id))
        prompt, completion, _ = caller.calls[-1].tokens()
        expect(sequence.token_ids == [*(prompt or ()), *(completion or ())], True, "that the tokens read back")
        rollout = _stored(rig, caller.attempt.rollout_id)
        episodes.append(rig.redis.hmget(keys.key(job.id, "data"), rollout.step_fields(1)))
    await store.delete_job(job.id)
    return episodes


async def copies(rig: Rig, store: AsyncRolloutStore, episodes: list[Episode], rollouts: int) -> LiveJob:
    """Written straight to Redis: through the gateway, a batch would be 51,200 long calls."""
    job = await start(store, rollouts)

    def write() -> None:
        for lease, entries in zip(job.leases, cycle(episodes)):
            rollout = _stored(rig, lease.rollout_id)
            rollout.tries[0].update({"entries": len(entries), "calls": len(entries), "bytes": sum(map(len, entries))})
            rig.redis.hset(keys.key(job.id, "data"), mapping=dict(zip(rollout.step_fields(1), entries, strict=True)))
            rig.redis.hset(keys.key(job.id, "rollouts"), rollout.number, orjson.dumps(rollout.state))

    await asyncio.to_thread(write)
    return job


def _stored(rig: Rig, rollout_id: str) -> StoredRollout:
    job_id, number = keys.parse_rollout_id(rollout_id)
    return StoredRollout(number, orjson.loads(rig.redis.hget(keys.key(job_id, "rollouts"), number)))
