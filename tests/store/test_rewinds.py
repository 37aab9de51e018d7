"""Going back to a checkpoint, and running tasks again, through the client against a real server."""

import asyncio
import json

import pytest

from rollyard import AsyncRolloutStore, RollyardError, Task
from rollyard.cli.summary import _consumer_text
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, ScriptedModel


class Run:
    """An open job whose every rollout calls the model once, and a trainer's moves on it."""

    def __init__(self, store, model):
        self.store, self.model = store, model

    async def start(self, count, **spec):
        rows = [{"n": n} for n in range(count)]
        self.job = await Driver.start(
            self.store, rows, close=False, model={"name": self.model.name}, parallelism=99, **spec
        )
        self.id = self.job.id

    async def call(self, limit=256):
        leases = await self.job.lease(limit)
        for lease in leases:
            url = f"{self.job.runner.url}/v1/chat/completions"
            assert (await http("POST", url, lease.model_key, {"model": "any", "messages": HELLO}))[0] == 200
        return leases

    async def play(self, limit=256):
        leases = await self.call(limit)
        for lease in leases:
            await self.job.finish(lease, {"reward": 1})
        return leases

    async def commit(self, version, **options):
        async with self.store.updating_weights(self.model.name, version=version, **options):
            pass

    async def take(self, groups, name="t", **options):
        """None if they are not there yet."""
        try:
            return await self.store.take_groups(self.id, name, groups, timeout=0, **options)
        except RollyardError as error:
            if error.code != "timeout":
                raise

    async def train(self, name="t", **options):
        """Every group that comes until nothing is left to run."""
        groups = []
        while (batch := await self.take(1, name, **options)) or await self.play():
            if batch:
                await self.store.acknowledge(batch)
                groups += batch.groups
        return groups

    async def status(self, name="t"):
        return (await self.job.status()).consumers[name]


@pytest.fixture
async def run(admin):
    async with ScriptedModel().serving() as model:
        await model.register(admin)
        yield Run(admin, model)


def tasks(groups):
    """Each one's number, with a star if it was run again."""
    return " ".join(sorted(group.task_id + ("*" if group.rerun_of else "") for group in groups))


@pytest.mark.parametrize(
    ("resume", "trained"),
    [
        (["roll back"], "0 1 6 7"),
        (["roll back", "rewind"], "0 1 2 3 4* 5* 6 7"),
        (["rewind", "roll back", "rewind", "roll back"], "0 1 2 3 4* 5* 6 7"),
    ],
)
async def test_a_rollback_alone_loses_half_the_tasks_and_a_rewind_none(run, admin, resume, trained):
    await run.start(8)
    await run.play(4)
    await admin.acknowledge(kept := await run.take(2))
    await run.commit(1)
    saved = await admin.checkpoint(run.id, "t")
    await admin.acknowledge(await run.take(2))
    await run.commit(2)
    await run.play(1)
    [still_running] = await run.call(1)
    for move in resume:
        await (admin.rewind(saved) if move == "rewind" else run.commit(1, rolled_back=True))
    await run.job.finish(still_running)
    assert tasks(kept.groups + await run.train()) == trained
    assert len(saved) < 200


async def test_held_batches_come_back_at_once_and_a_zombie_is_refused(run, admin, shared_server):
    await run.start(3)
    await run.play()
    async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY) as zombie:
        before = await zombie.take_groups(run.id, "t", 1)
        saved = await zombie.checkpoint(run.id, "t")
        after = await zombie.take_groups(run.id, "t", 1)
        waiting = asyncio.create_task(zombie.take_groups(run.id, "t", 3))
        await admin.rewind(saved)
        for late in (waiting, zombie.acknowledge(before), zombie.acknowledge(after), zombie.checkpoint(run.id, "t")):
            with pytest.raises(RollyardError, match="consumer t has been rewound"):
                await late
        batch = await run.take(3)
    assert (tasks(batch.groups), (await run.status()).held) == ("0 1 2", 3)


