"""What its managers do not reach: repeats, restarts, dead trainers, other keys and bad input."""

import asyncio

import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.schemas.spec import JobSpec
from tests.support.agent_lightning import Job
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, until

TRAINERS_ROUTES = [
    ("GET", "/healthz"),
    ("POST", "/api/rollouts"),
    ("DELETE", "/api/rollouts/a"),
    ("GET", "/api/rollouts/a/events"),
    ("POST", "/api/models"),
    ("DELETE", "/api/models"),
    ("POST", "/proxy/pause"),
    ("POST", "/proxy/resume"),
    ("GET", "/proxy/state"),
]


async def test_a_known_id_gets_the_stored_rollout(open_job):
    job = await open_job()
    await asyncio.gather(job.create("a", "b"), job.create("b", "a"))
    status, again = await job.create("c", "a", "c", None, input={"q": 2}, is_train=False)
    assert status == 201
    assert [(each["input"]["q"], each["is_train"]) for each in again] == [(2, False), (1, True), (2, False), (2, False)]
    assert [each["rollout_id"] for each in again[:3]] == ["c", "a", "c"]
    assert (await job.status()).counts.total == 4


async def test_a_job_says_that_it_waits_for_the_trainers_model(open_job):
    job = await open_job()
    assert (await job.status()).message.startswith("waiting for Agent Lightning's trainer")


async def test_a_cancelled_or_excluded_rollout_has_no_triplets(open_job, admin):
    job = await open_job()
    await job.register()
    await job.create("a", "b")
    deleted, excluded = await job.agent(), await job.agent()
    await asyncio.gather(deleted.ask(), excluded.ask())
    await excluded.finish(reward=1)
    await admin.exclude_rollout(excluded.lease.rollout_id, "it cheated")
    assert [(await job.send("DELETE", "/api/rollouts/a"))[0] for _ in range(2)] == [204, 204]
    _, shown = await job.send("GET", f"/api/rollouts/{deleted.lease.rollout_id}")
    assert shown["rollout"]["status"]["state"] == "failed"
    for agent in (deleted, excluded):
        _, events = await job.send("GET", f"/api/rollouts/{agent.lease.rollout_id}/events?format=triplet")
        assert "model_request" not in [event["event_type"] for event in events]


async def test_each_registration_is_a_version_and_no_call_falls_in_a_gap(open_job, admin, model):
    await model.register(admin, served_name="served")
    job = await open_job()
    assert await job.register() == 1
    await job.create("a")
    agent = await job.agent()
    await job.send("DELETE", "/api/models")
    assert (await agent.ask())[0] == 200
    async with ScriptedModel().serving() as job.model:
        assert await job.register() == 2
        await agent.ask()
        assert (len(model.requests), len(job.model.requests)) == (1, 1)
    assert [each.served_name for each in await admin.list_models() if each.name == model.name] == ["served"]
    await job.pause()
    for _ in range(2):
        await job.send("POST", "/proxy/resume")
    assert [await job.register(), await job.register()] == [3, 4]


@pytest.mark.heavy
@pytest.mark.long
async def test_a_dead_trainers_pause_lapses_and_nothing_is_trained_on_until_it_is_back(open_job):
    job = await open_job(agentLightning={"maxPauseSeconds": 1})
    await job.register()
    await job.create("a")
    agent = await job.agent()
    await job.pause()
    assert (await agent.ask())[0] == 200
    assert not (await job.send("GET", "/proxy/state"))[1]["paused"]
    await job.register()
    await agent.ask(max_tokens=9)
    await agent.finish()
    assert [step.trainable for step in (await job.rollouts())[0].steps] == [False, True]


async def test_a_new_job_ends_the_pause_of_a_deleted_one(open_job, admin):
    old, new = await open_job(), await open_job()
    await old.register()
    await old.pause()
    await admin.delete_job(old.id)
    assert not (await new.send("POST", "/proxy/resume"))[1]["paused"]
    await new.create("a")
    assert (await (await new.agent()).ask())[0] == 200


