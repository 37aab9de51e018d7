"""Jobs with `rescoreOf`, driven by hand."""

import asyncio
import json
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import aiohttp
import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.schemas.runner import Report
from rollyard.store.redis import keys
from rollyard.store.rescoring.copier import Copier
from rollyard.store.rescoring.episodes import episode_of
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.upkeep.reaper import Reaper
from tests.formats.long_job import digest_of_calls
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.sample_job import sample_job
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import HELLO, ScriptedModel, sdk, until

FORMATS = Path(__file__).parents[1] / "formats"
OF_THE_EPISODE = {"task_id", "group_id", "sample", "split", "attempt", "stop_reason", "truncated", "input", "output"}
OF_THE_EPISODE |= {"policy_version", "excluded", "steps"}


async def rescore(store, old_id, *, whole=True, namespace=None, **changes):
    old = await store.get_job(old_id)
    spec = {"rescoreOf": old_id, "tasks": {"keepOpen": True}, "verifier": VERIFIER, "model": old.spec.model}
    name = f"new-{uuid.uuid4().hex[:8]}"
    new = Driver(store, await store.create_job(name, spec | {"parallelism": 99} | changes, namespace=namespace))

    async def closed():
        return (await new.status()).closed

    if whole:
        await until(closed)
    return new


async def score_all(job, result='{"reward": 7}'):
    """Returns the leases."""
    seen = []
    while not (await job.status()).finished:
        leases = await job.lease(expires=False, wait_seconds=0.1)
        await job.runner.finish([Report(id=lease.id, exit_code=0, result=result) for lease in leases])
        seen += leases
    assert {lease.stage for lease in seen} <= {"verifier"}
    return seen


async def episodes(store, job_id):
    return [each.model_dump(mode="json", include=OF_THE_EPISODE) async for each in store.iter_rollouts(job_id)]


async def put_artifact(job, lease, name, content):
    url, headers = f"{job.runner.url}/v1/attempt/artifacts/{name}", {"authorization": f"Bearer {lease.token}"}
    async with aiohttp.request("PUT", url, data=content, headers=headers, raise_for_status=True):
        pass


async def test_the_new_job_has_the_episodes_whole_and_outlives_the_old(admin):
    old = await sample_job(admin)
    await admin.cancel_job(old.id)
    before = await old.rollouts(), await old.status(), await episodes(admin, old.id)
    new = await rescore(admin, old.id)
    leases = await score_all(new)
    assert (await old.rollouts(), await old.status(), await episodes(admin, old.id)) == before
    await admin.delete_job(old.id)

    assert await episodes(admin, new.id) == before[2]
    assert [each.reward for each in await new.rollouts()] == [7, None, 7, 7, 7, None, None, None]
    assert [each.state for each in await new.rollouts()] == [each.state for each in before[0]]
    assert json.loads(leases[1].input) == {"task": before[0][2].input, "output": 2, "stop_reason": "completed"}
    assert (leases[1].artifacts, leases[1].attempt, leases[1].model_key) == (["out/patch"], 1, None)
    assert await admin.get_artifact(f"{new.id}.2", "out/patch") == b"\0\xff"
    status = await new.status()
    assert (status.spec.rescore_of, status.mean_reward, status.usage.model_calls) == (old.id, 7, 0)
    assert (await admin.get_summary(new.id)).rollouts == 8
    batch = await admin.take_groups(new.id, "trainer", 9, on_failure="drop_rollouts")
    assert sorted([each.id.rpartition(".")[2] for each in group.rollouts] for group in batch.groups) == [
        ["2", "3"],
        ["4"],
    ]
    # A rescoring is a job like any other, so it can be rescored.
    again = await rescore(admin, new.id)
    await score_all(again)
    assert await episodes(admin, again.id) == before[2]


