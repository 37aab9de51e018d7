"""What a release has stored opens whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.store.redis.keys import FORMAT
from tests.formats.long_job import digest_of_calls
from tests.store.test_kept_successes import content
from tests.store.test_rescoring import episodes, score_all
from tests.store.test_rewinds import tasks
from tests.support.jobs import Driver
from tests.support.sample_job import TASKS, everything

HERE = Path(__file__).parent


def as_far_as(found, expected):
    """Without the fields that later versions have added to the models."""
    if isinstance(found, dict) and isinstance(expected, dict) and expected:
        return {name: as_far_as(value, expected[name]) for name, value in found.items() if name in expected}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(as_far_as, found, expected))
    return found


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
async def test_a_data_directory_reads_whole_and_its_jobs_go_on(number, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_ARCHIVE_AFTER_SECONDS", "1e9")
    jobs = json.loads((HERE / f"{number}/expected.json").read_text())
    async with AsyncRolloutStore.open(shutil.copytree(HERE / f"{number}/data", tmp_path / "data")) as store:
        assert {job.job_id for job in await store.list_jobs()} == set(jobs)
        for job_id, expected in jobs.items():
            assert as_far_as(await everything(store, job_id), expected) == expected
            assert (await store.add_tasks(job_id, TASKS))[1].rollout_ids == [f"{job_id}.2", f"{job_id}.3"]

            job = Driver(store, await store.get_job(job_id))
            # It may be lost and run again, since it was live while no server was.
            (live,) = await job.runner.live_leases()
            await job.finish(live)
            while (await job.status()).counts.queued:
                await job.finish(await job.next(), {"reward": 1})
            assert [rollout.reward for rollout in await job.rollouts()][-2:] == [1, 1]
            batch = await store.take_groups(job_id, "trainer", 9, on_failure="keep")
            assert [group.task_id for group in batch.groups] == ["t0", "t2", "t3"]


@pytest.mark.heavy
async def test_a_consumer_of_format_1_is_rewound_and_an_archived_task_is_run_again(tmp_path):
    async with AsyncRolloutStore.open(shutil.copytree(HERE / "1/data", tmp_path / "data")) as store:
        # One job is archived, and one is all in Redis.
        for found in await store.list_jobs():
            job = Driver(store, found)
            before = (await job.status()).consumers["trainer"]
            saved = await store.checkpoint(job.id, "trainer")
            await store.acknowledge(batch := await store.take_groups(job.id, "trainer", 1, on_failure="keep"))
            await store.rewind(saved)
            assert (await job.status()).consumers["trainer"].acknowledged == before.acknowledged > 0

            [group] = batch.groups
            for rollout in group.rollouts:
                await store.exclude_rollout(rollout.id, "to be run again")
            with pytest.raises(RollyardError, match="excluded"):
                await store.take_groups(job.id, "trainer", 1, rerun=["excluded"], timeout=0)
            rerun = (await job.rollouts())[-1]
            assert (rerun.state, rerun.task_id, rerun.input) == ("queued", group.task_id, group.rollouts[0].input)


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
async def test_a_long_episode_with_an_image_reads_whole(number, tmp_path):
    digests = json.loads((HERE / f"{number}/long/expected.json").read_text())
    async with AsyncRolloutStore.open(shutil.copytree(HERE / f"{number}/long/data", tmp_path / "data")) as store:
        assert {job_id: await digest_of_calls(store, job_id) for job_id in digests} == digests


@pytest.mark.heavy
@pytest.mark.parametrize("number", range(2, FORMAT + 1))
async def test_a_checkpoint_is_gone_back_to_with_its_reruns(number, tmp_path):
    checkpoints = json.loads((HERE / f"{number}/resumed/expected.json").read_text())
    async with AsyncRolloutStore.open(shutil.copytree(HERE / f"{number}/resumed/data", tmp_path / "data")) as store:
        for job_id, checkpoint in checkpoints.items():
            job = Driver(store, await store.get_job(job_id))
            await job.finish(await job.next())
            for _ in range(2):
                await store.acknowledge(batch := await store.take_groups(job_id, "t", 3, timeout=10))
                assert tasks(batch.groups) == "1 2* 3*"
                await store.rewind(checkpoint)
            status = (await job.status()).consumers["t"]
            assert (status.acknowledged, status.rerun, status.pending) == (1, {"rolled_back": 2}, 0)
            late = await store.take_groups(job_id, "late", 4, rerun=["rolled_back"], timeout=10)
            assert tasks(late.groups) == "0 1 2* 3"


@pytest.mark.heavy
@pytest.mark.parametrize("number", range(2, FORMAT + 1))
async def test_a_rescoring_goes_on(number, tmp_path):
    jobs = json.loads((HERE / f"{number}/rescored/expected.json").read_text())
    async with AsyncRolloutStore.open(shutil.copytree(HERE / f"{number}/rescored/data", tmp_path / "data")) as store:
        for job_id, expected in jobs.items():
            assert as_far_as(await episodes(store, job_id), expected) == expected
            job = Driver(store, await store.get_job(job_id))
            await score_all(job)
            assert [rollout.reward for rollout in await job.rollouts()] == [5, None, 5, 5, 7, None, None, None]
            assert await store.get_artifact(f"{job_id}.2", "out/patch") == b"\0\xff"


async def test_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(HERE / "1/data", tmp_path / "data")
    with next(folder.rglob("*.incr.aof")).open("ab") as log:
        log.write(b"*3\r\n$3\r\nSET\r\n$15\r\nrollyard:format\r\n$2\r\n99\r\n")
    with pytest.raises(RollyardError, match=r"format 99.*upgrade Rollyard"):
        await AsyncRolloutStore.open(folder)


@pytest.mark.heavy
async def test_successes_of_format_1_are_kept(tmp_path):
    async with AsyncRolloutStore.open(shutil.copytree(HERE / "1/data", tmp_path / "data")) as store:
        for found in await store.list_jobs():
            spec = found.spec.model_copy(update={"keep_successes_of": found.job_id})
            new = Driver(store, await store.create_job("replacement", spec))
            await store.add_tasks(new.id, TASKS)
            await new.next()
            kept = [each for each in await new.rollouts() if each.kept_from]
            assert content(kept) == content((await Driver(store, found).rollouts())[2:4])
            assert kept[0].steps
