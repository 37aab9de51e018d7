"""Jobs with `keepSuccessesOf`, driven by hand."""

import uuid

import pytest

from rollyard import AsyncRolloutStore, RollyardError, Task
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.sample_job import TASKS as SAMPLE_TASKS
from tests.support.sample_job import sample_job
from tests.support.servers import ADMIN_KEY, ServerProcess, chosen_redis
from tests.support.upstream import until

OF_THE_COPY = {"id", "job", "job_id", "sequence", "finished_at", "kept_from"}
TASKS = [Task(input={"n": n}, task_id=str(n), group_id=f"g{n}") for n in range(5)]


async def create(store, name, namespace="team-a", **spec):
    spec = {"config": {"command": ["agent"], "maxAttempts": 1}, "tasks": {"keepOpen": True}, "parallelism": 999} | spec
    return Driver(store, await store.create_job(name, spec, namespace=namespace))


async def start(store, name, tasks=TASKS, **spec):
    job = await create(store, name, **spec)
    await store.add_tasks(job.id, tasks)
    await store.close_job(job.id)
    return job


async def succeed(job):
    for lease in await job.lease():
        await job.finish(lease, {"reward": 0.25})


def content(rollouts):
    return [each.model_dump(mode="json", exclude=OF_THE_COPY) for each in rollouts]


@pytest.fixture
def name():
    return f"job-{uuid.uuid4().hex[:8]}"


async def test_only_whole_groups_of_unchanged_tasks_are_kept(admin, name):
    old = await start(admin, name, samplesPerTask=2)
    for number, lease in enumerate(await old.lease()):
        await old.post(lease, "steps", {"steps": [{"kind": "event", "name": f"of {number}"}]})
        await http("PUT", f"{old.runner.url}/v1/attempt/artifacts/file", lease.token, b"%d" % number)
        await old.finish(lease, {"reward": number / 10, "output": number}, exit_code=int(number == 3))
    await admin.exclude_rollout(f"{old.id}.4", "cheated")
    before = await old.rollouts()

    changed = TASKS[3].model_copy(update={"input": {"n": "other"}})
    tasks = [TASKS[4], *TASKS[:3], changed, Task(input={"n": 5})]
    new = await start(admin, name, tasks, samplesPerTask=2, keepSuccessesOf=name, image="another")
    leases = await new.lease(wait_seconds=20)
    assert [lease.rollout_id for lease in leases] == [f"{new.id}.{number}" for number in range(4, 12)]
    await admin.delete_job(old.id)

    rollouts, originals = await new.rollouts(), before[8:] + before[:2]
    assert content(rollouts[:4]) == content(originals)
    assert [each.kept_from for each in rollouts] == [each.id for each in originals] + [None] * 8
    assert await admin.get_artifact(f"{new.id}.1", "file") == b"9"
    for lease in leases:
        await new.finish(lease, {"reward": 0})
    status = await new.status()
    assert (status.phase, status.kept, status.counts.succeeded, status.counts.queued) == ("Complete", 4, 12, 0)
    assert status.mean_reward == pytest.approx(1.8 / 12)
    assert len((await admin.take_groups(new.id, "trainer", 9)).groups) == 6


async def test_model_calls_and_verifiers_attempts_are_kept_too(admin, name):
    old = await sample_job(admin)
    await admin.cancel_job(old.id)
    before, spec = await old.rollouts(), (await old.status()).spec
    new = Driver(admin, await admin.create_job(name, spec.model_copy(update={"keep_successes_of": old.id})))
    await admin.add_tasks(new.id, SAMPLE_TASKS)
    await new.next()
    kept = [each for each in await new.rollouts() if each.kept_from]
    assert content(kept) == content(before[2:4])
    assert (len(kept[0].steps), kept[0].policy_version) == (2, 3)
    assert await admin.list_attempts(kept[1].id) == await admin.list_attempts(before[3].id)


async def test_another_number_of_samples_is_another_task(admin, name):
    await succeed(await start(admin, name, samplesPerTask=2))
    new = await start(admin, name, keepSuccessesOf=name)
    assert len(await new.lease(wait_seconds=20)) == 5


