"""A key's life, and the ways into another team that the table of routes does not try."""

import json
import uuid
from contextlib import suppress

import pytest
import redis

from rollyard import AsyncRolloutStore, ErrorCode, RollyardError
from rollyard.common.viewer import viewer_key
from rollyard.schemas.keys import MAX_KEYS_PER_NAMESPACE
from rollyard.store.attempts.judge import without_keys
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import until

SPEC = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}}
OFFER = {"images": ["tools:*"]}


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    with RedisProcess(tmp_path_factory.mktemp("keys")) as process:
        yield process


@pytest.fixture(scope="module")
def server(own_redis, tmp_path_factory):
    with ServerProcess(own_redis.url, tmp_path_factory.mktemp("keys") / "log", sandboxes=json.dumps(OFFER)) as process:
        yield process
    assert "Traceback" not in process.log.read_text()


@pytest.fixture
def replica(own_redis, tmp_path):
    with ServerProcess(own_redis.url, tmp_path / "log") as process:
        yield process


@pytest.fixture
async def admin(server):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
        yield store


@pytest.fixture
async def team(admin, server):
    """Gives a store that holds a new key, by default a new team's, and that key."""
    stores = []

    async def team(role="train", namespace=None):
        made = await admin.create_key("test", role=role, namespace=namespace or f"team-{uuid.uuid4().hex}")
        stores.append(await AsyncRolloutStore.connect(server.url, key=made.key))
        return stores[-1], made

    yield team
    for store in stores:
        await store.close()


async def refusal(call):
    with pytest.raises(RollyardError) as raised:
        await call
    return raised.value.code, str(raised.value)


async def test_a_key_is_shown_once_and_is_not_stored(team, own_redis, server):
    store, made = await team("admin")
    second = await store.create_key("second", role="read")
    listed = await store.list_keys()
    assert [(key.id, key.namespace, key.created_by) for key in listed] == [
        (made.id, made.namespace, None),
        (second.id, made.namespace, made.id),
    ]
    with redis.Redis.from_url(own_redis.url) as client:
        stored = client.hget("rollyard:1:{registry}:team_keys", made.id).decode()
    shown = str(await http("GET", f"{server.url}/v1/keys", ADMIN_KEY))
    for secret in (made.key, viewer_key(made.key)):
        assert secret.partition(".")[2] not in stored + shown + repr(made) + server.log.read_text()
    assert without_keys(f"KEY={made.key}\n") == "KEY=[key]\n"
    forged = [made.key.replace(made.id, second.id), viewer_key(made.key).removeprefix("view-"), "ryk-", "ryk-é"]
    assert {(await http("GET", f"{server.url}/v1/jobs", key))[0] for key in forged} == {401}
    for neither in ("", "second"):
        assert "neither" in (await refusal(store.revoke_key(neither)))[1]
    await store.revoke_key(second.key)
    assert await store.list_keys() == listed[:1]


@pytest.mark.heavy
async def test_a_revocation_reaches_every_replica_and_the_keys_made_from_it(team, admin, replica, server):
    store, made = await team()
    colleague, _ = await team(namespace=made.namespace)
    job = await Driver.start(store, close=False)
    workers_key = await job.runner.make_key("tasks")
    colleagues_key = await colleague._runner_client(job.id).make_key("tasks")
    assert without_keys(workers_key) == "[key]"

    async def statuses(server):
        keys = (made.key, viewer_key(made.key), workers_key, workers_key.replace(f".by.{made.id}", ""), colleagues_key)
        return [(await http("GET", f"{server.url}/v1/jobs/{job.id}", key))[0] for key in keys]

    assert await statuses(server) == await statuses(replica) == [200, 200, 200, 401, 200]
    await admin.revoke_key(made.id)
    assert await statuses(server) == [401, 401, 401, 401, 200]

    async def has_heard():
        return await statuses(replica) == [401, 401, 401, 401, 200]

    await until(has_heard)
    assert (await refusal(admin.revoke_key(made.id)))[0] == ErrorCode.NOT_FOUND


@pytest.mark.heavy
@pytest.mark.long
async def test_a_key_needs_a_namespace_and_a_namespace_has_only_so_many(team, admin):
    assert "-n team-a" in (await refusal(admin.create_key("a", role="read")))[1]
    assert "lower-case" in (await refusal(admin.create_key("a", role="read", namespace="Team A")))[1]
    assert "role" in (await refusal(admin.create_key("a", role="owner", namespace="a")))[1]
    store, _ = await team("admin")
    for _ in range(MAX_KEYS_PER_NAMESPACE - 1):
        await store.create_key("a", role="read")
    assert "revoke some" in (await refusal(store.create_key("a", role="read")))[1]


async def test_two_teams_use_one_name_and_one_consumer_name(team):
    name = f"job-{uuid.uuid4().hex}"
    stores = [(await team())[0] for _ in range(2)]
    jobs = [Driver(store, await store.create_job(name, SPEC)) for store in stores]
    for number, (store, job) in enumerate(zip(stores, jobs, strict=True)):
        await store.add_tasks(name, [{"team": number}])
        await job.finish(await job.next(), {"reward": number})
    checkpoints = []
    for number, store in enumerate(stores):
        checkpoints.append(await store.checkpoint(name, "trainer"))
        for _ in range(2):
            batch = await store.take_groups(name, "trainer", 1, timeout=10)
            assert batch.groups[0].rollouts[0].input == {"team": number}
            await store.acknowledge(batch)
            await store.rewind(checkpoints[number])
    assert (await refusal(stores[0].rewind(checkpoints[1])))[0] == ErrorCode.NOT_FOUND