@pytest.mark.heavy
@pytest.mark.long
async def test_another_replica_goes_on_from_one_that_is_killed(tmp_path, model):
    with (
        RedisProcess(tmp_path) as redis,
        ServerProcess(redis.url, tmp_path / "first") as first,
        ServerProcess(redis.url, tmp_path / "second") as second,
    ):
        async with AsyncRolloutStore.connect(second.url, key=ADMIN_KEY) as admin:
            job = await Job.open(admin, model)
            job.base_url = job.base_url.replace(second.url, first.url)
            await job.register()
            await job.create("a", metadata={"kept": True})
            agent = await job.agent()
            released = model.hold()
            call = asyncio.create_task(agent.ask())
            await until(lambda: model.requests)
            assert (await job.send("POST", "/proxy/pause", {"reason": "why"}))[1]["inflight"] == 1
            released.set()
            await call
            await job.pause()
            await agent.finish(reward=1)
            await job.send("POST", "/api/rollouts/a/attempt/0/events", {"event_type": "reward", "data": {"value": 2}})
            first.kill()

            job.base_url = job.base_url.replace(first.url, second.url)
            assert (await job.send("GET", "/proxy/state"))[1]["reason"] == "why"
            await job.send("POST", "/proxy/resume")
            assert await job.register() == 2
            assert (await job.send("GET", "/api/rollouts/a"))[1]["rollout"]["metadata"]["kept"]
            _, events = await job.send("GET", "/api/rollouts/a/events?format=triplet")
            assert [event["data"].get("value") for event in events] == [None, 1, 2]


async def test_the_base_url_names_a_namespace(open_job):
    ours = await open_job(namespace="ours")
    theirs = await open_job(namespace="theirs", name=ours.name)
    await ours.create("a")
    assert [(await job.send("GET", "/api/rollouts/a"))[0] for job in (ours, theirs)] == [200, 404]
    status, reply = await http("GET", ours.base_url.replace("/ours/", "/") + "/healthz", ADMIN_KEY)
    assert (status, "several namespaces" in reply["error"]["message"]) == (409, True)


@pytest.mark.parametrize("owner", ["agl-team", None])
async def test_a_team_reaches_only_its_own_job_and_only_with_the_role_train(open_job, admin, owner):
    job = await open_job(namespace=owner)
    await job.create("a")
    trainer, reader = [(await admin.create_key("a", role=role, namespace="agl-team")).key for role in ("train", "read")]
    stranger = (await admin.create_key("a", role="admin", namespace="agl-strangers")).key
    routes = [*TRAINERS_ROUTES, ("GET", "/api/rollouts/a"), ("POST", "/api/rollouts/a/attempt/0/events")]
    root = f"{job.runner.url}/v1/agent-lightning"
    for base, status in {job.name: 404, job.id: 404, f"agl-team/{job.name}": 403}.items():
        job.base_url = f"{root}/{base}"
        for method, path in routes:
            assert [(await job.send(method, path, key=key))[0] for key in (stranger, reader)] == [status, 403], path
    job.base_url = f"{root}/{job.name}"
    servers = [{"model": "m", "endpoint": job.model.url}]
    steps = [("POST", "/api/models", servers), ("POST", "/proxy/pause", {}), ("POST", "/proxy/resume", None)]
    steps += [("POST", "/api/rollouts", [{"input": {"q": 2}}]), ("GET", "/api/rollouts/a", None)]
    statuses = [(await job.send(*step, key=trainer))[0] for step in steps]
    assert statuses == ([201, 200, 200, 201, 200] if owner else [404] * 5)