async def test_a_late_copy_of_a_rewind_changes_nothing(run, admin):
    await run.start(1)
    await run.play()
    body = {"id": "a" * 32, "digest": (await admin.checkpoint(run.id, "t"))[-32:]}
    url = f"{run.job.runner.url}/v1/jobs/{run.id}/consumers/t"
    assert await http("POST", f"{url}/rewinds", ADMIN_KEY, body) == (204, None)
    # As a client of the first release sends them.
    await http("POST", f"{url}/batches", ADMIN_KEY, {"groups": 1})
    await http("POST", f"{url}/acknowledgements", ADMIN_KEY, {"receipts": [1]})
    assert await http("POST", f"{url}/rewinds", ADMIN_KEY, body) == (204, None)
    assert (await run.status()).acknowledged == 1


async def test_any_checkpoint_can_be_gone_back_to_and_a_task_is_run_again_once(run, admin):
    await run.start(2)
    first = await admin.checkpoint(run.id, "t")
    await run.commit(1)
    await run.play(1)
    await admin.acknowledge(await run.take(1))
    abandoned = await admin.checkpoint(run.id, "t")
    await run.commit(0, rolled_back=True)
    for saved, expected in [(first, "0* 1"), (first, "0* 1"), (abandoned, "1"), (first, "0* 1")]:
        await admin.rewind(saved)
        assert tasks(await run.train(max_unconsumed=1)) == expected
    assert (await run.job.status()).counts.total == 3


async def test_a_stale_group_that_a_rollback_makes_valid_comes_in_place_of_its_rerun(run, admin):
    await run.start(1)
    await run.play()
    saved = await admin.checkpoint(run.id, "t")
    await run.commit(5)
    assert tasks(await run.train(max_staleness=1, rerun=["stale"])) == "0*"
    await run.commit(0, rolled_back=True)
    await admin.rewind(saved)
    assert tasks(await run.train(max_staleness=1, rerun=["stale"])) == "0"
    status = await run.status()
    assert (status.acknowledged, status.dropped, status.skipped, status.ready, status.pending) == (1, {}, 1, 0, 0)


async def test_a_task_that_was_taken_back_is_not_lost_as_stale(run, admin):
    await run.start(1)
    await run.play()
    await run.take(1, max_staleness=0)
    await run.commit(1)
    await admin.rewind(await admin.checkpoint(run.id, "t"))
    assert tasks(await run.train(max_staleness=0)) == "0*"


async def test_a_task_that_met_half_loaded_weights_is_run_again(run, admin):
    await run.start(1)
    saved = await admin.checkpoint(run.id, "t")
    with pytest.raises(MemoryError):
        async with admin.updating_weights(run.model.name, version=1):
            raise MemoryError
    await run.play()
    await run.commit(0, rolled_back=True)
    await admin.rewind(saved)
    [group] = await run.train()
    assert (tasks([group]), group.rollouts[0].steps[0].trainable) == ("0*", True)
    assert tasks(await run.train("never-rewound")) == "0"


async def test_a_rerun_is_the_same_task_and_keeps_its_secrets(run, admin):
    await run.start(0, tasks={"hiddenFields": ["answer"]}, config={"maxAttempts": 1})
    task = Task(input={"q": [], "big": 2**60 + 1, "answer": 42}, group_id="first one")
    await admin.add_tasks(run.id, [task], samples=2, sampling={"top_k": 7}, split="hard", priority=-3)
    await admin.rewind(await admin.checkpoint(run.id, "t"))
    for _ in range(2):
        for lease in await run.job.lease():
            await run.job.finish(lease, exit_code=1)
        assert not await run.take(1, split="hard", rerun=["failures"])
        assert (await run.status()).pending == 1
    leases = await run.play()
    [group] = (await run.take(1, split="hard")).groups
    assert (group.task_id, group.rerun_of, group.rollouts[1].input) == ("0", "first one", task.input)
    assert [json.loads(lease.input) for lease in leases] == [{"q": [], "big": 2**60 + 1}] * 2
    original, rerun = await run.job.runner.task_settings([f"{run.id}.0", group.rollouts[0].id])
    assert rerun == original.model_copy(update={"priority": -2})
    assert [added.task_id for added in await admin.add_tasks(run.id, [{"answer": 1}])] == ["1"]


async def test_a_task_that_is_always_stale_is_given_up_and_named(run):
    await run.start(1)
    version = 0
    while await run.play():
        await run.commit(version := version + 1)
        assert not await run.take(1, max_staleness=0, rerun=["stale"], max_unconsumed=1)
    status = await run.status()
    assert (status.dropped, status.rerun, status.given_up) == ({"stale": 4}, {"stale": 3}, {"stale": 1})
    assert status.last_given_up == ["0"]
    assert _consumer_text(status).endswith("4 dropped (stale), 3 run again (stale), 1 given up (stale)")


