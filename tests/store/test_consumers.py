import asyncio

import pytest

from rollyard import AsyncRolloutStore, RollyardError, Task
from tests.support.jobs import Driver
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, ScriptedModel, sdk

ONCE = {"maxAttempts": 1}


def rows(count):
    return [{"n": n} for n in range(count)]


async def play(job, *rewards):
    """Finishes the next rollouts; None crashes one."""
    for reward in rewards:
        await job.finish(await job.next(), {"reward": reward}, exit_code=int(reward is None))


def rewards(batch):
    return [[rollout.reward for rollout in group.rollouts] for group in batch.groups]


async def consumer(job, name="t"):
    return (await job.status()).consumers[name]


async def test_a_batch_waits_for_whole_groups_and_the_last_may_be_short(admin):
    job = await Driver.start(admin, rows(3), samplesPerTask=2)
    await play(job, 0, 1, 2)
    with pytest.raises(RollyardError, match=r"1 of 2 groups .* ready; 1 have started .* 3 rollouts queued") as raised:
        await admin.take_groups(job.id, "t", 2, timeout=0.1)
    assert raised.value.code == "timeout"
    waiting = asyncio.create_task(admin.take_groups(job.id, "t", 2))
    await play(job, 3, 4, 5)
    first = await waiting
    assert (rewards(first), [group.task_id for group in first.groups]) == ([[0, 1], [2, 3]], ["0", "1"])
    last = await admin.take_groups(job.id, "t", 2)
    assert (rewards(last), rewards(await admin.take_groups(job.id, "t", 2))) == ([[4, 5]], [])
    for batch in (first, first):
        await admin.acknowledge(batch)
    status = await consumer(job)
    assert (status.acknowledged, status.held, status.ready) == (2, 1, 0)
    assert len((await admin.take_groups(job.id, "another", 9)).groups) == 3


async def test_readers_share_the_work_and_one_that_leaves_gives_its_groups_back(admin, shared_server):
    job = await Driver.start(admin, rows(12))
    await play(job, *range(12))
    async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY) as other:
        theirs, *ours = await asyncio.gather(*(store.take_groups(job.id, "t", 3) for store in (other, *[admin] * 3)))
        assert sorted(group for batch in (theirs, *ours) for group in rewards(batch)) == [[n] for n in range(12)]
        assert (await other.take_groups(job.id, "t", 3)).groups == []
        await admin.release(ours[0])
        again = await admin.take_groups(job.id, "t", 3)
        assert rewards(again) == rewards(ours[0])
        for batch in (again, *ours[1:]):
            await admin.acknowledge(batch)
        with pytest.raises(RollyardError, match="3 are held"):
            await admin.take_groups(job.id, "t", 3, timeout=0.1)
    assert rewards(await admin.take_groups(job.id, "t", 3)) == rewards(theirs)


@pytest.mark.parametrize(
    ("options", "given", "dropped", "left_out"),
    [
        ({}, [[1, 1], [0, 1], [1]], {"failures": 2}, {"excluded": 1}),
        ({"drop_equal_rewards": True}, [[0, 1]], {"failures": 2, "equal_rewards": 2}, {}),
        ({"on_failure": "drop_rollouts"}, [[1, 1], [0, 1], [1], [1]], {"failures": 1}, {"failed": 1, "excluded": 1}),
        ({"on_failure": "keep"}, [[1, 1], [0, 1], [None, 1], [None, None], [1]], {}, {"excluded": 1}),
    ],
)
async def test_what_is_dropped_is_counted(admin, options, given, dropped, left_out):
    job = await Driver.start(admin, rows(5), samplesPerTask=2, config=ONCE)
    await play(job, 1, 1, 0, 1, None, 1, None, None, 0, 1)
    await admin.exclude_rollout(f"{job.id}.8", "it read the answer")
    batch = await admin.take_groups(job.id, "t", 9, **options)
    await admin.acknowledge(batch)
    status = await consumer(job)
    assert (rewards(batch), status.dropped, status.left_out, status.ready) == (given, dropped, left_out, 0)


