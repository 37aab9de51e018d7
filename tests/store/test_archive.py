import asyncio
import shutil
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollyard import AsyncRolloutStore, RollyardError, Task
from rollyard.schemas.columns import SCHEMA
from rollyard.schemas.runner import Report
from rollyard.store.archive.files import Files
from rollyard.store.archive.segments import runs
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.upkeep.archiver import _one_segment
from tests.support import s3
from tests.support.columns import to_record, with_repeats
from tests.support.compact import episode
from tests.support.jobs import Driver, http
from tests.support.sample_job import TASKS, everything, sample_job
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, start, until


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path) as process:
        yield process


@pytest.fixture
def serving(redis, tmp_path):
    @asynccontextmanager
    async def serve(**settings):
        settings = {"archive_url": tmp_path / "archive", "archive_after_seconds": 0, "lease_seconds": 3} | settings
        with ServerProcess(redis.url, tmp_path / "log", **settings) as server:
            async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY, patience=20) as store:
                store.server = server
                yield store

    return serve


@pytest.fixture(params=["volume", pytest.param("s3", marks=pytest.mark.heavy)])
def archive_url(request, tmp_path, monkeypatch):
    with ExitStack() as stack:
        for name, value in s3.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
        (folder := tmp_path / "storage").mkdir()
        yield str(folder) if request.param == "volume" else stack.enter_context(s3.S3Process(folder)).url


def files(url):
    system, root = pyarrow.fs.FileSystem.from_uri(str(url))
    found = system.get_file_info(pyarrow.fs.FileSelector(root, recursive=True, allow_not_found=True))
    return system, sorted(info.path for info in found if info.is_file)


def in_redis(redis, job):
    return redis.client.hlen(keys.key(job.id, "rollouts"))


async def finish_all(job, padding=0):
    while leases := await job.lease(expires=False):
        result = f'{{"reward": 1, "output": "{"x" * padding}"}}'
        await job.runner.finish([Report(id=lease.id, exit_code=0, result=result) for lease in leases])


async def test_every_read_is_the_same_after_the_move(serving, redis, archive_url):
    async with serving(archive_url="") as store:
        job = await sample_job(store)
        before = await everything(store, job.id)
        groups = await store.add_tasks(job.id, TASKS)
    async with serving(archive_url=archive_url) as store:
        # The last group is still running.
        await until(lambda: in_redis(redis, job) == 2)
        assert {field.split(b".")[0] for field in redis.client.hkeys(keys.key(job.id, "data"))} <= {
            b"labels",
            b"row",
            b"6",
        }
        assert await everything(store, job.id) == before
        assert await store.add_tasks(job.id, TASKS) == groups
        with pytest.raises(RollyardError, match="other content"):
            await store.add_tasks(job.id, [Task(input={}, group_id=TASKS[0].group_id)])

        system, paths = files(archive_url)
        table = pq.read_table(paths, filesystem=system).drop_columns("stored")
        assert table.schema.equals(SCHEMA)
        assert sorted(map(to_record, table.to_pylist()), key=lambda record: record["id"]) == before["rollouts"][:6]

        await store.delete_job(job.id)
        assert (files(archive_url)[1], redis.client.keys(f"*{job.id}*")) == ([], [])


@pytest.mark.heavy
async def test_a_long_episode_is_archived_without_its_repeats(serving, redis, tmp_path):
    async with serving() as store, ScriptedModel().serving() as model:
        job, lease, _ = await start(store, model, expires=False)
        requests = [call["request"] for call in episode(20, 25_000)]
        for request in requests:
            await http("POST", f"{job.runner.url}/v1/chat/completions", lease.model_key, request)
        await job.finish(lease, {"reward": 1})
        await until(lambda: not in_redis(redis, job))
        [rollout] = await job.rollouts()
    assert [step.request for step in rollout.steps] == requests
    table = pq.read_table(tmp_path / "archive" / job.id)
    assert table.nbytes < 3 * 20 * 25_000
    assert to_record(with_repeats(table.to_pylist()[0])) == rollout.model_dump(mode="json")


def test_a_segment_of_long_episodes_ends_early_and_between_groups():
    states = [{"group": number - number % 3, "tries": [{"bytes": 16 << 20}]} for number in range(12)]
    rollouts = [StoredRollout(number, state) for number, state in enumerate(states)]
    assert (_one_segment(rollouts), _one_segment(rollouts[:3])) == (rollouts[:6], rollouts[:3])


@pytest.mark.parametrize("crash", ["before the commit", "during the eviction"])
@pytest.mark.heavy
async def test_a_crash_mid_move_loses_and_doubles_nothing(serving, redis, tmp_path, crash):
    async with serving(archive_url="") as store:
        job = await sample_job(store)
        before = await everything(store, job.id)
    # Redis refuses the step that the server is to die at.
    refused = "zadd" if crash == "before the commit" else "xdel"
    redis.client.execute_command("ACL", "SETUSER", "default", f"-{refused}")
    redis.client.execute_command("ACL", "SETUSER", "default", f"(+{refused} ~*{{registry}}*)")
    async with serving() as store:
        await until(lambda: redis.client.hget(keys.key(job.id, "job"), "archive_error"))
    assert (len(files(tmp_path / "archive")[1]), in_redis(redis, job)) == (1, 8)
    redis.client.execute_command("ACL", "SETUSER", "default", "+@all")
    async with serving(archive_after_seconds=0.1) as store:
        await until(lambda: in_redis(redis, job) == 2)
        assert await everything(store, job.id) == before
    assert pq.read_table(tmp_path / "archive" / job.id).num_rows == 6