async def test_a_job_that_was_replaced_before_it_had_its_tasks_passes_its_source_on(admin, name):
    first = await start(admin, name, verifier=VERIFIER)
    await succeed(first)
    await succeed(first)
    second = await start(admin, name, TASKS[:2], keepSuccessesOf=name, verifier=VERIFIER)
    await admin.wait_for_job(second.id, timeout=20)
    await admin.exclude_rollout(f"{second.id}.1", "cheated")
    await admin.cancel_job((await create(admin, name, keepSuccessesOf=name, verifier=VERIFIER)).id)

    last = await start(admin, name, keepSuccessesOf=name, verifier=VERIFIER)
    assert (await last.next()).rollout_id == f"{last.id}.1"
    assert [each.kept_from for each in await last.rollouts()] == [
        f"{first.id}.{n}" if n != 1 else None for n in range(5)
    ]
    assert [each.stage for each in await admin.list_attempts(f"{last.id}.0")] == ["agent", "verifier"]


async def test_what_cannot_be_kept_from_is_refused(admin, name):
    old = await start(admin, name)
    nameless = await start(admin, name, namespace=None)
    for source, namespace in [(name, "team-b"), (old.id, "team-b"), (old.id, None), (nameless.id, "team-a")]:
        with pytest.raises(RollyardError, match=r"no earlier job .* deleted") as refusal:
            await create(admin, name, namespace, keepSuccessesOf=source)
        assert refusal.value.code == "invalid"
    with pytest.raises(RollyardError, match=r"model\.name is not"):
        await create(admin, name, keepSuccessesOf=name, model={"name": "other"})
    with pytest.raises(RollyardError, match="hiddenFields is not"):
        await create(admin, name, keepSuccessesOf=name, tasks={"keepOpen": True, "hiddenFields": ["n"]})
    with pytest.raises(RollyardError, match="has a verifier"):
        await create(admin, name, keepSuccessesOf=name, verifier=VERIFIER)


async def test_the_solutions_scores_do_not_pass_for_an_agents(admin, name):
    tasks = {"harbor": "tasks", "keepOpen": True}
    await create(admin, name, tasks=tasks | {"oracle": True})
    with pytest.raises(RollyardError, match=r"tasks\.oracle is not"):
        await create(admin, name, tasks=tasks, keepSuccessesOf=name)


async def test_the_old_job_cannot_be_deleted_while_it_is_needed(admin, name):
    old = await start(admin, name)
    await succeed(old)
    new = await create(admin, name, keepSuccessesOf=name)
    with pytest.raises(RollyardError, match="still copying"):
        await admin.delete_job(old.id)
    await admin.add_tasks(new.id, TASKS)
    await admin.close_job(new.id)
    status = await admin.wait_for_job(new.id, timeout=20)
    assert (status.phase, status.kept) == ("Complete", 5)
    await admin.delete_job(old.id)
    # The request can still be repeated.
    await admin.create_job(name, status.spec, job_id=new.id, namespace="team-a")


@pytest.mark.heavy
@pytest.mark.long
async def test_archived_successes_count_and_an_expired_job_fails_the_new_one(tmp_path, name):
    keeping = {"archive_url": tmp_path / "archive", "archive_after_seconds": 0, "retention_seconds": 1}
    many = [Task(input={"n": n}, group_id=f"g{n}") for n in range(230)]
    with chosen_redis(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", **keeping) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:

            async def archived():
                return not redis.client.keys("*:rollouts")

            old = await create(store, name)
            await store.add_tasks(old.id, many)
            await succeed(old)
            await until(archived)
            new = await create(store, name, keepSuccessesOf=name)
            await store.add_tasks(new.id, many)
            await until(archived)
            assert content(await new.rollouts()) == content(await old.rollouts())
            assert [each.kept_from for each in await new.rollouts()] == [each.id for each in await old.rollouts()]

            async def expired():
                return len(await store.list_jobs()) == 1

            await store.close_job(old.id)
            await until(expired)
            await store.add_tasks(new.id, [{"n": "late"}])
            status = await store.wait_for_job(new.id, timeout=20)
            assert (status.phase, status.kept) == ("Failed", 230)
            assert "cannot be copied: it has been deleted, by hand or when its retention ended" in status.message