async def test_only_an_agent_that_was_passed_on_is_scored_and_nothing_stays_of_the_old_verifier(admin):
    config = {"maxAttempts": 1, "onFailure": "Verify"}
    options = {"config": config, "verifier": VERIFIER | {"maxAttempts": 1}, "parallelism": 99}
    old = await Driver.start(admin, [{"n": n} for n in range(6)], **options)
    agents = await old.lease(6, expires=False)
    await old.finish(agents[0], {"output": "a", "metrics": {"turns": 1}})
    verifier = await old.next(stage="verifier")
    await old.post(verifier, "steps", {"steps": [{"kind": "event", "name": "the old verifier's"}]})
    await put_artifact(old, verifier, "report", b"old")
    await old.finish(verifier, {"reward": 1, "output": "old", "metrics": {"checks": 2}})
    await old.finish(agents[1], exit_code=1)
    await old.finish(await old.next(stage="verifier"), exit_code=1)
    await old.finish(agents[2], ending="unrunnable", message="no such image")
    await old.finish(agents[3])
    await admin.cancel_rollouts([agents[4].rollout_id])
    await old.runner.fail_job("the cluster went")

    new = await rescore(admin, old.id)
    leases = await score_all(new)
    assert [json.loads(lease.input)["stop_reason"] for lease in leases] == ["completed", "crashed", "completed"]
    rollouts = await new.rollouts()
    assert [(each.state, each.reward, each.error and each.error.message) for each in rollouts] == [
        ("succeeded", 7, None),
        ("succeeded", 7, None),
        ("failed", None, "no such image"),
        ("succeeded", 7, None),
        ("cancelled", None, None),
        ("failed", None, "the cluster went"),
    ]
    assert (rollouts[0].metrics, rollouts[0].verifier_output, rollouts[0].artifacts) == ({"turns": 1}, None, {})
    attempts = await admin.list_attempts(rollouts[0].id)
    assert [(each.stage, each.steps) for each in attempts] == [("agent", []), ("verifier", [])]


def test_a_lost_episodes_verifier_leaves_no_gap_among_the_tries():
    tries = [{"stage": stage, "started": 1, "ended": 2, "entries": 1} for stage in ["agent", "verifier"] * 2]
    state = {"state": "succeeded", "stage": "verifier", "reward": "1", "tries": tries, "spent_lost": 1}
    state |= {"group": 5, "size": 1, "position": 5, "split": "a", "priority": 0, "added": 0}
    episode = episode_of(StoredRollout(5, state), "")
    assert episode.sources == {"5.1": "5.1", "5.1.1": "5.1.1", "5.2": "5.3", "5.2.1": "5.3.1"}
    assert not {"reward", "spent_lost"} & episode.state.keys()


async def test_a_verifier_has_the_tasks_image_only_if_asked_and_large_artifacts_either_way(admin):
    old = await Driver.start(admin, [{"image": "own"}], tasks={"imageField": "image"})
    agent = await old.next()
    files = {name: name.encode() * (3 << 20) for name in "abc"}
    for name, content in files.items():
        await put_artifact(old, agent, name, content)
    await old.finish(agent)
    for tasks, image in [({}, "grader"), ({"imageField": "image"}, "own")]:
        new = await rescore(admin, old.id, image="grader", tasks={"keepOpen": True} | tasks)
        assert [lease.image for lease in await score_all(new)] == [image]
        assert {name: await admin.get_artifact(f"{new.id}.0", name) for name in files} == files
        await admin.delete_job(new.id)
    await admin.delete_job(old.id)


async def test_an_agents_own_reward_is_never_the_new_one(admin):
    old = await Driver.start(admin)
    await old.finish(await old.next(), {"reward": 5, "output": "mine"})
    new = await rescore(admin, old.id)
    [lease] = await score_all(new, "{}")
    assert json.loads(lease.input) == {"task": {"q": 1}, "output": "mine", "stop_reason": "completed"}
    assert [(each.state, each.reward) for each in await new.rollouts()] == [("succeeded", None)]
    assert (await new.status()).rewarded == 0


