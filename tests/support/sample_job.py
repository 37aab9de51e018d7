"""A small job with some of everything that is stored, and every way of reading it."""

import aiohttp

from rollyard import Task
from tests.support.jobs import VERIFIER, Driver
from tests.support.upstream import HELLO, ScriptedModel, sdk

TASKS = [
    Task(input={"n": n, "big": 2**70, "text": "é😀", "answer": "007"}, task_id=f"t{n}", group_id=f"g {n}")
    for n in range(4)
]


async def sample_job(store):
    """Groups 1, 0 and 2 complete in that order, and 3 has a live attempt and a queued one."""

    async def call(lease, messages):
        await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=messages)

    async def score(reward):
        result = {"reward": reward, "output": {"why": "é"}, "metrics": {"checks": 2}}
        await job.finish(await job.next(stage="verifier"), result)

    async with ScriptedModel().serving() as model:
        await model.register(store)
        async with store.updating_weights(model.name, version=3):
            pass
        options = {"samplesPerTask": 2, "parallelism": 99, "verifier": VERIFIER, "model": {"name": model.name}}
        job = await Driver.start(store, TASKS, config={"maxAttempts": 2}, tasks={"hiddenFields": ["answer"]}, **options)
        leases = await job.lease(7, expires=False)
        for lease in (leases[2], leases[6]):
            await call(lease, HELLO)
            await call(lease, [*HELLO, {"role": "assistant", "content": "hi"}, *HELLO])

    await job.post(
        leases[3], "steps", {"steps": [{"kind": "env_step", "observation": [0.1], "action": 1, "reward": 1}]}
    )
    await job.post(leases[3], "result", {"output": {"posted": True}})
    url, headers = f"{job.runner.url}/v1/attempt/artifacts/out/patch", {"authorization": f"Bearer {leases[2].token}"}
    async with aiohttp.request("PUT", url, data=b"\0\xff", headers=headers, raise_for_status=True):
        pass
    for number, reward in [(2, 0.1), (3, 1), (0, 0), (4, 1)]:
        await job.finish(leases[number], None if number == 3 else {"output": number})
        await score(reward)
    await job.post(leases[1], "steps", {"steps": [{"kind": "event", "name": "first try"}]})
    await job.finish(leases[1], exit_code=1, log="out of cheese")
    await store.cancel_rollouts([leases[1].rollout_id, leases[5].rollout_id])
    await store.exclude_rollout(leases[0].rollout_id, "it cheated")
    await store.acknowledge(await store.take_groups(job.id, "trainer", 1))
    return job


async def everything(store, job_id):
    async def listed(rollouts):
        return [rollout.model_dump(mode="json") async for rollout in rollouts]

    rollouts = await listed(store.iter_rollouts(job_id))
    ids = [rollout["id"] for rollout in rollouts]
    results = store.iter_results(job_id)
    batch = await store.take_groups(job_id, "late", 3, on_failure="keep")
    await store.release(batch)
    return {
        "job": (await store.get_job(job_id)).model_dump(mode="json"),
        "rollouts": rollouts,
        "attempts": [[each.model_dump(mode="json") for each in await store.list_attempts(id_)] for id_ in ids],
        "artifact": (await store.get_artifact(ids[2], "out/patch")).hex(),
        "results": [(await anext(results)).id for _ in range(6)],
        "groups": [[rollout.id for rollout in group.rollouts] for group in batch.groups],
        "waited": [rollout.reward for rollout in await store.wait_for_rollouts(ids[5::-1])],
        "filtered": await listed(store.iter_rollouts(job_id, task_id="t1", min_policy_version=3, steps=False)),
        "snapshot": await listed(store.iter_rollouts(job_id, snapshot=await store.get_snapshot(job_id), steps=False)),
        "version": await store.get_policy_version((await store.get_job(job_id)).spec.model.name),
    }
