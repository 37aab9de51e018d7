"""Jobs whose rollouts end as a test says."""

from rollyard import Task
from tests.support.jobs import Driver


async def open_job(store, **spec):
    return await Driver.start(store, [], close=False, config={"maxAttempts": 1}, parallelism=256, **spec)


async def run_groups(job, groups, *, split="train", inputs=None):
    """Adds a group for each `(task id, results)`, and ends its rollouts, the last first. Returns each group's ids.

    A result is a reward, None for no reward, "failed", "cancelled", or "running" to leave it so.
    """
    results, ids = {}, []
    for task_id, of_group in groups:
        task = Task(input=(inputs or {}).get(task_id, {"question": task_id}), task_id=task_id)
        [added] = await job.store.add_tasks(job.id, [task], samples=len(of_group), split=split)
        results |= dict(zip(added.rollout_ids, of_group, strict=True))
        ids.append(added.rollout_ids)
    while leases := await job.lease(expires=False):
        for lease in reversed(leases):
            result = results[lease.rollout_id]
            if result == "cancelled":
                await job.store.cancel_rollouts([lease.rollout_id])
            elif result == "failed":
                await job.finish(lease, exit_code=1)
            elif result != "running":
                await job.finish(lease, {"reward": result})
    return ids


async def scored_job(store, groups, **options):
    job = await open_job(store)
    await run_groups(job, groups, **options)
    return job