@pytest.mark.heavy
async def test_a_full_redis_says_why_and_the_archive_frees_it(serving, redis, tmp_path):
    async def message():
        return (await job.status()).message or ""

    async def says(*causes):
        return all(cause in text for text in [await message()] for cause in causes)

    (tmp_path / "archive").write_text("not a folder")
    async with serving(archive_after_seconds=600) as store:
        job = await Driver.start(store, [{}] * 300, parallelism=64)
        redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] + 3_000_000)
        await finish_all(job, padding=30_000)
        await until(lambda: says("Redis is full", "cannot be archived"))
        assert 0 < (await job.status()).counts.succeeded < 300
        (tmp_path / "archive").unlink()
        async with asyncio.timeout(60):
            while not (await job.status()).finished:
                await finish_all(job, padding=30_000)
                await asyncio.sleep(0.1)
        assert [len(rollout.output) for rollout in await job.rollouts()] == [30_000] * 300


@pytest.mark.heavy
async def test_a_redis_that_is_full_of_queued_tasks_still_works_through_them(serving, redis):
    async with serving(archive_after_seconds=600) as store:
        job = await Driver.start(store, [{}] * 2, samplesPerTask=3, parallelism=4)
        redis.client.config_set("maxmemory", 1)
        first = await job.lease(2)
        assert (len(first), await job.lease()) == (2, [])
        for lease in first:
            await job.finish(lease)
        for _ in range(4):
            await job.finish(await job.next())
        assert (await job.status()).phase == "Complete"


async def test_retention_deletes_an_ended_job_and_a_lost_file_is_named(serving, redis, tmp_path):
    async with serving(retention_seconds=0.5) as store:
        job = await Driver.start(store, close=False)
        await finish_all(job)
        await until(lambda: not in_redis(redis, job))
        [path] = files(tmp_path / "archive")[1]
        shutil.move(path, tmp_path / "aside")
        with pytest.raises(RollyardError, match=f"{Path(path).name} is missing"):
            await job.rollouts()
        whole = (tmp_path / "aside").read_bytes()
        last = pq.read_metadata(tmp_path / "aside").row_group(0).to_dict()["columns"]
        [at] = [column["data_page_offset"] for column in last if column["path_in_schema"] == "stored.state"]
        for damaged in (
            whole[:-9],
            whole[: at - 9] + b"damage" + whole[at - 3 :],
            whole[:at] + b"x" * 9 + whole[at + 9 :],
        ):
            Path(path).write_bytes(damaged)
            with pytest.raises(RollyardError, match=f"{Path(path).name} is missing or damaged"):
                await job.rollouts()
        table = pq.read_table(tmp_path / "aside")
        pq.write_table(table.replace_schema_metadata({keys.FORMAT_KEY: "99"}), path)
        with pytest.raises(RollyardError, match=r"format 99.*upgrade"):
            await job.rollouts()
        await store.close_job(job.id)
        await until(lambda: not redis.client.keys(f"*{job.id}*"))
        assert (files(tmp_path / "archive")[1], await store.list_jobs()) == ([], [])


@pytest.mark.heavy
@pytest.mark.long
async def test_memory_and_keys_level_off_over_fifty_batches(serving, redis):
    levels = []
    async with serving() as store:
        job = await Driver.start(store, [], close=False, samplesPerTask=8, parallelism=256)
        for _ in range(50):
            await store.add_tasks(job.id, [{"text": "x" * 1000}] * 32)
            await finish_all(job, padding=4000)
            await store.acknowledge(await store.take_groups(job.id, "trainer", 32))
            await until(lambda: not in_redis(redis, job))
            pages = int(Path(f"/proc/{store.server.process.pid}/statm").read_text().split()[1])
            held = redis.client.keys()
            levels.append((sum(redis.client.memory_usage(key, samples=0) for key in held), len(held), pages * 4096))
        slow = await store.take_groups(job.id, "slow", 1600, steps=False)
    print(*levels[9::10], sep="\n")
    assert len({rollout.id for group in slow.groups for rollout in group.rollouts}) == 50 * 256
    # Unarchived, the last 25 batches would add 30 MB.
    redis_bytes, key_count, server_bytes = (late - middle for middle, late in zip(levels[24], levels[49], strict=True))
    assert (redis_bytes < 100_000, key_count, server_bytes < 15_000_000) == (True, 0, True)


@given(st.sets(st.integers(0, 200), min_size=1))
def test_a_segments_runs_cover_its_numbers_and_exactly_if_they_are_few(values):
    found = runs(values)
    covered = [value for low, high in found for value in range(low, high + 1)]
    assert len(found) <= 8
    assert set(covered) >= values
    assert len(found) == 8 or covered == sorted(values)


async def test_an_archive_error_that_has_passed_is_forgotten(serving, redis):
    async with serving(archive_after_seconds=1) as store:
        job = await Driver.start(store)
        redis.client.hset(keys.key(job.id, "job"), "archive_error", "Redis was away")
        await until(lambda: not redis.client.hexists(keys.key(job.id, "job"), "archive_error"))


def test_a_deletion_that_leaves_a_file_is_to_be_repeated(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/segment.parquet").touch()
    archive = Files(str(tmp_path))
    monkeypatch.setattr(archive, "delete", lambda _: None)
    with pytest.raises(RollyardError, check=lambda error: error.code == "unavailable"):
        archive.delete_job("job")
    monkeypatch.undo()
    archive.delete_job("job")
    assert not list(tmp_path.iterdir())
