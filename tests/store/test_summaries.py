import asyncio
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollyard.store.reading.causes import cause_of
from rollyard.store.summaries.histogram import Bins
from tests.support.jobs import VERIFIER, Driver
from tests.support.upstream import HELLO, ScriptedModel, sdk, vllm_reply

TRACEBACK = "Traceback (most recent call last):\n  File 'agent.py', line 3\n"


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-5, 5), min_size=1, max_size=40))
def test_a_histogram_holds_every_value_in_its_own_bin(values):
    bins = Bins(most=8, finest=-30)
    for value in values:
        bins.add(value, value)
    histogram = bins.histogram()
    places = [math.floor(Fraction(value) / Fraction(histogram.width)) for value in values]
    assert max(places) - min(places) < 8
    for place, found in zip(sorted(set(places)), histogram.bins, strict=True):
        own = [value for value, at in zip(values, places, strict=True) if at == place]
        assert (found.low, found.high, found.count) == (min(own), max(own), len(own))
        assert found.mean == pytest.approx(float(sum(map(Fraction, own)) / len(own)))


@pytest.mark.parametrize(
    ("kind", "message", "cause", "line"),
    [
        ("agent", "the agent exited with code 3\nfirst\nlast\n", "the agent exited with code 3", "last"),
        (
            "agent",
            f"the agent exited with code 1\n{TRACEBACK}OSError: a\n\n{TRACEBACK}json.JSONDecodeError: b\nbye",
            "the agent exited with code 1 after json.JSONDecodeError",
            "json.JSONDecodeError: b",
        ),
        ("agent", "the agent raised KeyError: 'x7'\nKeyError: 'x7'", "the agent raised KeyError", "KeyError: 'x7'"),
        (
            "timeout",
            "the agent ran past its timeout\nValueError: old\nwaiting",
            "the agent ran past its timeout",
            "waiting",
        ),
        ("infrastructure", "pod math-agent-0123456789ab was deleted", "its pod was deleted", ""),
        (
            "verifier",
            f"it exited with code 1\nError: again\n{TRACEBACK}KeyError: 1\n{TRACEBACK}    wait()\nhttpx.ReadTimeout\n",
            "it exited with code 1 after httpx.ReadTimeout",
            "httpx.ReadTimeout",
        ),
        (
            "agent",
            "it exited with code 1\nTypeError: x\n  at a.js:1",
            "it exited with code 1 after TypeError",
            "TypeError: x",
        ),
        ("infrastructure", "x" * 900, "x" * 200, ""),
    ],
)
def test_alike_failures_share_a_cause(kind, message, cause, line):
    assert cause_of({"kind": kind, "message": message}) == (cause, line)


async def test_each_cause_finds_its_rollouts(admin):
    job = await Driver.start(admin, [{}] * 4, config={"maxAttempts": 1})
    logs = ["KeyError: 1", "ValueError: 2", "KeyError: 3"]
    for lease, log in zip(await job.lease(3), logs, strict=True):
        await job.finish(lease, exit_code=1, log=TRACEBACK + log)
    found = {}
    for failure in (await admin.get_summary(job.id)).failures:
        rollouts = [rollout.task_id async for rollout in admin.iter_rollouts(job.id, cause=failure.cause)]
        found[failure.log_line] = failure.count, rollouts
    assert found == {"KeyError: 1": (2, ["0", "2"]), "ValueError: 2": (1, ["1"])}


async def test_a_job_that_fails_under_a_live_attempt_says_why(admin):
    job = await Driver.start(admin, [{}] * 3)
    await job.next(expires=False)
    await job.runner.fail_job("cannot pull the image")
    [failure] = (await admin.get_summary(job.id)).failures
    assert (failure.kind, failure.cause, failure.count) == ("infrastructure", "cannot pull the image", 3)
    assert len([rollout async for rollout in admin.iter_rollouts(job.id, cause=failure.cause)]) == 3


async def test_rewards_by_version_and_where_the_time_went(admin):
    async def slowly(_):
        await asyncio.sleep(0.3)
        return vllm_reply()

    async with ScriptedModel().serving() as model:
        model.answer = slowly
        await model.register(admin)
        job = await Driver.start(admin, [{}] * 2, model={"name": model.name}, verifier=VERIFIER)
        for version, reward in [(1, 0.25), (2, 0.75)]:
            async with admin.updating_weights(model.name, version=version):
                pass
            lease = await job.next(stage="agent")
            create = sdk(job.runner.url, lease).chat.completions.create
            await asyncio.gather(*(create(model="any", messages=HELLO, seed=seed) for seed in range(4)))
            await asyncio.sleep(0.2)
            await job.finish(lease, run_seconds=0)
            await job.finish(await job.next(stage="verifier"), {"reward": reward})
    summary = await admin.get_summary(job.id)
    assert [(each.low, each.mean) for each in summary.reward_by_version["train"].bins] == [(1, 0.25), (2, 0.75)]
    assert [(each.low, each.count) for each in summary.rewards.bins] == [(0.25, 1), (0.75, 1)]
    assert sum(each.count for each in summary.throughput.bins) == 2
    spent = summary.time_spent
    assert spent.model >= 0.299
    assert spent.start >= 0.199
    assert spent.environment == 0
    # Four calls at once count once, or the parts would come to more than the whole.
    attempts = [attempt for rollout in await job.rollouts() for attempt in await admin.list_attempts(rollout.id)]
    whole = sum((attempt.ended_at - attempt.started_at).total_seconds() for attempt in attempts) / 2
    assert spent.start + spent.model + spent.verifier == pytest.approx(whole, abs=0.002)
    assert spent.queue >= 0.25


async def test_rewards_that_differ_only_by_rounding_are_the_same(admin):
    groups = [(0.3, 0.1 + 0.2), (1, 0.7 + 0.2 + 0.1), (1e-15, 2e-15), (1e9, 1e9 + 1), (0, 1e-30)]
    job = await Driver.start(admin, [{}] * len(groups), samplesPerTask=2, parallelism=10)
    for lease in await job.lease():
        await job.finish(lease, {"reward": groups[int(lease.task_id)][lease.sample]})
    taken = await admin.take_groups(job.id, "trainer", 5, drop_equal_rewards=True)
    assert sorted(group.task_id for group in taken.groups) == ["2", "3", "4"]
    ones = [rollout.reward async for rollout in admin.iter_rollouts(job.id, min_reward=1, max_reward=1)]
    assert ones == [1, 0.9999999999999999]

    solved = await Driver.start(admin, [{}] * 2)
    for reward in ones:
        await solved.finish(await solved.next(), {"reward": reward})
    summary = await admin.get_summary(solved.id)
    assert (summary.pass_at_k, [each.count for each in summary.rewards.bins]) == ({"train": {1: 1}}, [2])
