"""A team's sandboxes are its own. No daemon runs: the tests make the operator's reports."""

import json
import uuid

import pytest

from rollyard import AsyncRolloutStore
from tests.support.jobs import http
from tests.support.sandbox_routes import Routes
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import until

OFFER = {"images": ["tools"], "limit": 1, "warm": [{"image": "warm", "count": 1}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    settings = {"sandboxes": json.dumps(OFFER), "sandbox_namespace": "release"}
    with RedisProcess(folder) as redis, ServerProcess(redis.url, folder / "log", **settings) as process:
        yield process


async def team_key(server, namespace, role="train"):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as admin:
        return (await admin.create_key(role, role=role, namespace=namespace)).key


async def ask_in(server, key, namespace, image):
    asked = {"container": {"image": image}}
    return await http("POST", f"{server.url}/v1/sandboxes?namespace={namespace}", key, asked)


async def namespaces(routes):
    return {each["id"]: each["namespace"] for each in (await routes.wanted())["to_start"]}


async def test_each_team_has_its_own_namespace_limit_and_sandboxes(server):
    routes, request = Routes(server.url), uuid.uuid4().hex
    keys = {"a": await team_key(server, "a"), "ab": await team_key(server, "ab"), "release": ADMIN_KEY}
    # Under one request id, which must not give the one the other's key.
    first = {name: await routes.ask(key, id=request) for name, key in keys.items()}
    assert {sandbox["id"]: name for name, sandbox in first.items()}.items() <= (await namespaces(routes)).items()
    assert len({sandbox["id"] for sandbox in first.values()}) == 3

    second = await routes.ask(keys["a"])
    assert second["waiting_for"].startswith("a place")
    for key in (keys["ab"], first["ab"]["key"]):
        assert (await routes.call(first["a"] | {"key": key}, "DELETE"))["code"] == "forbidden"
    for name in ("ab", "release"):
        await routes.call(first[name], "DELETE")
    assert await routes.ask(keys["a"], id=second["request"]) == second
    await routes.call(first["a"], "DELETE")
    await routes.ask(keys["a"], id=second["request"])
    assert (await namespaces(routes))[second["id"]] == "a"

    assert (await ask_in(server, keys["a"], "ab", "tools"))[0] == 403
    assert (await routes.ask(keys["ab"], "other"))["code"] == "forbidden"
    assert (await routes.ask(await team_key(server, "a", "read")))["code"] == "forbidden"


async def test_a_warm_sandbox_goes_only_to_its_own_namespace(server):
    routes = Routes(server.url)

    async def warm():
        return [each["id"] for each in (await routes.wanted())["to_start"] if each["container"]["image"] == "warm"]

    await until(warm)
    (waiting,) = await warm()
    for key, namespace in [(await team_key(server, "c"), "c"), (ADMIN_KEY, "c"), (ADMIN_KEY, "release")]:
        _, sandbox = await ask_in(server, key, namespace, "warm")
        assert (await namespaces(routes))[sandbox["id"]] == namespace
        assert (sandbox["id"] == waiting) == (namespace == "release")
        await routes.call(sandbox, "DELETE")


@pytest.mark.heavy
async def test_a_team_gets_no_sandbox_that_is_a_process_of_the_servers_user(tmp_path):
    with RedisProcess(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", sandbox_provider="local") as local:
        refusal = await Routes(local.url).ask(await team_key(local, "a"))
    assert "a team's key cannot start one" in refusal["message"]
