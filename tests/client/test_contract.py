"""One suite for the sync and async clients, remote and embedded."""

import asyncio
import inspect
import subprocess
import sys
import uuid

import pytest

import rollyard
from rollyard import AsyncRolloutStore, ErrorCode, Model, RolloutStore, RollyardError
from tests.support.servers import ADMIN_KEY, free_port

SPEC = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "samplesPerTask": 2}


async def settled(value):
    if inspect.isasyncgen(value):
        return [item async for item in value]
    if inspect.isgenerator(value):
        return list(value)
    return await value if inspect.isawaitable(value) else value


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    with RolloutStore.open(folder):
        yield folder


@pytest.fixture(params=["sync-remote", "async-remote", "sync-embedded", "async-embedded"])
async def store(request, shared_server, data_dir):
    kind = AsyncRolloutStore if request.param.startswith("async") else RolloutStore
    remote = request.param.endswith("remote")
    store = await settled(kind.connect(shared_server.url, key=ADMIN_KEY) if remote else kind.open(data_dir))
    yield store
    await settled(store.close())


async def test_a_job_from_creation_to_deletion(store):
    name = f"contract-{uuid.uuid4().hex[:8]}"
    job = await settled(store.create_job(name, SPEC))
    assert await settled(store.create_job(name, SPEC, job_id=job.job_id)) == job
    rows = [{"text": "$(HOME) $$ \"'\n😀" + "x" * 2**20}, *({"n": n} for n in range(120))]
    groups = await settled(store.add_tasks(name, iter(rows)))
    assert (await settled(store.update_job(name, parallelism=9))).spec.parallelism == 9
    rollouts = await settled(store.iter_rollouts(name))
    assert [rollout.id for rollout in rollouts] == [id_ for group in groups for id_ in group.rollout_ids]
    assert [rollout.input for rollout in rollouts[::2]] == rows
    assert await settled(store.get_rollout(rollouts[3].id)) == rollouts[3]
    await settled(store.cancel_job(name))
    assert (await settled(store.wait_for_job(name))).counts.cancelled == 242
    await settled(store.delete_job(name))
    assert name not in [job.name for job in await settled(store.list_jobs())]


async def test_the_registry_hides_keys_and_checks_endpoints(store):
    model = Model(name=uuid.uuid4().hex, endpoints=[f"http://127.0.0.1:{free_port()}"], api_key="sk-secret")
    with pytest.raises(RollyardError, match="cannot reach model"):
        await settled(store.add_model(model))
    await settled(store.add_model(model, check=False))
    assert model.model_copy(update={"api_key": None}) in await settled(store.list_models())
    await settled(store.remove_model(model.name))
    assert model.name not in [listed.name for listed in await settled(store.list_models())]


async def test_bad_arguments_are_rollyard_errors(store):
    with pytest.raises(RollyardError, match="paralelism: unknown field"):
        await settled(store.create_job("x", SPEC | {"paralelism": 1}))
    with pytest.raises(RollyardError, match="no job 'nope'"):
        await settled(store.get_job("nope"))


def test_both_clients_have_the_same_methods():
    def public(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    assert public(RolloutStore) == public(AsyncRolloutStore)


def test_a_wrong_key_or_address_fails_at_once(shared_server):
    for url, code in [(shared_server.url, "unauthorized"), (f"http://127.0.0.1:{free_port()}", "unavailable")]:
        with RolloutStore.connect(url, key="wrong") as store, pytest.raises(RollyardError) as raised:
            store.list_jobs()
        assert raised.value.code == ErrorCode(code)


async def test_closing_ends_a_call_that_another_thread_waits_on(shared_server):
    store = RolloutStore.connect(shared_server.url, key=ADMIN_KEY)
    waiting = asyncio.create_task(asyncio.to_thread(store.wait_for_job, store.create_job("open", SPEC).job_id))
    await asyncio.sleep(0.2)
    store.close()
    with pytest.raises(RollyardError, match="closed"):
        await waiting


def test_every_public_name_loads_and_none_pulls_in_the_server():
    program = "import sys; from rollyard import *; print({'fastapi', 'redis', 'kubernetes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert sorted(rollyard.__all__) == sorted(name for names in rollyard._HOMES.values() for name in names)


async def test_a_closed_store_stays_closed(store):
    await settled(store.close())
    with pytest.raises(RollyardError, match="closed"):
        await settled(store.list_jobs())
