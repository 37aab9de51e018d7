"""Leaving an engine that fails its calls, and going back to it."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from rollyard import Model
from rollyard.gateway.endpoint import ModelFailure, Refused
from rollyard.gateway.routing import ejections, router
from rollyard.gateway.upstream import Upstream
from rollyard.store.redis.keys import AttemptId
from rollyard.store.routing.placements import Placement
from tests.support.jobs import Driver, http
from tests.support.servers import free_port
from tests.support.upstream import HELLO, ScriptedModel, generate, until, vllm_reply

pytestmark = pytest.mark.usefixtures("no_models_counted")


@pytest.fixture
async def engines():
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(ScriptedModel().serving()) for _ in range(4)]


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(ejections, "_FIRST_PAUSE_SECONDS", 0)
    # So that on a slow machine, too, a probe has ended before the call that began it goes on.
    monkeypatch.setattr(router, "_PROBE_WAIT_SECONDS", 30)


@pytest.fixture
def long_pause(monkeypatch):
    monkeypatch.setattr(ejections, "_FIRST_PAUSE_SECONDS", 16)


def model_on(*engines, **fields):
    return Model(name=engines[0].name, endpoints=[engine.url for engine in engines], **fields)


def fail(engine, when=lambda _: True, status=500, body=None):
    async def answer(request):
        return web.json_response(body or {"error": "broken"}, status=status) if when(request) else vllm_reply()

    engine.answer = answer


def mend(engine):
    fail(engine, when=lambda _: False)


def probes(engine):
    return [request for request in engine.requests if request.get("max_tokens") == 1]


def ejected(model):
    return REGISTRY.get_sample_value("rollyard_endpoints_ejected", {"model": model.name}) or 0


async def call(upstream, model, **fields):
    endpoint, _ = await upstream.complete(model, None, "/chat/completions", {"messages": HELLO} | fields)
    return model.endpoints.index(endpoint.url)


async def burst(upstream, model):
    return await asyncio.gather(*(call(upstream, model) for _ in range(12)))


async def test_with_one_bad_engine_of_two_every_call_is_answered_and_it_comes_back(admin, engines):
    bad, good = engines[:2]
    model = model_on(bad, good)
    await admin.add_model(model)
    job = await Driver.start(admin, [{"q": n} for n in range(16)], model={"name": model.name}, parallelism=16)
    url = job.runner.url

    async def call_each(leases):
        calls = (http("POST", f"{url}/v1/chat/completions", lease.model_key, {"messages": HELLO}) for lease in leases)
        assert {status for status, _ in await asyncio.gather(*calls)} == {200}

    async def fail_once_all_are_placed(_):
        await until(lambda: len(bad.requests) + len(good.requests) >= 8)
        return web.json_response({"error": "broken"}, status=500)

    bad.answer = fail_once_all_are_placed
    early = await job.lease(8)
    await call_each(early)
    assert len(bad.requests) - len(probes(bad)) == 4
    await call_each(early)
    assert len(bad.requests) - len(probes(bad)) == 4

    mend(bad)
    bad.requests.clear()
    async with admin.updating_weights(model.name, version=1):
        held = asyncio.create_task(call_each(early))
        await asyncio.sleep(1.1)
        assert not bad.requests
    await held
    rounds = 3
    while not probes(bad):
        await asyncio.sleep(0.2)
        await call_each(early)
        rounds += 1
    late = await job.lease(8)
    await call_each(late)
    assert len(bad.requests) - len(probes(bad)) == 8

    for lease in early + late:
        await job.finish(lease, {"reward": 1})
    rollouts = await job.rollouts()
    assert {rollout.state for rollout in rollouts} == {"succeeded"}
    assert sorted(len(rollout.steps) for rollout in rollouts) == [1] * 8 + [rounds] * 8
    assert all(step.trainable for rollout in rollouts for step in rollout.steps)


async def test_an_engine_that_lists_its_models_stays_out_until_it_generates(upstream, engines, no_pause, monkeypatch):
    bad, good = engines[:2]
    model = model_on(bad, good)
    fail(bad, status=503)
    with capture_logs() as logged:
        monkeypatch.setattr(ejections, "log", ejections.structlog.get_logger())
        assert set(await burst(upstream, model)) == {1}
        bad.requests.clear()
        for _ in range(3):
            assert await call(upstream, model) == 1
        assert (ejected(model), len(bad.requests), len(probes(bad))) == (1, 3, 3)
        mend(bad)
        assert set(await burst(upstream, model)) == {0, 1}
    assert (ejected(model), len(probes(bad))) == (0, 4)
    assert REGISTRY.get_sample_value("rollyard_endpoint_ejections_total", {"model": model.name}) == 1
    assert [(line["event"], line["endpoint"]) for line in logged] == [
        ("endpoint_ejected", model.endpoints[0]),
        ("endpoint_restored", model.endpoints[0]),
    ]


async def test_calls_from_ids_fail_over_and_probe_with_ids(upstream, engines, no_pause):
    bad, good = engines[:2]
    model = model_on(bad, good)

    async def die(_):
        yield 9
        raise ConnectionResetError

    bad.sample = die
    segments = await asyncio.gather(*(generate(upstream, model) for _ in range(12)))
    assert ([segment.ids for segment in segments], ejected(model)) == ([[4, 5]] * 12, 1)
    await generate(upstream, model)
    assert ejected(model) == 1
    bad.sample = good.sample
    await generate(upstream, model, prompt=range(100))
    assert (ejected(model), probes(bad)[-1]["prompt"]) == (0, list(range(8)))


async def test_a_request_that_fails_everywhere_ejects_none_and_is_shown_to_three(upstream, engines):
    model = model_on(*engines)
    for engine in engines:
        fail(engine, when=lambda request: "poison" in request)
    for _ in range(10):
        with pytest.raises(Refused, match="status 500"):
            await call(upstream, model, poison=True)
    assert (ejected(model), sum(len(engine.requests) for engine in engines)) == (0, 30)
    assert set(await burst(upstream, model)) == {0, 1, 2, 3}


@pytest.mark.parametrize("send", [call, generate])
async def test_a_request_that_cuts_its_connections_is_shown_to_three(upstream, engines, send):
    async def crash(_):
        raise asyncio.CancelledError

    async def crash_in_stream(_):
        yield 9
        raise asyncio.CancelledError

    for engine in engines:
        engine.answer, engine.sample = crash, crash_in_stream
    with pytest.raises(ModelFailure, match="cannot reach"):
        await send(upstream, model_on(*engines))
    assert sum(len(engine.requests) for engine in engines) == 3


async def test_any_number_of_endpoints_that_take_no_connection_are_passed_over(upstream, engines):
    closed = [f"http://127.0.0.1:{free_port()}/v1" for _ in range(4)]
    assert await call(upstream, Model(name="mostly-down", endpoints=[*closed, engines[0].url])) == 4


async def test_a_call_whose_redis_is_away_is_sent_unplaced_so_that_weight_updates_need_not_wait(engines, monkeypatch):
    monkeypatch.setattr(router, "_PLACING_SECONDS", 0.01)
    upstream = Upstream(SimpleNamespace(read=lambda *_: asyncio.Event().wait()))
    placement = Placement(AttemptId("job", 1, "agent1"), auxiliary="", endpoint="")
    async with asyncio.timeout(10):
        _, (answer, _) = await upstream.complete(
            model_on(*engines), placement, "/chat/completions", {"messages": HELLO}
        )
    assert (answer.status, placement.endpoint) == (200, "")
    await upstream.close()


async def test_an_ejected_endpoint_is_tried_when_no_other_answers(upstream, engines, long_pause):
    first, second = engines[:2]
    model = model_on(first, second)
    fail(first)
    await burst(upstream, model)
    assert ejected(model) == 1
    mend(first)
    fail(second)
    assert (await call(upstream, model), ejected(model), probes(first)) == (0, 0, [])


async def test_a_hosted_model_is_sent_only_agents_calls(upstream, engines, no_pause):
    bad, good = engines[:2]
    model = model_on(bad, good, engine="openai")
    fail(bad)
    await burst(upstream, model)
    assert (await call(upstream, model), ejected(model)) == (1, 1)
    mend(bad)
    assert (await call(upstream, model), ejected(model)) == (0, 0)
    assert all(request["messages"] == HELLO for request in bad.requests)


@pytest.mark.parametrize(("status", "body"), [(400, None), (429, None), (500, {"type": "malformed_tool_call"})])
async def test_a_refusal_or_the_policys_mistake_is_not_sampled_again(upstream, engines, status, body):
    first, second = engines[:2]
    fail(first, status=status, body=body)
    with pytest.raises(Refused, match=f"status {status}"):
        await call(upstream, model_on(first, second, engine="sglang"))
    assert not second.requests


async def test_a_probe_that_hangs_ends_with_its_call(upstream, engines, no_pause, monkeypatch):
    monkeypatch.setattr(router, "_PROBE_WAIT_SECONDS", 0.02)
    bad, good = engines[:2]
    model = model_on(bad, good)
    fail(bad)
    await burst(upstream, model)
    released = bad.hold()
    assert await call(upstream, model) == 1
    await until(lambda: not upstream._router._probes)
    assert ejected(model) == 1
    released.set()


async def test_an_ejection_is_one_models_and_is_forgotten_with_its_endpoint(upstream, engines, long_pause, monkeypatch):
    first, second = engines[:2]
    model, other = model_on(first, second, adapter="broken"), model_on(second, first)
    fail(first, when=lambda request: request["model"] == "broken")
    await burst(upstream, model)
    assert (ejected(model), set(await burst(upstream, other))) == (1, {0, 1})
    await call(upstream, model.model_copy(update={"endpoints": model.endpoints[1:]}))
    assert ejected(model) == 0

    await burst(upstream, model)
    assert ejected(model) == 1
    routes = upstream._router
    monkeypatch.setattr(router, "_FORGET_SECONDS", 0.01)
    routes._sweeper.cancel()
    routes._sweeper = asyncio.create_task(routes._forget_unused())
    await until(lambda: not (routes._known or routes._ejections or routes._only_endpoints))
    assert ejected(model) == 0
