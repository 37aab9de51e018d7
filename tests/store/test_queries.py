import asyncio

import pytest

from rollyard import RollyardError, Task
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY


async def listed(store, job, **filters):
    return [int(rollout.id.partition(".")[2]) async for rollout in store.iter_rollouts(job.id, **filters)]


@pytest.fixture
async def job(admin):
    """Rollouts 3, 2 and 0 finish in that order, with their numbers as rewards; 1 runs; 4 and 5 are queued."""
    job = await Driver.start(admin, [{}, {}], samplesPerTask=2, close=False)
    await admin.add_tasks(job.id, [{}], split="validation")
    job.leases = await job.lease()
    for number in (3, 2, 0):
        await job.finish(job.leases[number], {"reward": number})
    return job


async def test_filters_and_pages(admin, job):
    assert await listed(admin, job, task_id="1") == [2, 3]
    assert await listed(admin, job, state="running") == [1]
    assert await listed(admin, job, split="validation") == [4, 5]
    assert await listed(admin, job, max_reward=2) == [0, 2]
    assert await listed(admin, job, min_reward=0, task_id="0") == [0]
    assert await listed(admin, job, min_policy_version=0) == []
    first = await admin.get_rollout_page(job.id, limit=2, state="succeeded")
    last = await admin.get_rollout_page(job.id, limit=2, state="succeeded", cursor=first.cursor)
    assert ([rollout.reward for rollout in first.rollouts + last.rollouts], last.cursor) == ([0, 2, 3], None)
    for wrong in ({"state": "done"}, {"reward": 1}, {"min_reward": float("nan")}, {"snapshot": f"{job.id}-9-0"}):
        with pytest.raises(RollyardError, match=next(iter(wrong))):
            await listed(admin, job, **wrong)


async def test_a_snapshot_reads_the_same_while_the_job_goes_on(admin, job):
    await admin.exclude_rollout(f"{job.id}.0", "before")
    snapshot = await admin.get_snapshot(job.id)
    before = (await admin.get_rollout_page(job.id, snapshot=snapshot)).rollouts
    await job.finish(job.leases[1])
    for number in (0, 2):
        await admin.exclude_rollout(f"{job.id}.{number}", "after")
    assert (await admin.get_rollout_page(job.id, snapshot=snapshot)).rollouts == before
    assert [rollout.excluded for rollout in before] == ["before", None, None]
    assert [rollout.excluded for rollout in await job.rollouts()][:3] == ["before", None, "after"]


async def test_results_come_in_finishing_order_until_the_job_ends(admin, job):
    results = admin.iter_results(job.id, timeout=0.1)
    assert [(await anext(results)).reward for _ in range(3)] == [3, 2, 0]
    with pytest.raises(RollyardError, match="2 rollouts queued and 1 running, and is not closed"):
        await anext(results)
    await admin.cancel_job(job.id)
    assert [rollout.sequence async for rollout in admin.iter_results(job.id, after=2)] == [3, 4, 5, 6]


async def test_waiting_for_rollouts_names_those_that_are_missing(admin, job):
    ids = [f"{job.id}.{number}" for number in (5, 1, 3, 3)]
    with pytest.raises(RollyardError, match=rf"2 of 4 rollouts .*{ids[0]} is queued, {ids[1]} is running"):
        await admin.wait_for_rollouts(ids, timeout=0.1)
    waiting = asyncio.create_task(admin.wait_for_rollouts(ids))
    await admin.cancel_rollouts(ids)
    assert [(r.id, r.state) for r in await waiting] == list(
        zip(ids, ["cancelled"] * 2 + ["succeeded"] * 2, strict=True)
    )
    assert [lease.rollout_id for lease in await job.lease()] == [f"{job.id}.4"]
    with pytest.raises(RollyardError, match="has no rollout 6"):
        await admin.wait_for_rollouts([f"{job.id}.6"])


@pytest.mark.parametrize(("filters", "expected"), [("", [5, 4, 3, 2, 1, 0]), ("&state=succeeded", [3, 2, 0])])
@pytest.mark.parametrize("limit", [1, 2, 100])
async def test_pages_from_the_last_task_back(job, filters, expected, limit):
    url, cursor, numbers = f"{job.runner.url}/v1/jobs/{job.id}/rollouts?descending=true&limit={limit}{filters}", "0", []
    while cursor:
        _, page = await http("GET", f"{url}&cursor={cursor}", ADMIN_KEY)
        numbers += [int(rollout["id"].partition(".")[2]) for rollout in page["rollouts"]]
        cursor = page["cursor"]
    assert numbers == expected


async def test_a_task_is_found_among_groups_of_any_size(admin):
    job, wanted = await Driver.start(admin, [], close=False), []
    for samples in (7, 1, 3, 480, 1, 64, 2):
        tasks = [Task(input={}, task_id=name) for name in ("other", "wanted")]
        wanted += (await admin.add_tasks(job.id, tasks, samples=samples))[1].rollout_ids
    assert [rollout.id async for rollout in admin.iter_rollouts(job.id, task_id="wanted", steps=False)] == wanted
    url = f"{job.runner.url}/v1/jobs/{job.id}/rollouts?task_id=wanted&descending=true&limit=500"
    assert [each["id"] for each in (await http("GET", url, ADMIN_KEY))[1]["rollouts"]] == wanted[::-1][:500]