async def test_a_judge_reads_the_transcript_and_cannot_reach_the_policy(admin):
    async with ScriptedModel().serving() as policy, ScriptedModel().serving() as judge:
        await policy.register(admin)
        await judge.register(admin)
        old = await Driver.start(admin, model={"name": policy.name})
        agent = await old.next()
        await sdk(old.runner.url, agent).chat.completions.create(model="any", messages=HELLO)
        await old.finish(agent)

        new = await rescore(admin, old.id, verifier=VERIFIER | {"transcript": True, "model": {"name": judge.name}})
        lease = await new.next()
        _, transcript = await http("GET", f"{new.runner.url}/v1/attempt/transcript", lease.token)
        assert [message["content"] for message in transcript["messages"]] == ["hello", "hi"]
        url = f"{new.runner.url}/v1/chat/completions"
        assert (await http("POST", url, lease.model_key, {"model": "any", "messages": HELLO}))[0] == 200
        assert (await http("POST", url, lease.model_key, {"model": policy.name, "messages": HELLO}))[0] == 400
        assert (len(policy.requests), len(judge.requests)) == (1, 1)
        await admin.cancel_job(new.id)

    await admin.remove_model(policy.name)
    assert len(await score_all(await rescore(admin, old.id))) == 1


async def test_what_cannot_be_copied_is_refused(admin):
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}
    old = await admin.create_job("of-a-team", spec, namespace="a")
    for changes, message in [
        ({"namespace": "b"}, "there is no job .* in namespace b"),
        ({"namespace": None}, "there is no job"),
        ({"rescoreOf": str(uuid.uuid4())}, "there is no job"),
        ({"model": {"name": "other"}}, "remove model"),
        ({"verifier": None}, "needs a verifier"),
        ({"verifier": VERIFIER | {"sameContainer": True}}, "containers are gone"),
        ({"tasks": {"inline": [{}]}}, "copies all of that job's tasks"),
        ({"tasks": {"keepOpen": True, "imageField": "image"}}, "imageField"),
    ]:
        with pytest.raises(RollyardError, match=message):
            await rescore(admin, old.job_id, **{"namespace": "a"} | changes)
    of_the_release = await admin.create_job("of-the-release", spec)
    with pytest.raises(RollyardError, match=r"there is no job .* in namespace a"):
        await rescore(admin, of_the_release.job_id, namespace="a")
    new = await rescore(admin, old.job_id, namespace="a")
    assert (await new.status()).phase == "Complete"
    with pytest.raises(RollyardError, match="runs no agent"):
        await admin.add_tasks(new.id, [{}])


