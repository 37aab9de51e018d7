"""What the server must find out for the judge, and what it then says of the job."""

import asyncio
import json
import signal
import socket
import sys

import openai
import pytest
from aiohttp import web

from rollyard import AsyncRolloutStore
from tests.chaos.proxy import Proxy
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import HELLO, ScriptedModel, sdk, start

ASK = {"model": "any", "messages": HELLO}


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as model:
        yield model


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalls")
    with RedisProcess(folder) as redis, ServerProcess(redis.url, folder / "log") as server:
        yield {"redis": redis, "server": server, "replica": ServerProcess(redis.url, folder / "replica")}


def call_and_give_up(server, lease):
    body = json.dumps(ASK)
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nauthorization: Bearer {lease.model_key}\r\ncontent-length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())


async def rewards_after_a_stall(own, model, stalled, called):
    """The reports are sent during the stall, on a connection that is open already, so they overtake the calls."""
    async with AsyncRolloutStore.connect(own["server"].url, key=ADMIN_KEY) as store:
        await model.register(store)
        job = await Driver.start(store, model={"name": model.name}, samplesPerTask=20, parallelism=20)
        bystander, *leases = await job.lease()
        own[stalled].process.send_signal(signal.SIGSTOP)
        try:
            for lease in leases:
                call_and_give_up(own[called], lease)
            reports = asyncio.gather(*(job.finish(lease, {"reward": 0}) for lease in reversed(leases)))
            await asyncio.sleep(0.3)
        finally:
            own[stalled].process.send_signal(signal.SIGCONT)
        await reports
        await job.finish(bystander, {"reward": 1})
        return [rollout.reward for rollout in await job.rollouts() if rollout.state != "queued"]


@pytest.mark.parametrize("stalled", ["server", "redis"])
async def test_a_call_given_up_on_in_a_stall_is_not_scored(own, model, stalled):
    assert await rewards_after_a_stall(own, model, stalled, called="server") == [1]


async def test_a_reply_that_a_stall_held_until_its_caller_was_about_to_leave_is_not_scored(own, model):
    async with AsyncRolloutStore.connect(own["server"].url, key=ADMIN_KEY) as store:
        job, lease, chat = await start(store, model)
        own["server"].process.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.6, own["server"].process.send_signal, signal.SIGCONT)
        await chat.create(**ASK, extra_headers={"x-stainless-read-timeout": "0.5"})
        await job.finish(lease, {"reward": 0})
        assert (await store.list_attempts(lease.rollout_id))[0].error.kind == "model"


async def test_nor_is_one_that_left_a_short_timeout_too_little_for_the_way_back(admin, model):
    job, lease, chat = await start(admin, model)
    model.take(seconds=0.7)
    await chat.create(**ASK, extra_headers={"x-stainless-read-timeout": "1"})
    await job.finish(lease, {"reward": 0})
    assert (await admin.list_attempts(lease.rollout_id))[0].error.kind == "model"


async def test_a_stall_far_shorter_than_a_lease_is_added_to_the_timeout(own):
    async with AsyncRolloutStore.connect(own["server"].url, key=ADMIN_KEY) as store:
        job = await Driver.start(store)
        lease = await job.next()
        own["redis"].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2.1)
        own["redis"].process.send_signal(signal.SIGCONT)
        assert (await job.runner.heartbeat([lease.id]))[lease.id] > 2


async def test_a_replica_that_joins_changes_no_verdict_and_is_asked_what_it_holds(own, model):
    async with AsyncRolloutStore.connect(own["server"].url, key=ADMIN_KEY) as store:
        job, lease, chat = await start(store, model)
        await chat.create(**ASK)
        with own["replica"] as replica:
            async with AsyncRolloutStore.connect(replica.url, key=ADMIN_KEY) as other:
                await Driver(other, await job.status()).finish(lease, exit_code=1)
            assert (await store.list_attempts(lease.rollout_id))[0].error.kind == "agent"
            assert await rewards_after_a_stall(own, model, "replica", called="replica") == [1]


@pytest.mark.heavy
@pytest.mark.parametrize(("started_by", "workers"), [("chart", 1), ("chart", 2), ("serve", 1)])
async def test_an_attempt_that_gave_up_on_a_starting_server_is_not_scored(tmp_path, started_by, workers):
    with RedisProcess(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log") as server:
        async with (
            Proxy([redis.port], seed=0) as slow_redis,
            ScriptedModel().serving() as model,
            AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store,
        ):
            slow_redis.delay_seconds = 0.1
            job, lease, _ = await start(store, model, expires=False)
            redis_url = f"redis://127.0.0.1:{slow_redis.port}"
            replica = ServerProcess(redis_url, tmp_path / "replica", workers=workers)
            if started_by == "serve":
                flags = [f"--port={replica.port}", f"--redis-url={redis_url}", f"--data-dir={tmp_path / 'data'}"]
                replica.command = [sys.executable, "-m", "rollyard", "serve", *flags]
            starting = asyncio.create_task(asyncio.to_thread(replica.start))
            try:
                while not replica.takes_connections():
                    await asyncio.sleep(0.01)
                call_and_give_up(replica, lease)
                await job.finish(lease, {"reward": 0})
                assert [(rollout.state, rollout.reward) for rollout in await job.rollouts()] == [("queued", None)]
            finally:
                await starting
                replica.process.terminate()
                await asyncio.to_thread(replica.process.wait)


@pytest.mark.heavy
async def test_an_attempt_that_ran_while_no_server_did_is_not_scored(own, model):
    async with AsyncRolloutStore.connect(own["server"].url, key=ADMIN_KEY) as store:
        job, lease, _ = await start(store, model)
        await asyncio.to_thread(own["server"].stop)
        await asyncio.to_thread(own["server"].start)
        await job.finish(lease, {"reward": 0})
        assert (await store.list_attempts(lease.rollout_id))[0].error.kind == "infrastructure"


async def test_a_call_that_the_gateway_refuses_is_a_step(admin, model):
    job, lease, _ = await start(admin, model)
    for body in (b"nonsense", {"input": 5, "background": True}):
        assert (await http("POST", f"{job.runner.url}/v1/responses", lease.model_key, body))[0] == 400
    assert (await http("POST", f"{job.runner.url}/v1/responses/compact", lease.model_key, {}))[0] == 404
    steps = (await job.rollouts())[0].steps
    assert [(step.request, step.status) for step in steps] == [({}, 400), (body, 400), ({}, 404)]
    assert not any(step.trainable for step in steps)
    assert model.requests == []


async def test_a_job_says_why_its_first_attempts_fail_until_one_has_a_fair_run(admin, model):
    answer = model.answer

    async def refuse(_):
        message = f'"auto" tool choice requires --enable-auto-tool-choice to be set (request {len(model.requests)})'
        return web.json_response({"object": "error", "message": message}, status=400)

    model.answer = refuse
    await model.register(admin)
    job = await Driver.start(admin, model={"name": model.name}, samplesPerTask=4, config={"maxAttempts": 1})
    *refused, last = await job.lease()
    for lease in refused:
        assert (await job.status()).message is None
        with pytest.raises(openai.BadRequestError):
            await sdk(job.runner.url, lease).chat.completions.create(**ASK)
        await job.finish(lease, {"reward": 0})
    message = (await job.status()).message
    assert '"auto" tool choice requires' in message
    assert "--tool-call-parser NAME" in message
    model.answer = answer
    await sdk(job.runner.url, last).chat.completions.create(**ASK)
    await job.finish(last, {"reward": 1})
    assert (await job.status()).message is None
