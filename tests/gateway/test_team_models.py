"""Models of one name in two namespaces and in the release."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack

import aiohttp
import pytest

from rollyard import AsyncRolloutStore, Model, RollyardError, Task
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import HELLO, ScriptedModel, until


class Owner:
    """A team or the release, with an engine for the name that all of them use."""

    def __init__(self, store, engine, namespace=None, key=ADMIN_KEY):
        self.store, self.engine, self.name, self.namespace, self.key = store, engine, engine.name, namespace, key

    async def register(self, **fields):
        await self.engine.register(self.store, **fields)

    async def start(self, tasks=1, **spec):
        rows = [{"q": n} for n in range(tasks)]
        return await Driver.start(self.store, rows, **{"model": {"name": self.name}, "parallelism": 9} | spec)

    async def commit(self, version, **options):
        async with self.store.updating_weights(self.name, version=version, timeout=20, **options):
            pass

    async def listed(self):
        return [model for model in await self.store.list_models() if model.name == self.name]


@pytest.fixture
async def owners(admin, shared_server):
    name = f"policy-{uuid.uuid4().hex[:8]}"
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(ScriptedModel().serving()) for _ in range(3)]
        for engine in engines:
            engine.name = name
        found = [Owner(admin, engines[0])]
        for engine in engines[1:]:
            namespace = f"team-{uuid.uuid4().hex[:8]}"
            key = (await admin.create_key("trainer", role="train", namespace=namespace)).key
            store = await stack.enter_async_context(AsyncRolloutStore.connect(shared_server.url, key=key))
            found.append(Owner(store, engine, namespace, key))
        yield found


async def call(job, lease, url=None, **fields):
    url = f"{url or job.runner.url}/v1/chat/completions"
    return (await http("POST", url, lease.model_key, {"messages": HELLO} | fields))[0]


async def episode(job):
    lease = await job.next()
    assert await call(job, lease) == 200
    await job.finish(lease, {"reward": 1})


def calls(owners):
    return [len(owner.engine.requests) for owner in owners]


async def test_each_has_its_own_endpoints_versions_and_staleness(owners):
    release, _, b = owners
    jobs = []
    for owner, version in zip(owners, (50, 1, 7), strict=True):
        await owner.register()
        await owner.commit(version)
        jobs.append(await owner.start(2))
        await episode(jobs[-1])
    assert calls(owners) == [1, 1, 1]
    assert [[model.namespace for model in await each.listed()] for each in owners] == [[o.namespace] for o in owners]

    await b.commit(2, rolled_back=True)
    await release.commit(60)
    assert [await owner.store.get_policy_version(owner.name) for owner in owners] == [60, 1, 2]
    dropped = []
    for owner, job in zip(owners, jobs, strict=True):
        await episode(job)
        await owner.store.take_groups(job.id, "t", 9, max_staleness=0)
        dropped.append((await job.status()).consumers["t"].dropped)
    assert dropped == [{"stale": 1}, {}, {"rolled_back": 1}]
    assert [rollout.policy_version for rollout in await jobs[1].rollouts()] == [1, 1]


async def test_the_metrics_name_a_teams_model_with_its_namespace(owners, shared_redis, tmp_path):
    _, a, _ = owners
    await a.register()
    job = await a.start()
    # A server labels only so many models, and other tests may have used up the shared one's.
    with ServerProcess(shared_redis.url, tmp_path / "log") as server:
        assert await call(job, await job.next(), server.url) == 200
        async with aiohttp.request("GET", f"{server.url}/metrics") as scrape:
            assert f'rollyard_model_call_seconds_count{{model="{a.namespace}/{a.name}"}} 1.0' in await scrape.text()


async def test_a_hold_and_a_drain_are_one_teams_on_every_replica(owners, replica):
    _, a, b = owners
    await a.register()
    await b.register()
    job_a, job_b = await a.start(), await b.start()
    lease_a, lease_b = await job_a.next(), await job_b.next()
    released = b.engine.hold()
    in_flight = asyncio.create_task(call(job_b, lease_b, replica.url))
    await until(lambda: b.engine.requests)
    async with a.store.updating_weights(a.name, version=1, timeout=20):
        held = asyncio.create_task(call(job_a, lease_a, replica.url))
        released.set()
        assert [await in_flight, await call(job_b, lease_b, replica.url)] == [200, 200]
        assert not a.engine.requests
    assert await held == 200


async def test_a_team_calls_the_releases_models_and_cannot_change_them(owners, shared_server):
    release, a, b = owners
    await release.register()
    await b.register()
    await episode(await a.start())
    assert calls(owners) == [1, 0, 0]
    for change in (a.commit(1), a.store.remove_model(a.name)):
        with pytest.raises(RollyardError, match="is the release's"):
            await change
    end = f"{shared_server.url}/v1/registry/{a.name}/updates/{uuid.uuid4().hex}/end"
    assert (await http("POST", end, a.key, {}))[0] == 403
    with pytest.raises(RollyardError, match="says namespace"):
        await a.register(namespace=b.namespace)
    with pytest.raises(RollyardError, match="this key is for namespace"):
        await a.store.list_models(namespace=b.namespace)

    await release.store.remove_model(a.name)
    assert await a.listed() == []
    job = await a.start()
    assert await job.lease() == []
    assert "is not registered" in (await job.status()).message


async def test_a_job_stays_with_the_model_that_it_first_called(owners, replica):
    release, a, _ = owners
    await release.register()
    on_releases, unstarted = await a.start(2), await a.start(3)
    waiting = await unstarted.next()
    await episode(on_releases)
    with pytest.raises(RollyardError, match=f"job {on_releases.name} .* uses the release's model"):
        await a.register()
    await episode(on_releases)
    await a.register()
    await a.commit(9)
    assert len((await a.store.take_groups(on_releases.id, "t", 9, max_staleness=0)).groups) == 2

    assert await call(unstarted, waiting) == 200
    assert calls(owners) == [2, 1, 0]
    await a.store.remove_model(a.name)
    assert [await call(unstarted, waiting), await call(unstarted, waiting, replica.url)] == [502, 502]
    assert await unstarted.lease() == []
    assert f"'{a.namespace}/{a.name}' is not registered" in (await unstarted.status()).message
    await a.register()
    await episode(unstarted)
    assert calls(owners) == [2, 2, 0]


async def test_a_job_that_had_no_namespace_keeps_the_releases_model(owners):
    release, a, _ = owners
    await release.register()
    await a.register()
    job = await release.start()
    await job.runner.set_namespace(a.namespace)
    await episode(job)
    assert calls(owners) == [1, 0, 0]


async def test_a_rescoring_has_the_versions_of_the_model_that_sampled(owners):
    release, a, _ = owners
    await release.register()
    old = await a.start()
    await episode(old)
    await a.register()
    await a.commit(9)
    spec = {
        "model": {"name": a.name},
        "rescoreOf": old.id,
        "verifier": VERIFIER,
        "config": {},
        "tasks": {"keepOpen": True},
    }
    new = Driver(a.store, await a.store.create_job("again", spec))
    await new.finish(await new.next(), {"reward": 2})
    assert len((await a.store.take_groups(new.id, "t", 9, max_staleness=0)).groups) == 1


async def test_kept_successes_have_the_versions_of_the_model_that_sampled(owners):
    release, a, _ = owners
    await release.register()
    tasks = [Task(input={}, group_id="same")]
    old = await Driver.start(a.store, tasks, model={"name": a.name})
    await episode(old)
    keeping = {"model": {"name": a.name}, "keepSuccessesOf": old.name}
    bound = await Driver.start(a.store, tasks, close=False, **keeping)
    assert len((await a.store.take_groups(bound.id, "t", 1)).groups) == 1
    with pytest.raises(RollyardError, match="uses the release's model"):
        await a.register()
    await a.store.cancel_job(bound.id)

    early = await Driver.start(a.store, [], close=False, **keeping)
    await a.register()
    with pytest.raises(RollyardError, match=f"model.name now means {a.namespace}/{a.name}"):
        await Driver.start(a.store, tasks, **keeping)
    await a.store.add_tasks(early.id, tasks)
    await episode(early)
    assert ((await early.status()).kept, calls(owners)) == (0, [1, 1, 0])


async def test_auxiliary_and_verifier_models_are_found_in_the_same_way(owners, model):
    release, a, _ = owners
    await model.register(release.store)
    await release.register()
    await a.register()
    use = {"name": a.name}
    job = await a.start(model={"name": model.name}, auxiliaryModels=[use], verifier=VERIFIER | {"model": use})
    lease = await job.next()
    assert [await call(job, lease), await call(job, lease, model=a.name)] == [200, 200]
    await job.finish(lease)
    assert await call(job, await job.next()) == 200
    assert (len(model.requests), calls(owners)) == (1, [0, 2, 0])


async def test_an_agent_cannot_tell_that_another_team_has_a_model(owners, model):
    release, a, b = owners
    await model.register(release.store)
    await b.register()
    for owner, status in ((a, 200), (b, 400)):
        job = await owner.start(model={"name": model.name})
        assert await call(job, await job.next(), model=b.name) == status


async def test_a_teams_entry_reaches_no_secret_of_the_server(owners):
    _, a, b = owners
    await b.store.add_model(Model(name=a.name, endpoints=[b.engine.url], api_key="b-secret"))
    assert [model.api_key for model in await b.listed()] == [None]
    for fields in ({"api_key_env": "ROLLYARD_ADMIN_KEY"}, {"tokenizer": "org/private"}):
        with pytest.raises(RollyardError, match="a team cannot"):
            await a.store.add_model(Model(name=a.name, endpoints=[a.engine.url], **fields), check=False)
    with pytest.raises(RollyardError, match="must fit in"):
        await a.register(served_name="x" * 70_000)


async def test_a_team_can_use_only_a_tokenizer_of_a_model_that_it_sees(owners, tmp_path):
    release, a, b = owners
    folder = str(tmp_path)
    await release.store.add_model(
        Model(name="other", namespace=b.namespace, endpoints=[b.engine.url], tokenizer=folder), check=False
    )
    with pytest.raises(RollyardError, match="a team cannot"):
        await a.store.add_model(Model(name=a.name, endpoints=[a.engine.url], tokenizer=folder), check=False)

    await release.store.add_model(Model(name=a.name, endpoints=[a.engine.url], tokenizer=folder), check=False)
    await a.store.add_model(Model(name=a.name, endpoints=[a.engine.url], tokenizer=folder), check=False)
    await release.store.remove_model(a.name)


async def test_agent_lightnings_trainer_changes_only_its_own_model(owners):
    release, a, b = owners
    await release.register()

    async def post(owner, job, route, body):
        base = f"{job.runner.url}/v1/agent-lightning/{job.id}"
        return await http("POST", f"{base}/{route}", owner.key, body)

    def servers(owner):
        return [{"model": "weights", "endpoint": owner.engine.url}]

    job_a, job_b = await a.start(agentLightning={}), await b.start(2, agentLightning={})
    assert (await post(a, job_a, "api/models", servers(a)))[1][0]["version"] == 1
    assert (await post(a, job_a, "proxy/pause", {}))[1]["paused"]
    await episode(job_b)
    await post(a, job_a, "proxy/resume", {})
    await episode(job_a)
    for route, body in (("api/models", servers(b)), ("proxy/pause", {}), ("proxy/resume", {})):
        assert (await post(b, job_b, route, body))[0] == 403
    assert (calls(owners), await release.store.get_policy_version(a.name)) == ([1, 1, 0], 0)

    keyed = Model(name=a.name, namespace=a.namespace, endpoints=[release.engine.url], api_key_env="ROLLYARD_ADMIN_KEY")
    await release.store.add_model(keyed, check=False)
    status, reply = await post(a, job_a, "api/models", servers(a))
    assert (status, "apiKeyEnv" in json.dumps(reply)) == (403, True)


async def test_the_admin_key_in_a_namespace_changes_what_the_name_means_there(owners, shared_server):
    release, a, b = owners
    async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY, namespace=a.namespace) as store:
        inside = Owner(store, b.engine)
        await release.register()
        await inside.register()
        await inside.commit(3)
        assert (await release.listed())[0].endpoints == [f"{b.engine.url}/v1"]
        with pytest.raises(RollyardError, match="give no namespace"):
            await store.remove_model(a.name)

        await inside.register(namespace=a.namespace)
        await inside.commit(1)
        assert [await owner.store.get_policy_version(a.name) for owner in owners] == [3, 1, 3]
        await store.remove_model(a.name)
        await release.store.remove_model(a.name)
        await inside.register()
        assert [len(await owner.listed()) for owner in owners] == [0, 1, 0]


@pytest.mark.heavy
@pytest.mark.long
async def test_the_releases_own_namespace_and_the_listed_tokenizers(tmp_path):
    with (
        RedisProcess(tmp_path) as redis,
        ServerProcess(redis.url, tmp_path / "log", release_namespace="home", team_tokenizers='["org/open"]') as server,
    ):
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as admin:
            model = Model(name="policy", namespace="home", endpoints=[server.url])
            await admin.add_model(model, check=False)
            assert [each.full_name for each in await admin.list_models(namespace="team")] == ["policy"]
            await admin.remove_model("policy", namespace="home")
            key = (await admin.create_key("trainer", role="train", namespace="home")).key
            async with AsyncRolloutStore.connect(server.url, key=key) as team:
                for number in range(100):
                    entry = Model(name=f"m{number}", endpoints=[server.url], tokenizer="org/open")
                    await team.add_model(entry, check=False)
                await team.add_model(entry, check=False)
                with pytest.raises(RollyardError, match="can have 100 models"):
                    await team.add_model(model, check=False)
            assert await admin.list_models() == []


async def test_a_job_with_a_deleted_jobs_id_does_not_inherit_its_model(owners):
    _, a, b = owners
    job_id = str(uuid.uuid4())
    spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": a.name}}
    for owner in (a, b):
        await owner.register()
        job = Driver(owner.store, await owner.store.create_job("same", spec, job_id=job_id))
        await owner.store.add_tasks(job_id, [{"q": 1}])
        await episode(job)
        await owner.store.delete_job(job_id)
    assert calls(owners) == [0, 1, 1]
