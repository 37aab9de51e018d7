"""Which endpoint each rollout's calls go to."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

import pytest

from rollyard import Model
from rollyard.gateway.routing import router
from rollyard.gateway.routing.choice import choose
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.tokenizers import stub_folder
from tests.support.upstream import HELLO, ScriptedModel, registered, until


@pytest.mark.parametrize(
    ("count", "loads", "siblings", "expected", "chosen"),
    [
        pytest.param(4, [9, 5, 7], "", 25, "bbbb", id="a new group goes whole to the least loaded"),
        pytest.param(4, [0, 0, 0], "", 48, "aaaa", id="also at the start of a burst"),
        pytest.param(1, [9, 5, 8], "c", 23, "c", id="a late sample joins its siblings"),
        pytest.param(1, [9, 5, 8], "ac", 23, "c", id="the less loaded of them"),
        pytest.param(1, [20, 5, 8], "a", 34, "b", id="unless they are overloaded"),
        pytest.param(1, [9, 5, 8], "z", 23, "b", id="or on an endpoint that is gone"),
        pytest.param(8, [0, 0, 0, 0], "", 8, "aabbccdd", id="the only group uses every engine"),
        pytest.param(5, [0, 0, 0, 0], "", 5, "abcda", id="also if it does not divide evenly"),
        pytest.param(8, [0, 0, 0, 0], "", 16, "aaaabbbb", id="one of two groups uses half"),
        pytest.param(8, [8, 8, 8, 8], "", 40, "aabbccdd", id="a fifth group on four engines is shared"),
        pytest.param(8, [32, 32, 32, 32], "", 136, "aaaaaaaa", id="a seventeenth is not"),
        pytest.param(2, [0, 0, 0, 0], "", 2, "ab", id="fewer samples than engines"),
        pytest.param(4, [16, 16, 0], "", 36, "cccc", id="a new endpoint is filled first"),
        pytest.param(3, [7], "", 0, "aaa", id="one endpoint"),
    ],
)
def test_the_choice(count, loads, siblings, expected, chosen):
    assert "".join(choose(count, dict(zip("abcd", loads, strict=False)), siblings, expected)) == chosen


class Fleet:
    """The engines of one model."""

    def __init__(self, admin, engines):
        self.admin, self.engines, self.name = admin, engines, engines[0].name
        self.jobs = []

    async def use(self, *indexes, **fields):
        urls = [self.engines[index].url for index in indexes]
        await self.admin.add_model(Model(name=self.name, endpoints=urls, **fields))

    async def start(self, groups, samples, **spec):
        spec = {"model": {"name": self.name}, "samplesPerTask": samples, "parallelism": 256} | spec
        job = await Driver.start(self.admin, [{"q": n} for n in range(groups)], **spec)
        self.url = job.runner.url
        self.jobs.append(job)
        return job

    async def call(self, leases, *urls):
        """One call each, all at once and through the servers in turn. Returns the engine that each went to."""
        urls, asked = urls or [self.url], {"model": self.name, "messages": HELLO}
        calls = (
            http("POST", f"{urls[n % len(urls)]}/v1/chat/completions", lease.model_key, asked | {"user": lease.id})
            for n, lease in enumerate(leases)
        )
        assert {status for status, _ in await asyncio.gather(*calls)} == {200}
        found = {request["user"]: n for n, engine in enumerate(self.engines) for request in engine.requests}
        for engine in self.engines:
            engine.requests.clear()
        return [found[lease.id] for lease in leases]


@pytest.fixture
async def fleet(admin):
    async with AsyncExitStack() as stack:
        fleet = Fleet(admin, [await stack.enter_async_context(ScriptedModel().serving()) for _ in range(4)])
        yield fleet
    # Or their attempts would count against a later test's engine that gets the same port.
    for job in fleet.jobs:
        await admin.delete_job(job.id)


@pytest.fixture
async def link(shared_redis):
    link = Link(shared_redis.url, None)
    yield link
    await link.close()


def engines_by_group(leases, engines):
    groups = defaultdict(set)
    for lease, engine in zip(leases, engines, strict=True):
        groups[lease.input].add(engine)
    return list(groups.values())


async def test_a_burst_on_two_servers_is_even_keeps_groups_together_and_leaves_nothing(fleet, replica, link):
    await fleet.use(0, 1, 2)
    job = await fleet.start(groups=6, samples=4)
    leases = await job.lease()
    first = await fleet.call(leases, fleet.url, replica.url)
    assert Counter(first) == {0: 8, 1: 8, 2: 8}
    assert [len(engines) for engines in engines_by_group(leases, first)] == [1] * 6

    writes = await link.call("HGET", keys.key(job.id, "job"), "placements")
    assert await fleet.call(leases, replica.url, fleet.url) == first
    assert await link.call("HGET", keys.key(job.id, "job"), "placements") == writes

    await job.finish(leases[0], {"reward": 1})
    await fleet.admin.cancel_job(job.id)
    await until(lambda: _is_finished(job))
    assert json.loads(await link.call("HGET", keys.key(job.id, "job"), "loads")) == {}
    assert b"endpoints" not in b"".join(await link.call("HVALS", keys.key(job.id, "rollouts")))


async def _is_finished(job):
    return (await job.status()).finished


async def test_only_those_on_a_removed_endpoint_move_and_an_added_one_takes_new_groups(fleet, link):
    await fleet.use(0)
    job = await fleet.start(groups=12, samples=2)
    early = await job.lease(6)
    assert await fleet.call(early) == [0] * 6
    assert await link.call("HGET", keys.key(job.id, "job"), "placements") is None

    await fleet.use(2, 1, 0)
    assert await fleet.call(early) == [0] * 6
    leases = early + await job.lease(12)
    before = await fleet.call(leases)
    assert Counter(before) == {0: 6, 1: 6, 2: 6}

    await fleet.use(0, 1, 2, 3)
    assert await fleet.call(leases) == before
    late = await job.lease()
    assert await fleet.call(late) == [3] * 6

    await fleet.use(0, 2, 3)
    after = await fleet.call(leases)
    assert [old for old, new in zip(before, after, strict=True) if old != new] == [1] * 6
    assert Counter(after) == {0: 8, 2: 8, 3: 2}
    await fleet.use(0, 1, 2, 3)
    assert await fleet.call(leases + late) == after + [3] * 6


async def test_a_new_group_goes_where_rollouts_have_ended_and_a_retry_joins_its_siblings(fleet):
    await fleet.use(0, 1)
    job = await fleet.start(groups=5, samples=4)
    leases = await job.lease(16)
    engines = await fleet.call(leases)
    for lease in leases[:4]:
        await job.finish(lease, {"reward": 1})
    late = await job.lease(1)
    assert await fleet.call(late) == [engines[0]]
    late += await job.lease(3)
    assert await fleet.call(late) == [engines[0]] * 4

    # The other engine is now the less loaded.
    others = [lease for lease, engine in zip(leases, engines, strict=True) if engine != engines[0]]
    for lease in others[:2]:
        await job.finish(lease, {"reward": 1})
    await job.finish(late[0], exit_code=1)
    assert await fleet.call([await job.next()]) == [engines[0]]


async def test_jobs_share_the_endpoints_and_each_model_of_a_job_has_its_own_placement(fleet):
    await fleet.use(0, 1, 2, 3)
    lone = []
    for _ in range(4):
        lone += await fleet.call(await (await fleet.start(groups=1, samples=1)).lease())
    assert sorted(lone) == [0, 1, 2, 3]

    helper = Fleet(fleet.admin, fleet.engines[::-1])
    await helper.use(0, 1)
    await fleet.use(0, 1)
    verifier = VERIFIER | {"model": {"name": helper.name}}
    job = await fleet.start(groups=2, samples=2, auxiliaryModels=[{"name": helper.name}], verifier=verifier)
    helper.url, leases = fleet.url, await job.lease()
    own, helpers = await fleet.call(leases), await helper.call(leases)
    assert sorted(own) == sorted(helpers) == [0, 0, 1, 1]
    assert (await fleet.call(leases), await helper.call(leases)) == (own, helpers)
    for lease in leases:
        await job.finish(lease)
    assert sorted(await helper.call(await job.lease())) == [0, 0, 1, 1]


async def test_rollouts_leave_a_dead_endpoint_for_good(fleet, replica):
    await fleet.use(0, 1, 2)
    leases = await (await fleet.start(groups=1, samples=3)).lease()
    before = await fleet.call(leases)
    assert sorted(before) == [0, 1, 2]
    site = next(iter(fleet.engines[0].runner.sites))
    address = fleet.engines[0].runner.addresses[0]
    await fleet.engines[0].runner.cleanup()
    after = await fleet.call(leases)
    assert [old for old, new in zip(before, after, strict=True) if old != new] == [0]

    await fleet.engines[0].runner.setup()
    await type(site)(fleet.engines[0].runner, *address).start()
    # That server has never seen it down.
    assert await fleet.call(leases, replica.url) == after


@pytest.mark.heavy
@pytest.mark.long
async def test_rollouts_wait_out_a_missed_probe_but_leave_a_frozen_endpoint(fleet):
    await fleet.use(0, 1)
    job = await fleet.start(groups=4, samples=1)
    leases = await job.lease(2)
    before = await fleet.call(leases)
    engine = fleet.engines[0]

    async def freeze():
        engine.unanswered_probes = 0
        engine.thawed.clear()
        await until(lambda: engine.unanswered_probes)
        await asyncio.sleep(1)

    await freeze()
    leases += await job.lease()
    calls = asyncio.create_task(fleet.call(leases))
    await until(lambda: len(fleet.engines[1].requests) >= 2)
    assert not engine.requests
    engine.thawed.set()
    after = await calls
    assert (after[:2], sorted(after[2:])) == (before, [0, 1])

    engine.hold()
    await freeze()
    assert await fleet.call(leases) == [1] * 4


@pytest.mark.heavy
async def test_an_interrupted_reply_goes_on_where_it_began(fleet, tmp_path):
    await fleet.use(0, 1, 2, 3, tokenizer=str(stub_folder(tmp_path)))
    for engine in fleet.engines:
        engine.speak([*b"abcdefghij", 257], seconds_each=0.1)
    [lease] = await (await fleet.start(groups=1, samples=1)).lease()
    body = {"model": fleet.name, "messages": HELLO, "max_tokens": 99}
    call = asyncio.create_task(http("POST", f"{fleet.url}/v1/chat/completions", lease.model_key, body))
    await until(lambda: any(engine.streamed for engine in fleet.engines))
    async with fleet.admin.updating_weights(fleet.name, version=1, interrupt=True):
        pass
    assert (await call)[0] == 200
    assert sorted(len(engine.requests) for engine in fleet.engines) == [0, 0, 0, 2]


async def test_an_endpoint_is_forgotten_once_it_is_no_longer_used(monkeypatch):
    monkeypatch.setattr(router, "_FORGET_SECONDS", 0.01)
    routes, released = router.Router(placements=None), asyncio.Event()
    busy = registered("http://127.0.0.1:1")
    call = asyncio.create_task(routes.send(busy, None, lambda _: released.wait()))
    routes.endpoint("http://127.0.0.1:2/v1")
    await until(lambda: list(routes._known) == busy.endpoints)
    released.set()
    await call
    await until(lambda: not routes._known)
    await routes.close()
