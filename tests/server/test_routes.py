"""Every route, with every kind of key, and with the keys of two teams."""

import json
import uuid

import pytest

from rollyard import AsyncRolloutStore
from rollyard.common.viewer import viewer_key
from rollyard.dialects import DIALECTS
from rollyard.schemas.keys import TEAM_ROLES
from tests.server.scene import MODEL_KEY, ROW_TEXT, SANDBOXES, Scene, operations
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import vllm_reply

READ_KEY = "test-read-key"
JOB_SCOPES = ("tasks", "agent", "verifier", "runner")
ANYONE = "anyone"
# `team-ROLE` is the least role that lets a team in, and then only to what is its own.
WHO_MAY = {
    ANYONE: ["GET /healthz", "GET /readyz", "GET /metrics", "GET /openapi.json"],
    "admin read team-read": [
        "GET /v1/jobs",
        "GET /v1/jobs/{job}/rollouts",
        "GET /v1/jobs/{job}/results",
        "GET /v1/jobs/{job}/snapshot",
        "GET /v1/jobs/{job}/summary",
        "GET /v1/jobs/{job}/task-summaries",
        "GET /v1/jobs/{job}/group-summaries?task_id=0",
        "GET /v1/jobs/{job}/comparison?other={job}",
        "POST /v1/jobs/{job}/lookups",
        "POST /v1/jobs/{job}/task-settings",
        "GET /v1/rollouts/{rollout_id}",
        "GET /v1/rollouts/{rollout_id}/attempts",
        "GET /v1/rollouts/{rollout_id}/transcript",
        "GET /v1/rollouts/{rollout_id}/artifacts/{name}",
        "GET /v1/registry",
        "GET /v1/registry/{name}/version",
    ],
    "admin read tasks team-read": ["GET /v1/jobs/{job}"],
    "admin tasks team-train": ["POST /v1/jobs/{job}/tasks", "POST /v1/jobs/{job}/close"],
    "admin agent verifier runner team-train": ["POST /v1/jobs/{job}/leases"],
    "admin runner": ["POST /v1/jobs/{job}/containers"],
    # These name an agent's attempt.
    "admin agent runner team-train": ["POST /v1/jobs/{job}/heartbeats", "POST /v1/jobs/{job}/reports"],
    "admin team-train": [
        "POST /v1/jobs",
        "PATCH /v1/jobs/{job}",
        "DELETE /v1/jobs/{job}",
        "POST /v1/jobs/{job}/cancel",
        "POST /v1/jobs/{job}/fail",
        "PUT /v1/jobs/{job}/waiting",
        "POST /v1/jobs/{job}/keys",
        "GET /v1/jobs/{job}/leases",
        "POST /v1/jobs/{job}/cancellations",
        "PUT /v1/rollouts/{rollout_id}/exclusion",
        "POST /v1/jobs/{job}/consumers/{name}/batches",
        "PUT /v1/jobs/{job}/consumers/{name}/batches/{batch_id}",
        "DELETE /v1/jobs/{job}/consumers/{name}/batches/{batch_id}",
        "POST /v1/jobs/{job}/consumers/{name}/acknowledgements",
        "POST /v1/jobs/{job}/consumers/{name}/checkpoints",
        "POST /v1/jobs/{job}/consumers/{name}/rewinds",
        "DELETE /v1/jobs/{job}/consumers/{name}",
        "POST /v1/registry",
        "DELETE /v1/registry/{name}",
        "PUT /v1/registry/{name}/updates/{update_id}",
        "POST /v1/registry/{name}/updates/{update_id}/end",
    ],
    "admin team-admin": [
        "POST /v1/keys",
        "GET /v1/keys",
        "DELETE /v1/keys/{key_id}",
    ],
    "admin": [
        "PUT /v1/jobs/{job}/namespace",
        "GET /v1/jobs/{job}/next-images",
        "POST /v1/jobs/{job}/image-faults",
        "GET /v1/sandbox-pods",
        "POST /v1/sandbox-pods",
    ],
    "admin token neighbours-token verifiers-token team-train": ["POST /v1/sandboxes"],
    "sandbox": [
        "POST /v1/sandboxes/{sandbox_id}/commands",
        "DELETE /v1/sandboxes/{sandbox_id}/commands",
        "PUT /v1/sandboxes/{sandbox_id}/files",
        "GET /v1/sandboxes/{sandbox_id}/files",
        "DELETE /v1/sandboxes/{sandbox_id}/processes",
        "POST /v1/sandboxes/{sandbox_id}/renew",
        "DELETE /v1/sandboxes/{sandbox_id}",
    ],
    "verifiers-token": ["GET /v1/attempt/transcript"],
    "token neighbours-token verifiers-token": [
        "GET /v1/attempt",
        "GET /v1/attempt/input",
        "POST /v1/attempt/steps",
        "POST /v1/attempt/result",
        "PUT /v1/attempt/artifacts/{name}",
        "GET /v1/attempt/artifacts/{name}",
    ],
    "model-key neighbours-model-key": [
        "GET /v1/models",
        "GET /v1/models/{name}",
        "POST /v1/chat/completions",
        "POST /v1/completions",
        "POST /v1/responses",
        "POST /v1/messages",
        "POST /v1/messages/count_tokens",
        "POST /v1beta/models/any:generateContent",
        "POST /v1beta/models/any:countTokens",
    ],
}
MAY_WRITE = {"admin", "token", "verifiers-token", "model-key", "sandbox", *JOB_SCOPES}
# Let in, these find no such batch, consumer, update, file or container, or a sandbox that is not ready.
FIND_NOTHING = ("{sandbox_id}/", "{batch_id}", "/acknowledgements", "/end", "/containers", "GET /v1/attempt/artifacts")
FIND_NOTHING += ("/rewinds",)
# These name nothing that exists, so they act in the caller's own namespace. Deleting no job succeeds too.
NAME_NOTHING = ["GET /v1/jobs", "POST /v1/jobs", "GET /v1/keys", "POST /v1/keys", "GET /v1/registry"]
NAME_NOTHING += ["POST /v1/registry", "POST /v1/sandboxes", "DELETE /v1/jobs/{job}"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    settings = {"read_key": READ_KEY, "sandboxes": json.dumps(SANDBOXES)}
    with RedisProcess(folder) as redis, ServerProcess(redis.url, folder / "log", **settings) as process:
        yield process
    assert "Traceback" not in process.log.read_text()


async def test_the_table_has_every_route(server):
    documented = operations((await http("GET", f"{server.url}/openapi.json"))[1])
    listed = [route.partition("?")[0] for routes in WHO_MAY.values() for route in routes]
    gateway = ["GET /v1/models", "GET /v1/models/{name}"]
    for pattern in (each for dialect in DIALECTS.values() for each in (dialect.path, dialect.count_path) if each):
        [route] = [route for route in listed if pattern.fullmatch(route.removeprefix("POST "))]
        gateway.append(route)
    assert sorted(listed) == sorted([*documented, *gateway, "GET /openapi.json"])


async def answer_any_dialect(_):
    reply = vllm_reply()
    reply["choices"][0]["text"] = "hi"
    return reply


async def keys_of(scene, other):
    keys = {"none": None, "wrong": "wrong", "read": READ_KEY, "model-servers-key": MODEL_KEY}
    keys |= {"viewer": viewer_key(ADMIN_KEY), "readers-viewer": viewer_key(READ_KEY), "wrong-viewer": viewer_key("")}
    for whose, lease in {"": scene.agent, "neighbours-": scene.neighbour, "expired-": scene.ended}.items():
        keys |= {f"{whose}token": lease.token, f"{whose}model-key": lease.model_key}
    keys["verifiers-token"] = scene.verifier.token
    keys["sandbox"], keys["other-sandbox"] = scene.sandbox["key"], scene.other_sandbox["key"]
    keys["forged-sandbox"] = keys["other-sandbox"].replace(scene.other_sandbox["id"], scene.sandbox["id"])
    for scope in JOB_SCOPES:
        keys[scope] = await scene.job.runner.make_key(scope)
        keys[f"other-jobs-{scope}"] = await other.runner.make_key(scope)
        keys[f"forged-{scope}"] = keys[f"other-jobs-{scope}"].replace(other.id, scene.job.id)
    return keys | {"admin": ADMIN_KEY}


async def state_of(scene):
    """All that a caller could have changed, less what a neighbour may do to its own attempt."""
    store, job = scene.job.store, scene.job
    rollouts = [rollout for rollout in await job.rollouts() if rollout.id != scene.neighbour.rollout_id]
    status = (await job.status()).model_dump(exclude={"usage"})
    return rollouts, status, len(await store.list_jobs()), await store.list_models()


@pytest.mark.parametrize("who", WHO_MAY)
async def test_only_those_in_the_table_get_in(server, model, who):
    model.answer = answer_any_dialect
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as admin:
        other = await Driver.start(admin)
        for route in WHO_MAY[who]:
            scene = await Scene.start(admin, model)
            keys, before = await keys_of(scene, other), await state_of(scene)
            allowed = set(keys) if who == ANYONE else set(who.split())
            allowed |= {"viewer", "readers-viewer"} if "read" in allowed else set()
            writers = sorted(allowed & MAY_WRITE)
            for caller in sorted(keys.keys() - writers):
                status, text = await scene.send(route, keys[caller])
                check(route, caller, allowed, status)
                assert not any(key in text for key in keys.values() if key not in (None, "wrong")), (route, caller)
            assert await state_of(scene) == before, route
            for caller in writers:
                check(route, caller, allowed, (await scene.send(route, keys[caller]))[0])


def check(route, caller, allowed, status):
    if caller in allowed:
        expected = {200, 204} | ({404, 409} if any(part in route for part in FIND_NOTHING) else set())
    elif caller.startswith("expired-") and any(each.endswith(caller.removeprefix("expired-")) for each in allowed):
        expected = {410}
    else:
        expected = {401, 403}
    assert status in expected, (route, caller)


def routes_and_roles():
    """Each route that needs a key, and the roles that let a team in."""
    for who, routes in WHO_MAY.items():
        least = next((place for place, role in enumerate(TEAM_ROLES) if f"team-{role}" in who.split()), len(TEAM_ROLES))
        if who != ANYONE:
            yield from ((route, TEAM_ROLES[least:]) for route in routes)


@pytest.mark.heavy
async def test_a_team_does_to_its_own_what_its_role_allows(server, model):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY, namespace="owners") as admin:
        keys = [(role, (await admin.create_key(role, role=role)).key) for role in TEAM_ROLES]
        keys.append(("read", viewer_key(keys[-1][1])))
        scene = await Scene.start(admin, model)
        before = await state_of(scene)
        for route, roles in routes_and_roles():
            for role, key in keys:
                if role not in roles or "read" in roles:
                    check(route, role, roles, (await scene.send(route, key))[0])
        assert await state_of(scene) == before
        for route, roles in routes_and_roles():
            if roles and "read" not in roles:
                scene = await Scene.start(admin, model)
                check(route, roles[0], roles, (await scene.send(route, dict(keys)[roles[0]]))[0])


