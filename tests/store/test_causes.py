"""Alike failures are one cause, and rare causes hide no common one."""

import json

import pytest

from rollyard.store.reading.causes import cause_of
from rollyard.store.summaries.by_cause import ByCause
from tests.support.jobs import VERIFIER, Driver


def cause(message, kind="infrastructure"):
    return cause_of({"kind": kind, "message": message}).text


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("bad byte at line 1 column 5", "bad byte at line 20 column 113", "bad byte at line N column N"),
        ("it has 1,048,577 bytes", "it has 12.5 bytes", "it has N bytes"),
        ("it used 512Mi.", "it used 2Gi.", "it used …."),
        ("cannot read /tmp/a/b.txt: denied", "cannot read out/c: denied", "cannot read …: denied"),
        ("sandbox 3fa9c2d1-77aa is gone", "sandbox b-0c11 is gone", "sandbox … is gone"),
        ("it doesn't know 'a b'", 'it doesn\'t know "it\'s \\"c\\""', "it doesn't know …"),
        ("no answer from http://a:1/x?y", "no answer from 10.0.0.7:8000", "no answer from …"),
        ("shape [1, 2, 3] is wrong", "shape [4] is wrong", "shape [N] is wrong"),
        ("cannot parse '" + "x" * 5000 + "'", "cannot parse 'y'", "cannot parse …"),
        (
            'status 400: {"error": {"message": "9 is long"}}',
            'status 400: {"detail": "12 is long"}',
            "status 400: N is long",
        ),
        ("the result is malformed (a: unknown field)", "the result is malformed (b: x)", "the result is malformed"),
    ],
    ids=range(11),
)
def test_messages_that_differ_in_particulars_share_a_cause(first, second, shared):
    assert cause(first) == cause(second) == shared


@pytest.mark.parametrize(
    "message",
    ["the agent exited with code 137", "it answered with status 503", "the agent raised urllib3.Http2Error"],
)
def test_what_tells_failures_apart_is_kept(message):
    assert cause(message) == message


@pytest.mark.parametrize("each_rare", [1, 3])
def test_a_common_cause_shows_after_and_amid_a_flood_of_rare_ones(each_rare):
    causes = ByCause()
    for n in range(10_000):
        for _ in range(each_rare):
            causes.add("agent", f"rare {n}", n)
        if n >= 5000 and n % 10 == 0:
            causes.add("model", "common", n)
    found = causes.commonest()
    assert found[0] == ("model", "common", 500, 5000)
    assert [each.cause for each in found[100:]] == ["other causes"]
    assert sum(each.times for each in found) == 10_000 * each_rare + 500


async def test_results_cut_off_at_any_place_are_one_cause(admin):
    whole = json.dumps({"reward": 0.5, "output": {"a": [1, True, None, "é"] * 9}})
    job = await Driver.start(admin, [{}] * 101, config={"maxAttempts": 1}, parallelism=101)
    *cut, crashing = await job.lease()
    for length, lease in enumerate(cut, 1):
        await job.finish(lease, whole[:length])
    await job.finish(crashing, exit_code=3)
    first, second = (await admin.get_summary(job.id)).failures
    assert (first.count, first.cause) == (100, "the result is cut off or is not JSON that can be kept")
    assert first.message.endswith("at line 1 column 1")
    assert (second.count, second.cause) == (1, "the agent exited with code 3")
    assert len([rollout async for rollout in admin.iter_rollouts(job.id, cause=first.cause)]) == 100


async def test_a_cause_as_the_first_release_worded_it_still_finds_its_rollouts(admin):
    job = await Driver.start(admin, [{}] * 2, config={"maxAttempts": 1, "timeoutSeconds": 120})
    await job.finish(await job.next(), exit_code=1)
    await job.finish(await job.next(), ending="timeout")
    found = admin.iter_rollouts(job.id, cause="the agent ran past its timeout of 120 s")
    assert [rollout.id async for rollout in found] == [f"{job.id}.1"]


async def test_attempts_that_were_retried_are_counted_by_cause(admin):
    job = await Driver.start(admin, verifier=VERIFIER | {"maxAttempts": 2}, config={"maxAttempts": 2})
    await job.finish(await job.next(), ending="released")
    await job.finish(await job.next(), exit_code=1, log="KeyError: 'a'")
    await job.finish(await job.next())
    await job.finish(await job.next(), ending="lost", message="its node went away")
    await job.finish(await job.next(), {"reward": 1})
    summary = await admin.get_summary(job.id)
    assert summary.failures == []
    assert [(each.cause, each.count, each.example, each.attempt) for each in summary.retries] == [
        ("the agent exited with code 1 after KeyError", 1, f"{job.id}.0", 2),
        ("its node went away", 1, f"{job.id}.0", 4),
    ]


async def test_a_last_attempt_and_a_crash_that_was_scored_are_no_retries(admin):
    job = await Driver.start(admin, verifier=VERIFIER | {"maxAttempts": 1}, config={"onFailure": "Verify"})
    await job.finish(await job.next(), exit_code=1, run_seconds=1)
    await job.finish(await job.next(stage="verifier"), exit_code=2)
    summary = await admin.get_summary(job.id)
    assert ([each.kind for each in summary.failures], summary.retries) == (["verifier"], [])


async def test_exclusions_are_counted_whenever_they_come(admin):
    job = await Driver.start(admin, [{}] * 3)
    await job.finish(await job.next(), {"reward": 1})
    await admin.exclude_rollout(f"{job.id}.2", "a duplicate")
    assert [(each.reason, each.count) for each in (await admin.get_summary(job.id)).exclusions] == [("a duplicate", 1)]
    for number in range(3):
        await admin.exclude_rollout(f"{job.id}.{number}", f"it read /answers/{number}")
    found = [tuple(each.model_dump().values()) for each in (await admin.get_summary(job.id)).exclusions]
    assert found == [
        ("it read …", 2, f"{job.id}.0", "it read /answers/0"),
        ("a duplicate", 1, f"{job.id}.2", "a duplicate"),
    ]