@pytest.mark.heavy
@pytest.mark.parametrize("folder", ["1", "2"])
async def test_a_released_format_is_rescored_from_redis_and_the_archive(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_ARCHIVE_AFTER_SECONDS", "1e9")
    async with AsyncRolloutStore.open(shutil.copytree(FORMATS / folder / "data", tmp_path / "data")) as store:
        for old in await store.list_jobs():
            expected = await episodes(store, old.job_id)
            # Its agent is still running.
            expected[6] |= {"attempt": 0, "steps": [], "policy_version": None}
            new = await rescore(store, old.job_id)
            await store.delete_job(old.job_id)
            await score_all(new)
            assert await episodes(store, new.id) == expected
            assert [each.reward for each in await new.rollouts()] == [7, None, 7, 7, 7, None, None, None]
            assert await store.get_artifact(f"{new.id}.2", "out/patch") == b"\0\xff"


@pytest.mark.heavy
@pytest.mark.long
async def test_a_long_episode_with_an_image_is_copied_token_for_token(tmp_path):
    digests = json.loads((FORMATS / "2/long/expected.json").read_text())
    async with AsyncRolloutStore.open(shutil.copytree(FORMATS / "2/long/data", tmp_path / "data")) as store:
        for job_id, digest in digests.items():
            new = await rescore(store, job_id)
            await score_all(new)
            assert await digest_of_calls(store, new.id) == digest


@pytest.mark.heavy
@pytest.mark.long
async def test_a_large_archived_job_is_copied_once_by_two_replicas_a_little_ahead_of_its_verifiers(tmp_path):
    settings = {"archive_url": tmp_path / "archive", "archive_after_seconds": 0, "lease_seconds": 3}
    with (
        RedisProcess(tmp_path) as redis,
        ServerProcess(redis.url, tmp_path / "log", **settings) as server,
        ServerProcess(redis.url, tmp_path / "log", **settings) as other,
    ):
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
            old = await Driver.start(store, [{"n": n} for n in range(200)], samplesPerTask=7, parallelism=256)
            while leases := await old.lease(expires=False):
                outputs = {lease.id: json.dumps({"output": lease.rollout_id}) for lease in leases}
                await old.runner.finish([Report(id=id_, exit_code=0, result=text) for id_, text in outputs.items()])
            await until(lambda: not redis.client.hlen(keys.key(old.id, "rollouts")))
            expected = await episodes(store, old.id)

            new, orphan = [await rescore(store, old.id, whole=False) for _ in range(2)]
            await until(lambda: redis.client.hlen(keys.key(new.id, "rollouts")) >= 200)
            await asyncio.sleep(2.5)
            status = await store.close_job(new.id)
            assert (status.counts.total, status.closed) == (210, False)
            with pytest.raises(RollyardError, match="still copying"):
                await store.delete_job(old.id)
            scoring = asyncio.create_task(score_all(new))
            await until(lambda: int(redis.client.hget(keys.key(new.id, "job"), "total")) > 700)
            other.kill()
            assert len(await scoring) == 1400
            await until(lambda: not redis.client.exists(keys.key(new.id, "rollouts"), keys.key(new.id, "data")))

            # As retention would take it.
            redis.client.unlink(*(keys.key(old.id, name) for name in keys.JOB_KEYS))
            failed = await store.wait_for_job(orphan.id, timeout=30)
            assert (failed.phase, "cannot be copied" in failed.message) == ("Failed", True)
            assert await episodes(store, new.id) == expected
    assert "Traceback" not in server.log.read_text()


async def test_a_job_that_is_no_rescoring_is_read_once_and_then_costs_nothing():
    jobs = SimpleNamespace(by_id=AsyncMock(return_value=SimpleNamespace(spec=SimpleNamespace(rescore_of=None))))
    link = SimpleNamespace(call=AsyncMock(return_value=[b"plain"]))
    attempts = SimpleNamespace(reap=AsyncMock(return_value="ticks"), beat_seconds=0.002)
    shares = SimpleNamespace(has=lambda *_: True, api_is_up=True)
    copier = Copier(None, jobs, None, None, shares)
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(each.run_forever())
            for each in (copier, Reaper(link, jobs, attempts, shares, copier.consider))
        ]
        await until(lambda: attempts.reap.await_count > 5)
        for task in tasks:
            task.cancel()
    jobs.by_id.assert_awaited_once_with("plain")


@pytest.mark.heavy
@pytest.mark.long
async def test_another_replica_goes_on_with_the_copy_of_one_that_is_killed(tmp_path):
    with RedisProcess(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "first") as first:
        async with AsyncRolloutStore.connect(first.url, key=ADMIN_KEY) as store:
            old = await Driver.start(store, [{"n": n} for n in range(3)], samplesPerTask=200, parallelism=256)
            while leases := await old.lease(expires=False):
                await old.runner.finish([Report(id=lease.id, exit_code=0) for lease in leases])
            new = await rescore(store, old.id, whole=False)
        first.kill()
        with ServerProcess(redis.url, tmp_path / "second") as second:
            async with AsyncRolloutStore.connect(second.url, key=ADMIN_KEY) as store:
                job = await store.get_job(new.id)
                assert not job.closed
                assert len(await score_all(Driver(store, job))) == 600
