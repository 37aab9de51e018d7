"""What a pool's pods cost the server and Redis. Each is a connection that makes a worker's requests at its pace."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from benchmarks.harness import markdown_table, say
from benchmarks.scale.rig import KEY, Rig, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.worker.loop import POLL_SECONDS

_ATTEMPTS_PER_POD = 8
_HEARTBEAT_SECONDS = 2
# A worker's is far longer, which costs no more.
_IDLE_POLL_SECONDS = 1
_ROUNDS = 8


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

            async def poll(_: int) -> None:
                reply = await post(
                    "leases", id=uuid.uuid4().hex, limit=_ATTEMPTS_PER_POD, wait_seconds=_IDLE_POLL_SECONDS
                )
                expect(reply["leases"], [], "what an idle pod leased")

            async def lease(pod: int) -> None:
                [leased] = (await post("leases", id=uuid.uuid4().hex, limit=1, wait_seconds=POLL_SECONDS))["leases"]
                held[pod][leased["id"]] = leased["token"]

            async def beat(pod: int) -> None:
                ids = list(held[pod])
                expect(list((await post("heartbeats", ids=ids))["held_seconds"]), ids, "what is live")

            async def post_result(pod: int) -> None:
                attempt_id = next(iter(held[pod]))
                # An agent is a new process, with a connection of its own.
                own = {"authorization": f"Bearer {held[pod].pop(attempt_id)}", "connection": "close"}
                async with aiohttp.request(
                    "POST", f"{rig.url}/v1/attempt/result", json={"reward": 1}, headers=own
                ) as reply:
                    expect(reply.status, 204, "the status of a result")
                ended[pod].append(attempt_id)

            async def report(pod: int) -> None:
                ending = {"id": ended[pod].pop(), "exit_code": 0, "log": "", "run_seconds": 1.5}
                expect((await post("reports", reports=[ending]))["refused"], [], "what was refused")

            await paced("A poll that finds nothing, however long it waits", poll, _IDLE_POLL_SECONDS)

            held: list[dict[str, str]] = [{} for _ in range(pods)]
            ended: list[list[str]] = [[] for _ in range(pods)]
            await store.add_tasks(job, ({"n": n} for n in range(pods * _ATTEMPTS_PER_POD)))
            await paced("Leasing one attempt", lease, 1)
            await paced(f"A heartbeat for {_ATTEMPTS_PER_POD} attempts", beat, _HEARTBEAT_SECONDS)
            await paced("A result posted on a new connection", post_result, 1)
            await paced("Reporting one attempt", report, 1)
        expect((await store.get_job(job)).rewarded, pods * _ATTEMPTS_PER_POD, "the number rewarded")
        await store.delete_job(job)
    return markdown_table([f"With {pods:,} pods", "Server CPU, µs", "Redis CPU, µs"], rows)


async def _every(seconds: float, phase: float, act: Callable[[int], Awaitable[None]], pod: int) -> None:
    clock = asyncio.get_running_loop().time
    start = clock()
    for turn in range(_ROUNDS):
        await asyncio.sleep(start + (turn + phase) * seconds - clock())
        await act(pod)
