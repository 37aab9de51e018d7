"""What a pool's pods cost the server and Redis. Each is a connection that makes a worker's requests at its pace."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from benchmarks.harness import markdown_table, say
from benchmarks.scale.rig import KEY, Rig, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.store.redis import keys

_ATTEMPTS_PER_POD = 8
_HEARTBEAT_SECONDS = 2
_POLL_SECONDS = 1
_ROUNDS = 8
_WAKE_SECONDS = 10


async def measure(rig: Rig, pods: int) -> str:
    rows = []
    async with AsyncRolloutStore.connect(rig.url, key=KEY) as store:
        job = await open_job(store, "pods", pods * _ATTEMPTS_PER_POD)
        headers = {"authorization": f"Bearer {await RunnerClient(store, job).make_key('agent')}"}
        async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def post(leaf: str, **body: object) -> Any:
                async with session.post(f"{rig.url}/v1/jobs/{job}/{leaf}", json=body) as response:
                    expect(response.status, 200, f"the status of {leaf}")
                    return await response.json()

            async def paced(name: str, act: Callable[[int], Awaitable[None]], seconds: float) -> None:
                say(name)
                before = rig.cpu_seconds()
                await asyncio.gather(*(_every(seconds, pod / pods, act, pod) for pod in range(pods)))
                rows.append([name, *rig.micros_each(before, pods * _ROUNDS)])

            async def poll(_: int, seconds: float = _POLL_SECONDS) -> None:
                expect((await post("leases", wait_seconds=seconds))["leases"], [], "what an idle pod leased")

            async def lease(pod: int) -> None:
                [leased] = (await post("leases"))["leases"]
                held[pod].append(leased["id"])

            async def beat(pod: int) -> None:
                expect(list((await post("heartbeats", ids=held[pod]))["held_seconds"]), held[pod], "what is live")

            async def report(pod: int) -> None:
                ending = {"id": held[pod].pop(), "exit_code": 0, "result": '{"reward": 1}'}
                expect((await post("reports", reports=[ending]))["refused"], [], "what was refused")

            await paced(f"An idle poll of {_POLL_SECONDS} s", poll, _POLL_SECONDS)

            before = rig.cpu_seconds()
            scripts = _scripts_run(rig)
            polls = asyncio.gather(*(poll(pod, _WAKE_SECONDS) for pod in range(pods)))
            while not polls.done():
                rig.redis.publish(keys.WAKE_CHANNEL, f"{job}:work")
                await asyncio.sleep(0.1)
            await polls
            rows.append(["Waking a poll that finds nothing", *rig.micros_each(before, _scripts_run(rig) - scripts)])

            held: list[list[str]] = [[] for _ in range(pods)]
            await store.add_tasks(job, ({"n": n} for n in range(pods * _ATTEMPTS_PER_POD)))
            await paced("Leasing one attempt", lease, 1)
            await paced(f"A heartbeat for {_ATTEMPTS_PER_POD} attempts", beat, _HEARTBEAT_SECONDS)
            await paced("Reporting one attempt", report, 1)
        await store.delete_job(job)
    return markdown_table([f"With {pods:,} pods", "Server CPU, µs", "Redis CPU, µs"], rows)


async def _every(seconds: float, phase: float, act: Callable[[int], Awaitable[None]], pod: int) -> None:
    clock = asyncio.get_running_loop().time
    start = clock()
    for turn in range(_ROUNDS):
        await asyncio.sleep(start + (turn + phase) * seconds - clock())
        await act(pod)


def _scripts_run(rig: Rig) -> int:
    return int(rig.redis.info("commandstats")["cmdstat_evalsha"]["calls"])
