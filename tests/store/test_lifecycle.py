import asyncio
import json
import random
import re

import pytest

from rollyard import ErrorCode, Model, RollyardError, Task
from rollyard.client.transport import Transport
from tests.support.jobs import VERIFIER, Driver, http


async def test_rollouts_run_in_order_within_parallelism_and_the_counts_add_up(admin):
    job = await Driver.start(admin, [{"q": "a"}, {"q": "b"}], samplesPerTask=2, parallelism=3)
    assert (await job.status()).phase == "Pending"
    leases = await job.lease()
    assert [(lease.task_id, lease.sample) for lease in leases] == [("0", 0), ("0", 1), ("1", 0)]
    assert await job.lease() == []
    status = await job.status()
    assert (status.phase, status.counts.running, status.counts.queued) == ("Running", 3, 1)

    for lease, result in zip(leases, [{"reward": 0.1}, {"reward": 0}, None], strict=True):
        await job.finish(lease, result)
    await job.finish(await job.next(), {"reward": 0.2, "output": [], "metrics": {"turns": 2}})
    status = await admin.wait_for_job(job.name)
    assert (status.phase, status.counts.succeeded, status.rewarded) == ("Complete", 4, 3)
    assert status.mean_reward == pytest.approx(0.1)
    rollouts = await job.rollouts()
    assert [rollout.reward for rollout in rollouts] == [0.1, 0, None, 0.2]
    assert (rollouts[3].output, rollouts[3].metrics, rollouts[3].stop_reason) == ([], {"turns": 2}, "completed")
    assert rollouts[3].verifier_output is None


async def test_a_crash_is_retried_after_a_backoff_and_never_scored(admin):
    job = await Driver.start(admin, config={"maxAttempts": 2})
    await job.finish(await job.next(), {"reward": 1}, exit_code=3, log="first")
    second = await job.next()
    await job.finish(second, ending="timeout", exit_code=None, log="second")
    [rollout] = await job.rollouts()
    assert (rollout.state, rollout.attempt, rollout.reward, rollout.error.kind) == ("failed", 2, None, "timeout")
    assert rollout.error.message.endswith("second")
    first, second = await admin.list_attempts(rollout.id)
    assert first.error.message == "the agent exited with code 3\nfirst"
    assert (second.started_at - first.ended_at).total_seconds() >= 0.5
    status = await job.status()
    assert (status.phase, status.mean_reward, status.last_error) == ("Failed", None, rollout.error)


async def test_lost_attempts_have_their_own_budget_and_released_ones_are_free(admin):
    job = await Driver.start(admin, config={"maxAttempts": 1, "maxLostAttempts": 2})
    for ending in ["released", "lost", "released", "lost"]:
        await job.finish(await job.next(), ending=ending, message="evicted")
    [rollout] = await job.rollouts()
    assert (rollout.attempt, rollout.error.kind, rollout.error.message) == (4, "infrastructure", "evicted")


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ('{"reward": 1', "cut off"),
        ('{"reward": NaN}', "NaN"),
        ('{"reward": 1e999}', "reward"),
        ('{"reward": "1"}', "reward"),
        ('{"score": 1}', "score: unknown field"),
        ("0.5", "malformed"),
        pytest.param('{"output": ' + "[" * 150 + "]" * 150 + "}", "limit of 100 levels", id="deep"),
    ],
)
async def test_a_malformed_result_fails_the_attempt_by_name(admin, result, cause):
    job = await Driver.start(admin, config={"maxAttempts": 1})
    await job.finish(await job.next(), result)
    [rollout] = await job.rollouts()
    assert (rollout.reward, rollout.error.kind) == (None, "agent")
    assert cause in rollout.error.message


async def test_only_the_verifier_sees_hidden_fields_and_sets_the_reward(admin):
    row = {"q": "2+2", "answer": 4, "big": 10**30}
    job = await Driver.start(admin, [row], tasks={"hiddenFields": ["answer"]}, verifier=VERIFIER)
    agent = await job.next()
    assert json.loads(agent.input) == {"q": "2+2", "big": 10**30}
    await job.finish(agent, {"reward": 99, "output": "4", "metrics": {"turns": 1}})
    await job.finish(await job.next(), exit_code=1)
    verifier = await job.next()
    assert (verifier.stage, verifier.attempt, verifier.command) == ("verifier", 2, ["grade"])
    assert json.loads(verifier.input) == {"task": row, "output": "4", "stop_reason": "completed"}
    await job.finish(verifier, {"reward": 1, "output": {"why": "right"}, "metrics": {"tests": 3}})
    [rollout] = await job.rollouts()
    assert (rollout.attempt, rollout.reward, rollout.output, rollout.input) == (1, 1, "4", row)
    assert (rollout.metrics, rollout.verifier_output) == ({"turns": 1, "tests": 3}, {"why": "right"})


