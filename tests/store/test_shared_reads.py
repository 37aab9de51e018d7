import asyncio
import time
from types import SimpleNamespace

from rollyard.store.models.registry import Registry
from rollyard.store.redis.shared_reads import SharedReads


async def first_read_under_way(*values):
    """Each read finds the next of the values, once `go` is set."""
    waiting, go = list(values), asyncio.Event()

    async def read(name):
        value = waiting.pop(0)
        await go.wait()
        return value

    reads = SharedReads(read)
    first = asyncio.create_task(reads.get("a", since=0))
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_soon(go.set)
    return reads, first


async def test_a_read_is_shared_even_if_the_caller_who_began_it_leaves():
    reads, first = await first_read_under_way("old", "new")
    first.cancel()
    assert await reads.get("a", since=0) == "old"
    assert await reads.get("a", since=0) == "new"


async def test_a_read_that_began_too_early_is_not_joined():
    reads, first = await first_read_under_way("old", "new")
    assert [await reads.get("a", since=time.monotonic()), await first] == ["new", "old"]


async def test_a_read_from_before_a_write_is_not_joined():
    reads, first = await first_read_under_way("old", "new")
    reads.forget("a")
    assert [await reads.get("a", since=0), await first] == ["new", "old"]


async def test_one_who_joins_a_read_that_finds_nothing_reads_again():
    reads, first = await first_read_under_way(None, "new")
    assert [await reads.get("a", since=0), await first] == ["new", None]


async def test_a_read_can_still_be_joined_after_an_older_one_has_ended():
    old, new = asyncio.Future(), asyncio.Future()
    results = [old, new]

    async def read(name):
        return await results.pop(0)

    reads = SharedReads(read)
    first = asyncio.create_task(reads.get("a", since=0))
    second = asyncio.create_task(reads.get("a", since=time.monotonic() + 60))
    old.set_result("old")
    assert await first == "old"
    asyncio.get_running_loop().call_soon(new.set_result, "new")
    assert [await reads.get("a", since=0), await second] == ["new", "new"]


async def test_a_burst_of_calls_reads_the_names_of_the_models_once():
    commands = []

    async def call(command, *_):
        commands.append(command)
        await asyncio.sleep(0)
        return [b"policy"]

    registry = Registry(SimpleNamespace(call=call))
    found = await asyncio.gather(*map(registry.was_registered, ["policy", "other", "policy"]))
    assert (found, commands) == ([True, False, True], ["HKEYS"])
