"""Running a job's rollouts against mock engines, through the server."""

import asyncio
import random
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from benchmarks.routing.engines import REPLY_TOKENS, Fleet, Message, length, message
from benchmarks.scale.rig import expect
from rollyard import AsyncRolloutStore, Model
from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import Lease, LeaseRequest, Report

ROLLYARD = "rollyard"
_TASK_TOKENS = 4000
_OBSERVATION_TOKENS = 500
_TURNS = (2, 6)
_TOOL_SECONDS = 0.15
# Longer than a server keeps a registry entry.
_REGISTRY_SECONDS = 0.5


class Case(NamedTuple):
    speeds: tuple[float, ...]
    groups: int
    samples: int
    at_once: int
    task_decides_turns: bool = False
    """All the samples of a group are as long as each other."""


class Measured(NamedTuple):
    seconds: float
    hit_rate: float


class Rig(NamedTuple):
    store: AsyncRolloutStore
    session: aiohttp.ClientSession
    servers: Sequence[str]


class _Job:
    def __init__(self, rig: Rig, fleet: Fleet, case: Case) -> None:
        self.prompt_tokens = 0
        self._rig = rig
        self._fleet = fleet
        self._case = case
        self._name = f"routing-{secrets.token_hex(4)}"
        self._calls: dict[str, int] = {}

    async def use(self, endpoints: Sequence[str | int]) -> None:
        urls = [self._fleet.url(name) for name in endpoints]
        await self._rig.store.add_model(Model(name=self._name, endpoints=urls, engine="openai"))
        await asyncio.sleep(_REGISTRY_SECONDS)

    async def create(self) -> None:
        store, case = self._rig.store, self._case
        spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": self._name}}
        job = await store.create_job(self._name, spec | {"parallelism": case.at_once, "samplesPerTask": case.samples})
        await store.add_tasks(job.job_id, [{"task": number} for number in range(case.groups)])
        await store.close_job(job.job_id)
        self._id = job.job_id
        self._runner = RunnerClient(store, job.job_id)

    async def lease(self, limit: int) -> list[Lease]:
        return (await self._runner.lease(LeaseRequest(limit=limit, expires=False))).leases

    def opening(self, lease: Lease) -> list[Message]:
        return [message("user", f"task-{_number(lease) // self._case.samples}", _TASK_TOKENS)]

    async def call(self, lease: Lease, messages: list[Message]) -> Message:
        """Through any of the servers."""
        url = f"{random.choice(self._rig.servers)}/v1/chat/completions"
        body = {"model": self._name, "messages": messages, "user": str(_number(lease))}
        headers = {"authorization": f"Bearer {lease.model_key}"}
        async with self._rig.session.post(url, json=body, headers=headers) as response:
            expect(response.status, 200, "a call's status")
            reply: Message = (await response.json())["choices"][0]["message"]
        expect(reply, message("assistant", f"reply-{_number(lease)}", REPLY_TOKENS), "a reply")
        self.prompt_tokens += sum(map(length, messages))
        self._calls[lease.rollout_id] = self._calls.get(lease.rollout_id, 0) + 1
        return reply

    async def finish(self, leases: list[Lease]) -> None:
        await self._runner.finish([Report(id=lease.id, exit_code=0, result='{"reward": 1}') for lease in leases])

    async def check(self) -> None:
        rollouts = [rollout async for rollout in self._rig.store.iter_rollouts(self._id)]
        expect([each.state for each in rollouts], ["succeeded"] * self._case.groups * self._case.samples, "the states")
        expect({each.id: len(each.steps) for each in rollouts}, self._calls, "the count of recorded calls")
        expect(sum(engine.prompt_tokens for engine in self._fleet.engines), self.prompt_tokens, "the engines' input")


def _number(lease: Lease) -> int:
    return int(lease.rollout_id.rpartition(".")[2])


async def run_batch(rig: Rig, case: Case, policy: str, seed: int) -> Measured:
    """`policy` is ROLLYARD, or the name of a load balancer that is registered as the model's only endpoint."""
    fleet = Fleet(case.speeds)
    job = _Job(rig, fleet, case)

    async def roll_out(lease: Lease) -> None:
        messages = job.opening(lease)
        decider = _number(lease) // case.samples if case.task_decides_turns else _number(lease)
        for turn in range(random.Random(f"{seed}.{decider}").randint(*_TURNS)):
            messages.append(await job.call(lease, messages))
            await asyncio.sleep(_TOOL_SECONDS)
            messages.append(message("user", f"observation-{turn}", _OBSERVATION_TOKENS))
        await job.finish([lease])

    async def work(lease: Lease) -> None:
        await roll_out(lease)
        while leases := await job.lease(1):
            await roll_out(leases[0])

    async with fleet.serving():
        await job.use(range(len(case.speeds)) if policy == ROLLYARD else [policy])
        await job.create()
        started_at = time.monotonic()
        await asyncio.gather(*map(work, await job.lease(case.at_once)))
        seconds = time.monotonic() - started_at
        await job.check()
    return Measured(seconds, sum(engine.cached_tokens for engine in fleet.engines) / job.prompt_tokens)


class Moves(NamedTuple):
    change: str
    needed: int
    rollyard: int
    per_rollout: int


async def count_moves(rig: Rig, case: Case) -> list[Moves]:
    """Every rollout makes a call before and after each change. The last engine is added, and the first removed."""
    fleet = Fleet(case.speeds)
    job = _Job(rig, fleet, case)
    engines = list(range(len(case.speeds)))

    async def engines_used() -> dict[int, int]:
        await asyncio.gather(*(job.call(lease, job.opening(lease)) for lease in leases))
        return dict(fleet.last_engines)

    async with fleet.serving():
        listed = engines[:-1]
        await job.use(listed)
        await job.create()
        leases = await job.lease(case.at_once)
        before = await engines_used()
        counts = []
        for change, now_listed in [("added", engines), ("removed", engines[1:]), ("added again", engines)]:
            await job.use(now_listed)
            after = await engines_used()
            needed = sum(engine not in now_listed for engine in before.values())
            moved = sum(before[number] != after[number] for number in before)
            in_turn = sum(listed[number % len(listed)] != now_listed[number % len(now_listed)] for number in before)
            counts.append(Moves(change, needed, moved, in_turn))
            before, listed = after, now_listed
        await job.finish(leases)
        await job.check()
    return counts