@pytest.mark.parametrize("owner", ["team-a", None])
async def test_a_team_neither_sees_nor_changes_what_is_not_its_own(server, model, owner):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY, namespace=owner) as admin:
        scene = await Scene.start(admin, model)
        stranger = await admin.create_key("stranger", role="admin", namespace=f"strangers-{uuid.uuid4().hex}")
        job = scene.job
        private = [job.id, job.name, ROW_TEXT, MODEL_KEY, scene.spare_key.id, scene.sandbox["id"]]
        # The release's models are for every team to use.
        private += [owner, model.name] if owner else []

        async def owned():
            keys = [key for key in await admin.list_keys() if key.namespace != stranger.namespace]
            models = [each for each in await admin.list_models() if each.name == model.name]
            version = await admin.get_policy_version(model.name)
            return await job.rollouts(), await job.status(), keys, models, version

        before = await owned()
        for route, roles in routes_and_roles():
            for given in ({}, {"job": job.name}):
                status, text = await scene.send(route, stranger.key, **given)
                assert status in strangers_statuses(route, roles, owner, given), (route, given, text)
                named = [value for name, value in (scene.parameters(route) | given).items() if f"{{{name}}}" in route]
                assert [each for each in private if each in text and each not in " ".join(named)] == [], route
            assert (await scene.send(route, stranger.key, namespace="team-a"))[0] in (401, 403), route
        assert await owned() == before


def strangers_statuses(route, roles, owner, given):
    if not roles:
        return {401, 403}
    if route == "DELETE /v1/jobs/{job}" and given:
        return {400}
    if route in NAME_NOTHING:
        return {200, 204}
    if "/registry/" in route and owner is None:
        return {200} if "read" in roles else {403}
    return {204} if route == "DELETE /v1/registry/{name}" else {404}
