"""`maxFailedRollouts`."""

import pytest

from rollyard import RollyardError
from tests.support.jobs import Driver

ROWS = [{"n": n} for n in range(6)]


async def test_the_failure_past_the_limit_stops_the_job_and_its_consumers_are_told(admin):
    job = await Driver.start(admin, ROWS, close=False, config={"maxAttempts": 1}, maxFailedRollouts=1)
    leases = await job.lease()
    await job.finish(leases[0], {"reward": 1})
    await job.finish(leases[1], exit_code=1)
    await admin.cancel_rollouts([f"{job.id}.5"])
    assert not (await job.status()).closed
    await job.finish(leases[2], exit_code=1)
    assert await job.lease() == []

    status = await admin.wait_for_job(job.id, timeout=20)
    assert (status.phase, status.reason) == ("Failed", "MaxFailedRolloutsExceeded")
    assert "its failed rollouts, 2, exceeded maxFailedRollouts: 1" in status.message
    await job.finish(leases[3], {"reward": 1})
    rollouts = await job.rollouts()
    assert [each.state for each in rollouts] == ["succeeded", *["failed"] * 4, "cancelled"]
    assert [each.reward for each in rollouts] == [1, *[None] * 5]
    assert [each.error.message for each in rollouts[3:5]] == [status.message] * 2

    batch = await admin.take_groups(job.id, "trainer", 4)
    assert [group.rollouts[0].id for group in batch.groups] == [rollouts[0].id]
    with pytest.raises(RollyardError, match=r"no more groups: .* maxFailedRollouts: 1"):
        await admin.take_groups(job.id, "trainer", 4)
    with pytest.raises(RollyardError, match=r"takes no more tasks: .* maxFailedRollouts: 1"):
        await admin.add_tasks(job.id, ROWS)


@pytest.mark.parametrize(("limit", "phase"), [(None, "Complete"), (3, "Complete"), (2, "Failed"), (0, "Failed")])
async def test_the_last_rollout_counts_too(admin, limit, phase):
    job = await Driver.start(admin, ROWS[:4], config={"maxAttempts": 1}, maxFailedRollouts=limit)
    for lease, exit_code in zip(await job.lease(), (0, 1, 1, 1), strict=True):
        await job.finish(lease, exit_code=exit_code)
    assert (await admin.wait_for_job(job.id, timeout=20)).phase == phase


async def test_an_attempt_that_will_be_retried_is_no_failed_rollout(admin):
    job = await Driver.start(admin, ROWS[:1], maxFailedRollouts=0)
    await job.finish(await job.next(), exit_code=1)
    await job.finish(await job.next())
    assert (await job.status()).phase == "Complete"
