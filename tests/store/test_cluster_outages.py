"""While one node of a Redis Cluster is away, only its jobs wait."""

import asyncio
import signal
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from rollyard import AsyncRolloutStore
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisClusterProcesses, ServerProcess
from tests.support.upstream import HELLO, ScriptedModel, until, vllm_reply

pytestmark = pytest.mark.heavy
REGISTRY_NODE, INDEX_NODE, PLAIN_NODE = range(3)
# Well under the 30 s after which a call to a frozen node fails.
PATIENCE_SECONDS = 20


@pytest.fixture
async def scene(tmp_path):
    (archive := tmp_path / "archive").mkdir()
    settings = {"lease_seconds": 2, "archive_url": archive, "archive_after_seconds": 0}
    with RedisClusterProcesses(tmp_path) as cluster, ServerProcess(cluster.url, tmp_path / "log", **settings) as server:
        async with (
            AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store,
            ScriptedModel().serving() as model,
            ScriptedModel().serving() as second,
        ):
            second.answer = lambda request: model.answer(request)
            await model.register(store, endpoints=[model.url, second.url])
            yield SimpleNamespace(
                cluster=cluster, server=server, store=store, model=model, second=second, archive=archive
            )
    assert "Traceback" not in server.log.read_text()


async def job_on(scene, index, samples, **spec):
    job_id = scene.cluster.job_id_on(index)
    spec |= {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "parallelism": samples}
    job = Driver(scene.store, await scene.store.create_job(f"job-{uuid.uuid4().hex[:8]}", spec, job_id=job_id))
    await scene.store.add_tasks(job.id, [{"n": n} for n in range(samples)])
    return job


def call(scene, lease):
    return http("POST", f"{scene.server.url}/v1/chat/completions", lease.model_key, {"messages": HELLO})


@asynccontextmanager
async def away(node, how, seconds=PATIENCE_SECONDS):
    node.kill() if how == "killed" else node.process.send_signal(signal.SIGSTOP)
    try:
        async with asyncio.timeout(seconds):
            yield
    finally:
        node.start() if how == "killed" else node.process.send_signal(signal.SIGCONT)


async def lease_runs_out_and_rollout_is_archived(scene, job):
    abandoned = await job.next()
    again = await job.next(expires=False)
    assert (again.rollout_id, again.attempt) == (abandoned.rollout_id, 2)
    await job.finish(again, {"reward": 1})
    await until(lambda: list(scene.archive.glob(f"**/{job.id}/*.parquet")))


@pytest.mark.parametrize(
    ("index", "how"),
    [
        (PLAIN_NODE, "frozen"),
        pytest.param(PLAIN_NODE, "killed", marks=pytest.mark.long),
        pytest.param(INDEX_NODE, "frozen", marks=pytest.mark.long),
        pytest.param(INDEX_NODE, "killed", marks=pytest.mark.long),
    ],
)
async def test_other_nodes_jobs_call_report_expire_and_are_archived(scene, index, how):
    use = {"name": scene.model.name}
    hurt = await job_on(scene, index, 20, model=use)
    calling, abandoned = await job_on(scene, REGISTRY_NODE, 1, model=use), await job_on(scene, REGISTRY_NODE, 1)
    # Once this is archived, the upkeep has read the jobs that came before it.
    latest = await job_on(scene, REGISTRY_NODE, 1)
    await latest.finish(await latest.next(), {"reward": 1})
    await until(lambda: list(scene.archive.glob("**/*.parquet")))

    released = scene.model.hold()
    held = [asyncio.create_task(call(scene, lease)) for lease in await hurt.lease(expires=False)]
    await until(lambda: len(scene.model.requests) + len(scene.second.requests) == 20)

    async with away(scene.cluster.nodes[index], how):
        released.set()
        scene.model.answer = lambda _: asyncio.sleep(0.2, vllm_reply())
        lease = await calling.next(expires=False)
        assert (await call(scene, lease))[0] == 200
        await calling.finish(lease, {"reward": 1})
        assert (await calling.status()).counts.succeeded == 1
        await lease_runs_out_and_rollout_is_archived(scene, abandoned)
        assert (await http("GET", f"{scene.server.url}/readyz"))[0] == 200
        assert not any(task.done() for task in held)

    assert [status for status, _ in await asyncio.gather(*held)] == [200] * 20
    assert (await hurt.status()).usage.model_calls == 20


@pytest.mark.long
@pytest.mark.parametrize("how", ["killed", "frozen"])
async def test_a_server_starts_without_the_node_that_has_the_format(scene, how):
    job = await job_on(scene, REGISTRY_NODE, 1)
    scene.server.stop()
    async with away(scene.cluster.nodes[PLAIN_NODE], how, seconds=None):
        await asyncio.to_thread(scene.server.start)
        await job.finish(await job.next(), {"reward": 1})


@pytest.mark.long
@pytest.mark.parametrize("how", ["killed", "frozen"])
async def test_without_the_registrys_node_jobs_with_no_model_go_on_and_no_lease_runs_out(scene, how):
    job = await job_on(scene, PLAIN_NODE, 2)
    silent = await job.next()
    async with away(scene.cluster.nodes[REGISTRY_NODE], how):
        await job.finish(await job.next(), {"reward": 1})
        await asyncio.sleep(4)
        counts = (await job.status()).counts
        assert (counts.succeeded, counts.running) == (1, 1)
    assert (await job.next()).rollout_id == silent.rollout_id