async def test_a_failed_verifier_leaves_no_reward(admin):
    job = await Driver.start(admin, verifier=VERIFIER | {"maxAttempts": 1})
    await job.finish(await job.next(), {"reward": 1})
    await job.finish(await job.next(), ending="timeout")
    [rollout] = await job.rollouts()
    assert (rollout.state, rollout.reward, rollout.error.kind) == ("failed", None, "verifier")


async def test_agents_leave_room_for_waiting_verifiers(admin):
    job = await Driver.start(admin, samplesPerTask=5, parallelism=2, verifier=VERIFIER)
    first, _ = await job.lease()
    await job.finish(first)
    assert await job.lease(stage="agent") == []
    assert [lease.stage for lease in await job.lease()] == ["verifier"]


async def test_writes_are_repeatable_and_refused_once_the_attempt_is_over(admin):
    job = await Driver.start(admin)
    old = await job.next()
    steps = {"steps": [{"kind": "event", "name": "old"}]}
    assert [(await job.post(old, "steps", body))[1]["stored"] for body in (steps, steps, steps | {"id": "2"})] == [
        True,
        False,
        True,
    ]
    await job.post(old, "result", {"reward": 5})
    await job.finish(old, ending="released")
    new = await job.next()
    assert (await job.post(old, "steps", steps))[0] == (await job.post(old, "result", {}))[0] == 410
    assert await job.runner.heartbeat([old.id, new.id]) == {new.id: 0}
    await job.finish(old, {"reward": 6})
    await job.finish(new)
    await job.finish(new, {"reward": 7})
    [rollout] = await job.rollouts()
    assert (rollout.state, rollout.reward, rollout.steps) == ("succeeded", None, [])
    assert [len(attempt.steps) for attempt in await admin.list_attempts(rollout.id)] == [2, 0]


async def test_the_result_file_wins_over_a_posted_result(admin):
    job = await Driver.start(admin, samplesPerTask=2)
    for lease, written in zip(await job.lease(), ["", {"reward": 2}], strict=True):
        await job.post(lease, "result", {"reward": 1})
        await job.finish(lease, written)
    assert [rollout.reward for rollout in await job.rollouts()] == [1, 2]


async def test_group_ids_make_adding_repeatable(admin):
    job = await Driver.start(admin, [], close=False, tasks={"idField": "id"})
    task = Task(input={"id": "007", "q": 1}, group_id="g")
    [group] = await admin.add_tasks(job.id, [task], samples=2)
    assert (group.task_id, len(group.rollout_ids)) == ("007", 2)
    with pytest.raises(RollyardError, match="other content"):
        await admin.add_tasks(job.id, [{"id": 1}, Task(input={"id": "007", "q": 2}, group_id="g")], samples=2)
    with pytest.raises(RollyardError, match="idField"):
        await admin.add_tasks(job.id, [{"q": 1}])
    await admin.close_job(job.id)
    assert await admin.add_tasks(job.id, [Task(input={"q": 1, "id": "007"}, group_id="g")], samples=2) == [group]
    with pytest.raises(RollyardError, match="closed"):
        await admin.add_tasks(job.id, [{"id": 2}])
    assert (await job.status()).counts.total == 2


async def test_priority_suspend_and_long_polls(admin):
    job = await Driver.start(admin, [{"q": "low"}], close=False, suspend=True)
    await admin.add_tasks(job.id, [{"q": "high"}], priority=1, split="test")
    assert (await job.lease(), (await job.status()).phase) == ([], "Suspended")
    waiting = asyncio.create_task(job.next())
    await admin.update_job(job.id, suspend=False)
    lease = await waiting
    assert (json.loads(lease.input), lease.split) == ({"q": "high"}, "test")
    with pytest.raises(RollyardError, match=r"after 0 s, .* 1 rollouts queued and 1 running, and is not closed"):
        await admin.wait_for_job(job.id, timeout=0)


async def test_cancel_keeps_what_finished_and_fail_gives_its_cause(admin):
    job = await Driver.start(admin, samplesPerTask=600, parallelism=2)
    done, running = await job.lease()
    await job.finish(done, {"reward": 1})
    status = await admin.cancel_job(job.id)
    assert (status.phase, status.counts.succeeded, status.counts.cancelled) == ("Cancelled", 1, 599)
    assert await job.runner.heartbeat([running.id]) == {}

    job = await Driver.start(admin)
    assert (await job.runner.fail_job("no such image")).phase == "Failed"
    [rollout] = await job.rollouts()
    assert (rollout.error.kind, rollout.error.message) == ("infrastructure", "no such image")


