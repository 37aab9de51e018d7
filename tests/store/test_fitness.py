"""Whether a job is fit to train on, and whether anything is running it."""

import asyncio

import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.cli.summary import _job_rows
from rollyard.local.runner import local_runner
from rollyard.schemas.runner import Waiting
from rollyard.sequences.breaks import explain
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.fitness import Fitness
from tests.support.jobs import Driver
from tests.support.servers import ADMIN_KEY, ServerProcess
from tests.support.unfit_job import let_a_minute_pass, unfit_job


async def test_each_flaw_is_counted_with_an_example(admin):
    job = await unfit_job(admin)
    checks = {check.name: check for check in (await admin.get_summary(job.id)).fitness}
    found = {name: (each.count, each.total, each.example, each.attempt) for name, each in checks.items() if each.count}
    assert found == {
        "untrainable_calls": (1, 5, f"{job.id}.3", 1),
        "cut": (1, 4, f"{job.id}.0", None),
        "equal_rewards": (1, 2, f"{job.id}.0", None),
        "stale": (1, 2, f"{job.id}.2", None),
        "breaks.history_edited": (1, 5, f"{job.id}.1", 1),
    }
    assert {name for name, check in checks.items() if check.warning} == set(found)
    assert checks["breaks.history_edited"].advice == explain("history_edited").cure
    assert checks["stale"].meaning.endswith("versions was 3.")


async def test_a_job_with_no_model_has_only_its_rewards_checked(admin):
    job = await Driver.start(admin, [{}] * 3, samplesPerTask=2, parallelism=6, config={"maxAttempts": 1})
    for lease, reward in zip(await job.lease(), [0.3, 0.1 + 0.2, 0, 1, 1, None], strict=True):
        await job.finish(lease, {"reward": reward}, exit_code=1 if reward is None else 0)
    found = {each.name: (each.count, each.total, each.warning) for each in (await admin.get_summary(job.id)).fitness}
    assert found == {"failed": (1, 6, False), "equal_rewards": (1, 2, True), "few_rewards": (1, 3, False)}


async def test_cancelling_a_job_does_not_make_it_unfit(admin):
    job = await Driver.start(admin, [{}] * 4, samplesPerTask=2, parallelism=3)
    for lease, reward in zip(await job.lease(), [0, 1, 1], strict=True):
        await job.finish(lease, {"reward": reward})
    await admin.cancel_job(job.id)
    await admin.wait_for_job(job.id)
    found = {each.name: (each.count, each.total) for each in (await admin.get_summary(job.id)).fitness}
    assert found == {"failed": (0, 3), "equal_rewards": (0, 1), "few_rewards": (0, 1)}


@pytest.mark.parametrize(("behind", "warns"), [(1, False), (2, False), (3, True)])
def test_the_staleness_of_ordinary_asynchronous_training_is_no_warning(behind, warns):
    fitness = Fitness()
    for number, version in enumerate([9, 9 - behind, 9 - behind]):
        tries = [{"stage": "agent", "weights": {str(version): version}}]
        fitness.add_rollout(StoredRollout(number, {"state": "succeeded", "tries": tries}))
        fitness.add_group(number, [1], version)
    [stale] = [check for check in fitness.checks("j", {}, has_model=True) if check.name == "stale"]
    assert (stale.count, stale.warning) == (2, warns)


def test_groups_after_a_rollback_are_not_stale():
    fitness = Fitness()
    for number, (loads, version) in enumerate([(1, 9), (2, 4), (2, 4)]):
        tries = [{"stage": "agent", "weights": {str(loads): version}}]
        fitness.add_rollout(StoredRollout(number, {"state": "succeeded", "tries": tries}))
        fitness.add_group(number, [1], version)
    found = {check.name: (check.count, check.total) for check in fitness.checks("j", {}, has_model=True)}
    assert (found["stale"], found["no_calls"]) == ((0, 3), (3, 3))


async def is_unattended(job):
    return (await job.status()).unattended_since is not None


async def test_a_job_is_unattended_from_its_runners_silence_until_one_is_heard(admin, shared_redis):
    job = await Driver.start(admin, [{}] * 2)
    lease = await job.next()
    assert not await is_unattended(job)
    for sign_of_life in (lambda: job.runner.heartbeat([lease.id]), job.lease):
        let_a_minute_pass(shared_redis, job)
        assert (await is_unattended(job), (await job.status()).phase) == (True, "Running")
        await sign_of_life()
        assert not await is_unattended(job)
    await admin.cancel_job(job.id)
    let_a_minute_pass(shared_redis, job)
    assert not await is_unattended(job)


async def test_a_job_that_never_had_a_runner_is_unattended_once_it_has_all_its_tasks(admin, shared_redis):
    job = await Driver.start(admin, close=False)
    let_a_minute_pass(shared_redis, job)
    assert not await is_unattended(job)
    await admin.close_job(job.id)
    assert await is_unattended(job)
    shown = " ".join(text for _, text in _job_rows(await job.status(), await admin.get_summary(job.id)))
    assert f"with --resume, which continues the newest job named {job.name}" in shown


@pytest.mark.parametrize("sign", ["waits for pods", "has a pod"])
async def test_the_operators_job_needs_no_heartbeats(admin, shared_redis, sign):
    job = await Driver.start(admin)
    await (job.runner.set_waiting(Waiting(attempts={})) if sign == "waits for pods" else job.next(expires=False))
    let_a_minute_pass(shared_redis, job)
    assert not await is_unattended(job)


async def test_a_local_runner_is_heard_while_its_agent_is_still_starting(admin, shared_redis, tmp_path):
    job = await Driver.start(admin, config={"command": ["sleep", "600"]}, isolation="Session")
    let_a_minute_pass(shared_redis, job)
    assert await is_unattended(job)
    async with local_runner(admin, await job.status(), tmp_path), asyncio.timeout(30):
        while await is_unattended(job):
            await asyncio.sleep(0.05)


async def test_a_runner_that_waits_at_one_server_is_seen_from_another(admin, shared_redis, tmp_path):
    empty = await Driver.start(admin, [], close=False)
    suspended = await Driver.start(admin, suspend=True)
    capped = await Driver.start(admin, [{}] * 3)
    with pytest.raises(RollyardError):
        await admin.take_groups(capped.id, "trainer", 1, max_unconsumed=1, timeout=0)
    await capped.finish(await capped.next(), {"reward": 1})
    with ServerProcess(shared_redis.url, tmp_path / "log") as other:
        async with AsyncRolloutStore.connect(other.url, key=ADMIN_KEY) as store:
            for job in (empty, suspended, capped):
                assert await job.lease() == []
                poll = asyncio.create_task(job.lease(wait_seconds=30))
                # Twice, so that it is the waiting that counts and not the request's arrival.
                for _ in range(2):
                    let_a_minute_pass(shared_redis, job)
                    while (await store.get_job(job.id)).unattended_since:
                        assert not poll.done()
                        await asyncio.sleep(0.05)
                poll.cancel()
        other.stop()
