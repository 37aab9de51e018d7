"""Whatever may have to wait for another replica, 20 times in a row. With two, each step goes to the other one."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass

import aiohttp

from benchmarks.gateway import model
from benchmarks.gateway.workload import MODEL, Call
from benchmarks.harness import markdown_table, say
from benchmarks.scale.rig import KEY, RedisServer, expect, start_redis, start_server
from rollyard import AsyncRolloutStore, Model
from rollyard.client.runner import RunnerClient
from rollyard.schemas.runner import Lease, LeaseRequest, Report

_TIMES = 20
_numbers = itertools.count(1)


@dataclass
class _Scene:
    """A job with live attempts. `here` and `there` are the same replica, or two."""

    here: AsyncRolloutStore
    there: AsyncRolloutStore
    session: aiohttp.ClientSession
    job_id: str
    leases: list[Lease]
    seconds: float = 0

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds += time.monotonic() - started

    async def call(self, store: AsyncRolloutStore, lease: Lease, call: Call, *, retry: bool = False) -> bytes:
        url = f"{RunnerClient(store, self.job_id).url}/v1/chat/completions"
        headers = {"authorization": f"Bearer {lease.model_key}", "x-stainless-retry-count": str(int(retry))}
        async with self.session.post(url, data=call.request(), headers=headers, raise_for_status=True) as response:
            return await response.read()

    async def give_up_on_slow_calls(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                await asyncio.gather(*(self.call(self.here, lease, Call("callers", 0, 0)) for lease in self.leases))

    async def succeed(self, lease: Lease) -> None:
        await RunnerClient(self.there, self.job_id).finish([Report(id=lease.id, exit_code=0, result='{"reward": 1}')])

    async def expect_counts(self, **wanted: int) -> None:
        counts = (await self.here.get_job(self.job_id)).counts
        expect({name: getattr(counts, name) for name in wanted}, wanted, "the job's counts")


async def _timeouts(scene: _Scene) -> None:
    await scene.give_up_on_slow_calls()
    with scene.timed():
        for lease in scene.leases:
            await RunnerClient(scene.there, scene.job_id).finish([Report(id=lease.id, ending="timeout")])
    await scene.expect_counts(running=0, queued=_TIMES)


async def _retries(scene: _Scene) -> None:
    call = Call("small", 0, 0)
    for lease in scene.leases:
        reply = await scene.call(scene.here, lease, call)
        with scene.timed():
            again = await scene.call(scene.there, lease, call, retry=True)
        expect(again[:48], reply[:48], "the id of a retry's reply")


async def _retries_in_flight(scene: _Scene) -> None:
    await scene.give_up_on_slow_calls()
    with scene.timed():
        for lease in scene.leases:
            await scene.call(scene.there, lease, Call("callers", 0, 0), retry=True)
    for lease in scene.leases:
        expect(len((await scene.here.get_rollout(lease.rollout_id)).steps), 1, "the count of a retried call's steps")


async def _reports(scene: _Scene) -> None:
    for lease in scene.leases:
        await scene.call(scene.here, lease, Call("small", 0, 0))
        with scene.timed():
            await scene.succeed(lease)
    await scene.expect_counts(succeeded=_TIMES)


async def _reports_at_once(scene: _Scene) -> None:
    await asyncio.gather(*(scene.call(scene.here, lease, Call("small", 0, 0)) for lease in scene.leases))
    with scene.timed():
        await asyncio.gather(*map(scene.succeed, scene.leases))
    await scene.expect_counts(succeeded=_TIMES)


async def _takes(scene: _Scene) -> None:
    for lease in scene.leases:
        await scene.call(scene.here, lease, Call("small", 0, 0))
        taking = asyncio.create_task(scene.here.take_groups(scene.job_id, "trainer", 1))
        await asyncio.sleep(0.01)
        with scene.timed():
            await scene.succeed(lease)
            batch = await taking
        expect([group.rollouts[0].id for group in batch.groups], [lease.rollout_id], "the batch")
        await scene.there.acknowledge(batch)


async def _updates(scene: _Scene) -> None:
    for lease in scene.leases:
        version = next(_numbers)
        with scene.timed():
            async with scene.there.updating_weights(MODEL, version=version):
                pass
            await scene.call(scene.here, lease, Call("small", 0, 0))
        [step] = (await scene.here.get_rollout(lease.rollout_id)).steps
        expect(getattr(step, "policy_version", None), version, "the version of a call after an update")


async def _turns(scene: _Scene) -> None:
    lease = scene.leases[0]
    with scene.timed():
        for turn, store in zip(range(_TIMES), itertools.cycle([scene.here, scene.there])):
            await scene.call(store, lease, Call("memory", 0, turn))
    steps = (await scene.here.get_rollout(lease.rollout_id)).steps
    expect([getattr(step, "break_cause", "") for step in steps], [None] * _TIMES, "the conversation's breaks")


_Case = Callable[[_Scene], Awaitable[None]]
_CASES: dict[str, _Case] = {
    "Attempts that timed out in a call settle": _timeouts,
    "Retries of calls that were answered": _retries,
    "Retries of calls that the model answers 0.8 s later": _retries_in_flight,
    "Reports of a job with a model": _reports,
    "The same, all at once": _reports_at_once,
    "A report, and the take that waits for it": _takes,
    "A weight update, and the next call": _updates,
    "Turns of one conversation": _turns,
}
_AFTER_A_STOP = "Reports, just after a replica has been stopped"


async def measure(rounds: int) -> str:
    with model.running() as model_url:
        one, two = [await _run(model_url, replicas, rounds) for replicas in (1, 2)]
    rows = [
        [name, f"{one[name]:.3f}", f"{two[name]:.3f}", f"{1000 * (two[name] - one[name]) / _TIMES:.1f}"] for name in two
    ]
    return markdown_table([f"Seconds for {_TIMES}", "One replica", "Two replicas", "Added to each, ms"], rows)


async def _run(model_url: str, replicas: int, rounds: int) -> dict[str, float]:
    found = {}
    async with AsyncExitStack() as stack:
        redis = stack.enter_context(start_redis(None))
        second = stack.enter_context(ExitStack())
        here = await _connect(stack, stack, redis)
        there = await _connect(stack, second, redis) if replicas == 2 else here
        await here.add_model(Model(name=MODEL, endpoints=[f"{model_url}/v1"]))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        for name, case in _CASES.items():
            found[name] = statistics.median([await _time(case, here, there, session) for _ in range(rounds)])
            say(f"{replicas} replicas: {name}: {found[name]:.3f} s")
        second.close()
        found[_AFTER_A_STOP] = await _time(_reports, here, here, session)
    return found


async def _connect(
    clients: AsyncExitStack, servers: ExitStack | AsyncExitStack, redis: RedisServer
) -> AsyncRolloutStore:
    rig = servers.enter_context(start_server(redis))
    store = await clients.enter_async_context(AsyncRolloutStore.connect(rig.url, key=KEY))
    await store.list_jobs()
    return store


async def _time(
    case: _Case, here: AsyncRolloutStore, there: AsyncRolloutStore, session: aiohttp.ClientSession
) -> float:
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": MODEL}}
    job = await here.create_job("waits", spec | {"parallelism": _TIMES})
    await here.add_tasks(job.job_id, ({"number": number} for number in range(_TIMES)))
    leases = (await RunnerClient(here, job.job_id).lease(LeaseRequest(limit=_TIMES, expires=False))).leases
    expect(len(leases), _TIMES, "the count of leases")
    scene = _Scene(here, there, session, job.job_id, leases)
    await case(scene)
    return scene.seconds