@pytest.mark.parametrize("owner", ["team-a", None])
async def test_no_field_names_a_job_outside_the_team(team, admin, owner):
    store, made = await team()
    theirs = await admin.create_job(f"job-{uuid.uuid4().hex}", SPEC, namespace=owner)
    [group] = await admin.add_tasks(theirs.job_id, [{"q": 1}])
    [lease] = await Driver(admin, theirs).lease()
    code, message = await refusal(store.create_job(theirs.name, SPEC, job_id=theirs.job_id))
    assert (code, "is taken" in message) == (ErrorCode.CONFLICT, True)

    for field, more in {"rescoreOf": {"verifier": VERIFIER}, "keepSuccessesOf": {}}.items():
        unknown = str(uuid.uuid4())
        _, expected = await refusal(store.create_job("copy", SPEC | more | {field: unknown}))
        _, message = await refusal(store.create_job("copy", SPEC | more | {field: theirs.job_id}))
        assert message == expected.replace(unknown, theirs.job_id)
    _, message = await refusal(store.create_job("copy", SPEC | {"keepSuccessesOf": theirs.name}))
    assert theirs.job_id not in message

    ours = await Driver.start(store)
    assert (await refusal(ours.finish(lease, {"reward": 1})))[0] == ErrorCode.FORBIDDEN
    assert (await refusal(ours.runner.heartbeat([lease.id])))[0] == ErrorCode.FORBIDDEN
    for leaf in ("lookups", "task-settings", "cancellations"):
        url = f"{ours.runner.url}/v1/jobs/{ours.id}/{leaf}"
        assert (await http("POST", url, made.key, {"ids": group.rollout_ids}))[0] == 400
    # Such a lease, and its attempt's keys, could outlive the key for good.
    assert (await refusal(ours.lease(expires=False)))[0] == ErrorCode.FORBIDDEN


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"sandboxes": {"images": ["tools:1", "tools:2.*"]}}, None),
        ({"podTemplate": {"spec": {"hostPID": True}}}, None),
        ({"sandboxes": {"images": ["*"]}}, "is not allowed"),
        ({"sandboxes": {"warm": [{"image": "other", "count": 1}]}}, "is not allowed"),
        ({"sandboxes": {"images": ["tools:1"], "podTemplate": {"spec": {"hostPID": True}}}}, "podTemplate differs"),
        ({"verifier": VERIFIER | {"sameContainer": True}}, "as a RolloutJob"),
        ({"tasks": {"harbor": "tasks", "keepOpen": True}}, "as a RolloutJob"),
    ],
)
async def test_a_teams_job_gets_only_the_sandboxes_that_the_release_offers(team, fields, problem):
    """The operator runs no pod from the job's own podTemplate, since the job has no RolloutJob."""
    store, _ = await team()
    if problem is None:
        await store.create_job("job", SPEC | fields)
        await store.delete_job("job")
    else:
        code, message = await refusal(store.create_job("job", SPEC | fields))
        assert (code, problem in message) == (ErrorCode.FORBIDDEN, True), message
        assert await store.list_jobs() == []


async def test_a_team_cannot_put_its_own_job_in_the_place_of_a_rollout_jobs(team, admin):
    """The operator asks by id, and would run the new job's command with the RolloutJob's service account."""
    store, made = await team()
    operator = Driver(admin, await admin.create_job("job", SPEC, namespace=made.namespace))
    await store.delete_job(operator.id)
    assert (await refusal(store.create_job(operator.id, SPEC)))[0] == ErrorCode.INVALID
    own = Driver(store, await store.create_job("job", SPEC, job_id=operator.id))
    await store.add_tasks(own.id, [{"q": 1}])
    assert (await refusal(operator.lease(expires=False)))[0] == ErrorCode.FORBIDDEN
    assert (await refusal(operator.runner.make_key("runner")))[0] == ErrorCode.FORBIDDEN
    assert len(await own.lease()) == 1
    assert (await http("GET", f"{own.runner.url}/v1/jobs/{own.id}/leases", ADMIN_KEY))[0] == 403


async def test_a_replica_that_remembers_a_deleted_job_leases_nothing_of_the_one_in_its_place(team, admin, replica):
    store, made = await team()
    job = await admin.create_job("job", SPEC, namespace=made.namespace)
    async with AsyncRolloutStore.connect(replica.url, key=ADMIN_KEY) as other:
        assert await Driver(other, job).lease() == []
        await store.delete_job(job.job_id)
        await store.create_job("job", SPEC, job_id=job.job_id)
        await store.add_tasks(job.job_id, [{"q": 1}])
        # Once the replica has read the new job, it refuses.
        with suppress(RollyardError):
            await Driver(other, job).lease()
    assert (await store.get_job(job.job_id)).counts.running == 0


async def test_a_team_makes_no_key_that_reaches_a_rollout_jobs_containers(team, admin):
    store, made = await team()
    spec = SPEC | {"verifier": VERIFIER | {"sameContainer": True}}
    job = await admin.create_job("job", spec, namespace=made.namespace)
    assert (await refusal(Driver(store, job).runner.make_key("runner")))[0] == ErrorCode.FORBIDDEN
    await Driver(store, job).runner.make_key("tasks")
    await (await Driver.start(store)).runner.make_key("runner")
