"""The API, the gateway and the upkeep in processes of their own."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from pydantic import ValidationError

from rollyard import AsyncRolloutStore
from rollyard.server.settings import Settings
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.wakes import Wakes
from rollyard.store.servers.shares import Shares
from tests.judge.test_server import ASK
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, sdk, start, until

JOBS = [f"job-{number}" for number in range(60)]


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path) as redis:
        yield redis


@pytest.fixture
async def serve(redis, tmp_path):
    async with AsyncExitStack() as stack:

        async def serve(roles, **settings):
            server = ServerProcess(redis.url, tmp_path / "log", roles=roles, **settings)
            stack.callback(server.kill)
            await asyncio.to_thread(server.start)
            server.store = await stack.enter_async_context(AsyncRolloutStore.connect(server.url, key=ADMIN_KEY))
            return server

        yield serve
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_roles_are_a_list_with_commas(monkeypatch):
    monkeypatch.setenv("ROLLYARD_ROLES", "api, upkeep")
    assert Settings(redis_url="redis://redis").roles == {"api", "upkeep"}
    monkeypatch.setenv("ROLLYARD_ROLES", "api,reaper")
    with pytest.raises(ValidationError, match="'api', 'gateway' or 'upkeep'"):
        Settings(redis_url="redis://redis")


async def test_each_job_has_one_process_whoever_comes_or_goes(redis):
    link = Link(redis.url, None)

    def process(name, pause_seconds=60, replaces=None):
        return Shares(link, Wakes(link), name, ["upkeep"], pause_seconds, replaces)

    async def share_all(*processes):
        for each in processes * 2:
            await each.check_in()
        shares = [[job for job in JOBS if each.has("upkeep", job)] for each in processes]
        return all(shares) and sorted(job for share in shares for job in share) == sorted(JOBS)

    a, b, c = process("a"), process("b"), process("c")
    assert await share_all(a, b, c)
    assert not await share_all(a, b)
    c.give_up()
    await c.check_in()
    assert await share_all(a, b)
    successor = process("d", replaces="b")
    assert await share_all(a, successor)
    await process("silent", pause_seconds=0.01).check_in()
    await until(lambda: share_all(a, successor))
    await link.close()


@pytest.mark.heavy
@pytest.mark.long
async def test_a_separate_gateway_drains_and_its_absence_loses_attempts(serve):
    api, first, second = await asyncio.gather(serve("api"), serve("gateway", lame_duck_seconds=1), serve("gateway"))
    async with ScriptedModel().serving() as model:
        job, lease, _ = await start(api.store, model, job={"samplesPerTask": 2})
        status, reply = await http("POST", f"{api.url}/v1/chat/completions", lease.model_key, ASK)
        assert (status, "leaves out `gateway`" in reply["error"]["message"]) == (404, True)
        assert (await http("GET", f"{first.url}/v1/jobs", ADMIN_KEY))[0] == 404
        async with api.store.updating_weights(model.name, version=1):
            pass

        released = model.hold()
        call = asyncio.create_task(sdk(first.url, lease).chat.completions.with_raw_response.create(**ASK))
        await until(lambda: model.requests)
        first.process.terminate()
        await until(lambda: not first.takes_connections())
        released.set()
        assert (await call).headers["connection"] == "close"
        await job.finish(lease, {"reward": 1})
        rollout = await api.store.get_rollout(lease.rollout_id)
        assert (rollout.reward, [step.policy_version for step in rollout.steps]) == (1, [1])

        lease = await job.next()
        await asyncio.to_thread(second.stop)
        await job.finish(lease, {"reward": 0})
        assert (await api.store.list_attempts(lease.rollout_id))[0].error.kind == "infrastructure"


@pytest.mark.heavy
@pytest.mark.long
async def test_leases_run_out_after_a_takeover_but_not_while_the_api_is_away(serve, redis):
    api, *upkeeps = await asyncio.gather(*(serve(roles, lease_seconds=3) for roles in ("api", "upkeep", "upkeep")))
    jobs = [await Driver.start(api.store) for _ in range(12)]
    leases = [await job.next() for job in jobs]
    api.kill()
    await asyncio.sleep(4)
    assert all(redis.client.zcard(keys.key(job.id, "leases_agent")) for job in jobs)
    await asyncio.to_thread(api.start)
    for job, lease in zip(jobs, leases, strict=True):
        assert (await job.runner.heartbeat([lease.id]))[lease.id] > 2

    upkeeps[0].kill()
    await until(lambda: not any(redis.client.zcard(keys.key(job.id, "leases_agent")) for job in jobs))
