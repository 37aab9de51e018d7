"""A name never leads to another namespace's job."""

import uuid

import pytest

from rollyard import AsyncRolloutStore, RolloutStore, RollyardError
from rollyard.client.runner import RunnerClient
from tests.server.scene import Scene, operations
from tests.support.jobs import http
from tests.support.servers import ADMIN_KEY, ServerProcess
from tests.support.upstream import ScriptedModel

SPEC = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}


@pytest.fixture
def name():
    return f"eval-{uuid.uuid4().hex[:8]}"


@pytest.fixture
async def team_a(shared_server):
    async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY, namespace="team-a") as store:
        yield store


async def refusal(call):
    with pytest.raises(RollyardError) as raised:
        await call
    return raised.value


async def test_a_name_means_the_newest_job_of_its_own_namespace(admin, team_a, shared_server, name):
    older = await team_a.create_job(name, SPEC)
    ours = await team_a.create_job(name, SPEC)
    assert await admin.get_job(name) == ours
    with RolloutStore.connect(shared_server.url, key=ADMIN_KEY, namespace="team-b") as team_b:
        theirs = team_b.create_job(name, SPEC)

        await team_a.add_tasks(name, [{}])
        [rollout] = [rollout async for rollout in team_a.iter_rollouts(name)]
        assert (rollout.job_id, rollout.namespace) == (ours.job_id, "team-a")
        assert [job.job_id for job in await team_a.list_jobs() if job.name == name] == [ours.job_id, older.job_id]

        ambiguous = await refusal(admin.delete_job(name))
        assert ambiguous.code == "conflict"
        assert f"{theirs.job_id} in namespace team-b, {ours.job_id} in namespace team-a" in str(ambiguous)

        for _ in range(2):
            await team_a.delete_job(name)
        assert (await refusal(team_a.delete_job(name))).code == "not_found"
        assert (await refusal(team_a.create_job(name, SPEC, job_id=theirs.job_id))).code == "conflict"
        assert (await refusal(team_a.create_job(name, SPEC, namespace="team-b"))).code == "invalid"
        assert team_b.get_job(name) == theirs


async def test_a_job_with_no_namespace_is_in_none_until_it_is_given_one(admin, team_a, name):
    old = await admin.create_job(name, SPEC)
    assert f"{old.job_id} with no namespace" in str(await refusal(team_a.get_job(name)))
    assert await team_a.get_job(old.job_id) == await admin.get_job(name) == old
    await admin.create_job(name, SPEC, namespace="team-b")
    assert (await refusal(admin.get_job(name))).code == "conflict"

    await RunnerClient(admin, old.job_id).set_namespace("team-a")
    assert (await team_a.get_job(name)).job_id == old.job_id
    assert (await refusal(RunnerClient(admin, old.job_id).set_namespace("team-b"))).code == "conflict"


async def test_a_server_for_one_namespace_has_every_job_in_it(admin, shared_redis, tmp_path, name):
    old = await admin.create_job(name, SPEC)
    with ServerProcess(shared_redis.url, tmp_path / "log", default_namespace="rl") as server:
        status, found = await http("GET", f"{server.url}/v1/jobs/{name}?namespace=rl", ADMIN_KEY)
    assert (status, found["job_id"], found["namespace"]) == (200, old.job_id, "rl")


async def test_no_route_reaches_a_job_of_another_namespace(admin, shared_server):
    async with ScriptedModel().serving() as model:
        scene = await Scene.start(admin, model)
        await scene.job.runner.set_namespace("team-b")
        routes = operations((await http("GET", f"{scene.url}/openapi.json"))[1])
        routes = [route for route in routes if "{job}" in route or "{rollout_id}" in route]
        routes.remove("PUT /v1/jobs/{job}/namespace")
        required = {"group-summaries": "&task_id=0", "comparison": "&other={job}"}
        for route in routes:
            method, path = route.split()
            path += "?namespace=team-a" + required.get(path.rpartition("/")[2], "")
            url = scene.url + path.format_map(scene.parameters(route))
            status, reply = await http(method, url, ADMIN_KEY, scene.body(route))
            assert status == 404, route
            assert "is in namespace team-b, not team-a" in reply["error"]["message"], route
        await admin.delete_job(scene.job.id)