async def test_an_agents_key_reaches_only_its_own_rollout(open_job):
    job, other = await open_job(verifier=VERIFIER), await open_job()
    await job.register()
    await asyncio.gather(job.create("a", "b", "c"), other.create("a"))
    scored, agent, neighbour, stranger = await job.agent(), await job.agent(), await job.agent(), await other.agent()
    await scored.finish()
    verifier = await job.next()
    job.base_url = agent.env["AGL_EVENT_URL"].partition("/api/")[0]
    for method, path in TRAINERS_ROUTES:
        assert [(await job.send(method, path, key=key))[0] for key in (None, agent.env["AGL_KEY"])] == [401, 403], path
    event = {"event_type": "note"}
    for lease in (agent.lease, verifier):
        own = f"/api/rollouts/{lease.rollout_id}"
        for key in (neighbour.env["AGL_KEY"], stranger.env["AGL_KEY"], verifier.model_key, agent.lease.token):
            assert (await job.send("GET", own, key=key))[0] == 403
            assert (await job.send("POST", f"{own}/attempt/0/events", event, key))[0] == 403
    assert (await http("POST", agent.env["AGL_EVENT_URL"], None, event, {"x-api-key": agent.env["AGL_KEY"]}))[0] == 200
    # Every route reads that header, since Kubernetes' proxy passes no other on. It gives a key no further rights.
    for key, status in {ADMIN_KEY: 200, agent.env["AGL_KEY"]: 403, "wrong": 401}.items():
        assert (await http("GET", f"{job.runner.url}/v1/jobs", None, None, {"x-api-key": key}))[0] == status


async def test_what_cannot_be_done_is_refused_with_the_reason(open_job, admin):
    job = await open_job(tasks={"hiddenFields": ["a.secret"]}, agentLightning={"envMap": {"A": "input.a.secret"}})
    plain = await open_job(agentLightning={"envMap": {"A": "input.q"}})
    await plain.create("a")
    events = "/api/rollouts/a/attempt/0/events"
    cases = [
        (job, "POST", "/api/rollouts", [{"input": {"a": {"secret": 1}}}], "is missing or is a hidden field"),
        (plain, "POST", "/api/rollouts", [{"input": {"q": "\0"}}], "no NUL"),
        (plain, "POST", "/api/rollouts", [{"input": {"q": "x" * 200_000}}], "120 KiB"),
        (plain, "POST", "/api/rollouts", [{"input": "text"}], "0.input"),
        (plain, "POST", "/api/rollouts", [{"input": {}, "rollout_id": "a/b"}], "0.rollout_id"),
        (plain, "POST", events, {"event_type": "reward", "data": {"value": "1"}}, "finite number"),
        (plain, "POST", events, {"event_type": "model_request"}, "only the gateway"),
        (plain, "POST", events, {"event_type": "note", "data": {"text": "x" * (1 << 20)}}, "limit of 1 MiB"),
        (plain, "GET", f"/api/rollouts/{plain.id}.5", None, "no rollout 5"),
        (plain, "POST", "/api/models", [], "register one model"),
        (plain, "POST", "/api/models", [{"model": "m", "endpoint": "nowhere"}], "must be a URL"),
        (plain, "GET", "/api/rollouts?state_in=queuing", None, "is not served"),
        (plain, "GET", "/api/rollouts/terminal", None, "is not served"),
        (plain, "PATCH", "/api/rollouts/a", {}, "is not served"),
    ]
    for target, method, path, body, reason in cases:
        status, reply = await target.send(method, path, body)
        assert (status // 100, reason in reply["error"]["message"]) == (4, True), reply
    assert [(await each.status()).counts.total for each in (job, plain)] == [0, 1]
    with pytest.raises(RollyardError, match="envMap"):
        await admin.add_tasks(job.id, [{}])
    unprepared = await Driver.start(admin)
    _, reply = await http("GET", plain.base_url.replace(plain.name, unprepared.name) + "/healthz", ADMIN_KEY)
    assert "spec.agentLightning" in reply["error"]["message"]


@pytest.mark.parametrize("fields", [{}, {"model": {"name": "policy"}, "isolation": "Session"}])
def test_its_agents_need_a_model_and_variables_of_their_own(fields):
    with pytest.raises(ValueError, match="agentLightning needs"):
        JobSpec(config={"command": ["a"]}, tasks={"keepOpen": True}, agent_lightning={}, **fields)