async def test_a_name_means_the_newest_job_and_deleting_leaves_no_key(admin, shared_redis):
    old = await Driver.start(admin)
    await old.post(await old.next(), "steps", {"steps": [{"kind": "event", "name": "x"}]})
    new = await admin.create_job(old.name, (await old.status()).spec)
    assert (await admin.get_job(old.name)).job_id == new.job_id
    await admin.delete_job(old.name)
    assert (await admin.get_job(old.name)).job_id == old.id
    await admin.delete_job(old.name)
    assert shared_redis.client.keys(f"*{old.id}*") == []
    with pytest.raises(RollyardError) as raised:
        await admin.get_job(old.name)
    assert raised.value.code == ErrorCode.NOT_FOUND


async def test_random_endings_leave_every_rollout_with_one_final_state(admin):
    chance = random.Random(7)
    limits = {"maxAttempts": 2, "maxLostAttempts": 2}
    job = await Driver.start(admin, [{}] * 40, samplesPerTask=3, parallelism=50, config=limits, verifier=VERIFIER)
    seen = []
    while not (status := await job.status()).finished:
        assert status.counts.queued + status.counts.running + status.counts.finished == 120
        seen += (leases := await job.lease(wait_seconds=1))
        for lease in [*leases, *chance.sample(seen, 3)]:
            ending = chance.choice(["exited"] * 5 + ["timeout", "lost", "released"])
            await job.finish(lease, {"reward": 1}, ending=ending, exit_code=chance.choice([0, 0, 0, 1]))
    states = [rollout.state for rollout in await job.rollouts()]
    assert 0 < states.count("failed") == status.counts.failed == 120 - status.counts.succeeded
    assert status.rewarded == states.count("succeeded") > 0


async def test_a_repeated_lease_request_gets_the_same_leases(admin):
    job = await Driver.start(admin, samplesPerTask=4)
    first = await job.lease(2, id="once")
    assert await job.lease(2, id="once") == first
    assert (await job.status()).counts.running == 2


async def test_a_client_reads_what_has_newer_fields(admin, monkeypatch):
    async def newer(*arguments):
        return re.sub(rb'"(command|kind|engine)":', rb'"later":1,\g<0>', await request(*arguments))

    async def read():
        return (
            await job.status(),
            await job.rollouts(),
            await admin.list_attempts(lease.rollout_id),
            await admin.list_models(),
        )

    job = await Driver.start(admin)
    await job.post(lease := await job.next(), "steps", {"steps": [{"kind": "event", "name": "e"}]})
    await admin.add_model(Model(name=job.name, endpoints=["http://127.0.0.1:1"]), check=False)
    before, request = await read(), Transport.request
    monkeypatch.setattr(Transport, "request", newer)
    assert await read() == before


async def test_on_failure_verify_scores_a_timed_out_episode_with_its_artifacts(admin):
    job = await Driver.start(admin, config={"onFailure": "Verify", "artifacts": ["out/a.bin"]}, verifier=VERIFIER)
    files = f"{job.runner.url}/v1/attempt/artifacts"
    lost = await job.next()
    await http("PUT", f"{files}/stale", lost.token, b"x")
    await job.finish(lost, ending="lost")
    agent = await job.next()
    assert (agent.stage, agent.artifacts) == ("agent", ["out/a.bin"])
    assert (await http("PUT", f"{files}/out/a.bin", agent.token, b"[1]"))[0] == 204
    assert (await http("PUT", f"{files}/a%2F..%2Fb", agent.token, b""))[0] == 400
    await job.finish(agent, {"output": "half"}, ending="timeout")

    verifier = await job.next()
    assert (json.loads(verifier.input)["stop_reason"], verifier.artifacts) == ("timeout", ["out/a.bin"])
    assert await http("GET", f"{files}/out/a.bin", verifier.token) == (200, [1])
    await job.finish(verifier, {"reward": 0.5})
    [rollout] = await job.rollouts()
    assert (rollout.state, rollout.stop_reason, rollout.reward, rollout.error) == ("succeeded", "timeout", 0.5, None)
    assert (rollout.artifacts, await admin.get_artifact(rollout.id, "out/a.bin")) == ({"out/a.bin": 3}, b"[1]")


async def test_on_failure_verify_does_not_score_a_command_that_never_started(admin):
    job = await Driver.start(admin, config={"onFailure": "Verify", "maxAttempts": 1}, verifier=VERIFIER)
    await job.finish(await job.next(), exit_code=127, message="cannot start 'agent'")
    assert [(rollout.state, rollout.reward) for rollout in await job.rollouts()] == [("failed", None)]