async def test_a_cap_holds_its_own_split_back_until_an_acknowledgement(admin):
    job = await Driver.start(admin, rows(5), samplesPerTask=2, parallelism=99, close=False)
    await admin.add_tasks(job.id, rows(1), split="validation")
    with pytest.raises(RollyardError, match="would never let"):
        await admin.take_groups(job.id, "t", 3, max_unconsumed=2)
    with pytest.raises(RollyardError, match="0 of 1"):
        await admin.take_groups(job.id, "t", 1, max_unconsumed=2, timeout=0)
    leases = await job.lease()
    assert [lease.split for lease in leases] == ["train"] * 4 + ["validation"] * 2
    for lease in leases:
        await job.finish(lease)
    batch = await admin.take_groups(job.id, "t", 1, max_unconsumed=2)
    assert (await job.lease(), (await consumer(job)).at_cap, (await job.status()).counts.queued) == ([], True, 6)
    with pytest.raises(RollyardError, match="consumer t is at its max_unconsumed"):
        await admin.wait_for_rollouts([f"{job.id}.4"], timeout=0)
    await admin.acknowledge(batch)
    assert len(await job.lease()) == 2
    with pytest.raises(RollyardError, match="use another name"):
        await admin.take_groups(job.id, "t", 1, split="validation")
    assert (await admin.take_groups(job.id, "v", 1, split="validation")).groups[0].split == "validation"
    await admin.remove_consumer(job.id, "t")
    assert len(await job.lease()) == 4


async def test_stragglers_are_cancelled_once_half_their_group_has_succeeded(admin):
    job = await Driver.start(admin, rows(2), samplesPerTask=4, parallelism=99)
    leases = await job.lease()
    for lease in (leases[0], leases[1], leases[4]):
        await job.finish(lease, {"reward": lease.sample})
    with pytest.raises(RollyardError):
        await admin.take_groups(job.id, "t", 1, straggler_seconds=600, timeout=0)
    batch = await admin.take_groups(job.id, "t", 1, straggler_seconds=0.1)
    await admin.acknowledge(batch)
    assert (rewards(batch), (await consumer(job)).left_out) == ([[0, 1]], {"straggler": 2})
    assert set(await job.runner.heartbeat([lease.id for lease in leases])) == {lease.id for lease in leases[5:]}
    with pytest.raises(RollyardError, match=r"1 were dropped \(failures"):
        await admin.take_groups(job.id, "wants-whole-groups", 1, timeout=0)


async def test_stale_and_rolled_back_groups_are_dropped(admin):
    async def commit(version, **options):
        async with admin.updating_weights(model.name, version=version, **options):
            pass

    async def call(lease):
        await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=HELLO)

    async with ScriptedModel().serving() as model:
        await model.register(admin)
        job = await Driver.start(admin, rows(5), model={"name": model.name}, parallelism=9)
        leases = await job.lease()
        for version, callers in [(1, [0]), (2, [0, 1, 2]), (3, [2, 3])]:
            await commit(version)
            for caller in callers:
                await call(leases[caller])
        with pytest.raises(RollyardError, match="at version 3, above 2: pass rolled_back"):
            await commit(2)
        await commit(2, rolled_back=True)
        await commit(3)
        await call(leases[4])
    for reward, lease in enumerate(leases):
        await job.finish(lease, {"reward": reward})
    assert rewards(await admin.take_groups(job.id, "t", 9, max_staleness=1)) == [[1], [4]]
    assert (await consumer(job)).dropped == {"stale": 1, "rolled_back": 2}
    versions = {"min_policy_version": 2, "max_policy_version": 2}
    assert [rollout.reward async for rollout in admin.iter_rollouts(job.id, **versions)] == [1, 2]


async def test_a_task_comes_again_each_epoch_but_a_group_id_keeps_its_content(admin):
    job = await Driver.start(admin, [], close=False)
    tasks = [Task(input={"q": 1}, task_id="q", group_id=f"epoch-{epoch}") for epoch in (0, 1, 1)]
    assert [len({*group.rollout_ids}) for group in await admin.add_tasks(job.id, tasks)] == [1, 1, 1]
    with pytest.raises(RollyardError, match="other content"):
        await admin.add_tasks(job.id, tasks[:1], split="validation")
    await play(job, 0, 1)
    groups = (await admin.take_groups(job.id, "t", 2)).groups
    assert [(group.task_id, group.group_id) for group in groups] == [("q", "epoch-0"), ("q", "epoch-1")]