async def test_consumers_share_a_rerun_and_get_each_task_once(run, admin):
    await run.start(2)
    await run.play(1)
    held = await run.take(1, "slow")
    await run.commit(1)
    fresh = {"max_staleness": 0, "rerun": ["stale"]}
    await run.take(1, **fresh)
    assert tasks(await run.train(**fresh)) == tasks(await run.train("twin", **fresh)) == "0* 1"
    assert tasks(await run.train("lenient")) == "0 1"
    # It passes the rerun by while it holds the first group, and needs it only afterwards.
    assert tasks(await run.train("slow")) == "1"
    await admin.release(held)
    assert tasks(await run.train("slow", **fresh)) == "0*"
    assert (await run.job.status()).counts.total == 3


async def test_a_closed_job_runs_tasks_again_and_a_finished_one_says_that_it_cannot(run, admin):
    await run.start(2)
    await admin.close_job(run.id)
    saved = await admin.checkpoint(run.id, "t")
    await run.commit(1)
    await run.play(1)
    await run.commit(0, rolled_back=True)
    await admin.rewind(saved)
    assert not await run.take(1)
    await run.play(1)
    await run.commit(1)
    await run.play()
    assert tasks((await run.take(9)).groups) == "0* 1"

    await run.commit(0, rolled_back=True)
    await admin.rewind(saved)
    await admin.acknowledge(batch := await run.take(9))
    with pytest.raises(RollyardError, match=r"had finished before 1 of its tasks could be run again.*\['1'\]"):
        await run.take(9)
    assert (tasks(batch.groups), (await run.status()).given_up) == ("0*", {"rolled_back": 1})


async def test_what_is_not_a_checkpoint_of_the_job_is_refused(run, admin):
    await run.start(1)
    await run.play()
    await admin.acknowledge(await run.take(1))
    saved = await admin.checkpoint(run.id, "t")
    for garbage in ("", None, saved.encode(), saved[:-1], "x" * 10**6, saved.replace(":t:", ":../t:")):
        with pytest.raises(RollyardError, match="is not a checkpoint") as raised:
            await admin.rewind(garbage)
        assert len(str(raised.value)) < 300
    other = await Driver.start(admin)
    for changed in (saved.replace(run.id, other.id), saved.replace(":t:", ":u:"), saved[:-32] + "0" * 32):
        with pytest.raises(RollyardError, match="no such checkpoint"):
            await admin.rewind(changed)
    for reasons in ("stale", ["old"]):
        with pytest.raises(RollyardError, match="rerun"):
            await run.take(1, rerun=reasons)

    await admin.remove_consumer(run.id, "t")
    await run.take(1, split="validation")
    with pytest.raises(RollyardError, match="now reads the split 'validation'"):
        await admin.rewind(saved)
    await admin.remove_consumer(run.id, "t")
    await admin.rewind(f"{saved}\n")
    assert (await run.status()).acknowledged == 1

    await admin.delete_job(run.id)
    with pytest.raises(RollyardError, match="there is no job"):
        await admin.rewind(saved)
    await admin.create_job(run.job.name, {"config": {"command": ["a"]}, "tasks": {"keepOpen": True}}, job_id=run.id)
    with pytest.raises(RollyardError, match="no such checkpoint"):
        await admin.rewind(saved)


@pytest.mark.parametrize(("priority", "first"), [(0, "0*"), (1000, "1")], ids=["ahead", "highest"])
async def test_a_rerun_does_not_wait_for_the_rest_of_the_data_set(run, admin, priority, first):
    """Or a run that ends early would never train on it, and the ledger would hold a claim for each until then."""
    await run.start(0)
    await admin.add_tasks(run.id, [{}] * 3, priority=priority)
    await run.play(1)
    await run.commit(1)
    fresh = {"max_staleness": 0, "rerun": ["stale"], "max_unconsumed": 1}
    assert not await run.take(1, **fresh)
    await run.play()
    [group] = (await run.take(1, **fresh)).groups
    assert tasks([group]) == first
