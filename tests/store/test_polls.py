"""Runners that wait for work: who is woken, and that none is left waiting beside work."""

import asyncio
import random

import pytest

from rollyard.schemas.runner import LeaseRequest
from rollyard.store.attempts.polls import Leased, Polls
from rollyard.store.redis import wakes as wakes_module
from rollyard.store.redis.wakes import Wakes
from tests.support.jobs import Driver


class Job:
    """Stands in for Redis, for several replicas. With no rechecks, a wake that is lost leaves a runner waiting."""

    def __init__(self, replicas, seed=0):
        self.wakes = [Wakes(None) for _ in range(replicas)]
        self.polls = [Polls(wakes) for wakes in self.wakes]
        self.random = random.Random(seed)
        self.queued = self.looks = 0
        self.is_over = False

    def add(self, count):
        self.queued += count
        for wakes in self.wakes:
            for waiter in wakes._waiters.get("job:work", ()):
                waiter.set()

    def runner(self, replica=0, limit=1, has_gone=lambda: False):
        async def lease():
            await turns(self.random.randrange(4))
            if has_gone():
                return None
            self.looks += 1
            taken = min(limit, self.queued)
            self.queued -= taken
            leased = Leased([None] * taken, self.is_over, self.queued)
            await turns(self.random.randrange(4))
            return leased

        asked = LeaseRequest(limit=limit, wait_seconds=30)
        return asyncio.create_task(self.polls[replica].wait_for_leases("job", ["agent"], asked, lease))

    async def settle(self):
        await turns(300)

    async def stop(self, runners):
        for wakes in self.wakes:
            wakes.stop()
        async with asyncio.timeout(10):
            await asyncio.wait(runners)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
def no_rechecks(monkeypatch):
    monkeypatch.setattr(wakes_module, "_RECHECK_SECONDS", 3600)


@pytest.mark.parametrize(("replicas", "tasks", "most_looks"), [(1, 1, 1), (1, 200, 400), (3, 1, 3), (3, 200, 400)])
async def test_a_task_wakes_one_runner_in_each_replica_and_a_burst_at_most_two_for_each(
    no_rechecks, replicas, tasks, most_looks
):
    job = Job(replicas)
    runners = [job.runner(n % replicas) for n in range(900)]
    await job.settle()
    job.looks = 0
    job.add(tasks)
    await job.settle()
    assert sum(runner.done() for runner in runners) == tasks
    assert job.looks <= most_looks
    job.is_over = True
    job.add(0)
    await job.settle()
    assert all(runner.done() for runner in runners)
    await job.stop(runners)


@pytest.mark.parametrize("seed", range(30))
async def test_no_runner_waits_beside_work_whoever_comes_and_goes(no_rechecks, seed):
    job, runners, gone = Job(2, seed), [], set()
    choose = job.random
    for _ in range(8):
        for _ in range(10):
            match choose.choice(["come", "come", "add", "go", "cancel"]):
                case "come":
                    number = len(runners)
                    runners.append(job.runner(choose.randrange(2), choose.choice([1, 3]), lambda n=number: n in gone))
                case "add":
                    job.add(choose.randint(1, 3))
                case "go" if runners:
                    gone.add(choose.randrange(len(runners)))
                case "cancel" if runners:
                    choose.choice(runners).cancel()
            await turns(choose.randrange(4))
        await job.settle()
        assert not job.queued or all(runner.done() for runner in runners)
    await job.stop(runners)


async def test_a_burst_reaches_every_waiting_runner_and_none_that_has_left(admin):
    job = await Driver.start(admin, [], close=False, parallelism=100)
    leaving = [asyncio.create_task(job.next()) for _ in range(3)]
    await job.lease(wait_seconds=0.05)
    waiting = [asyncio.create_task(job.next()) for _ in range(20)]
    for runner in leaving:
        runner.cancel()
    await job.lease(wait_seconds=0.05)
    await admin.add_tasks(job.id, [{}] * 25)
    assert len({lease.id for lease in await asyncio.gather(*waiting)}) == 20
    assert (await job.status()).counts.running == 20


async def test_a_limit_of_0_gives_what_the_request_was_given_and_starts_nothing(admin):
    job = await Driver.start(admin, [{}] * 3, parallelism=3)
    async with asyncio.timeout(20):
        assert await job.lease(0, id="poll", wait_seconds=30) == []
    leases = await job.lease(2, id="poll")
    assert await job.lease(0, id="poll") == leases
    assert (await job.status()).counts.running == 2
