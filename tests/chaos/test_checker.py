"""The checker fails when a guarantee is broken: for real, by a Redis without its log, and in doctored records."""

import asyncio
import copy
from types import SimpleNamespace

import pytest

from rollyard.schemas.records import Failure
from tests.chaos import checker
from tests.chaos.rig import Rig
from tests.chaos.topologies import Single
from tests.chaos.workloads import Workload
from tests.support.upstream import until

pytestmark = pytest.mark.heavy


class Forgetful(Single):
    flags = ("--appendonly", "no")


async def forgetful_run(folder):
    async with Rig.running(folder, seed=1, topology=Forgetful) as rig:
        rows = checker.tasks(4, seed=1, seconds=0.3, calling=1, crashing=0)
        sound, hurt = [Workload(rig.store, await rig.start_job("Session", 4, samples=2), rows, 1) for _ in range(2)]
        await sound.feed()
        await asyncio.gather(sound.finish(), sound.consume(2))
        await until(lambda: any(path.suffix == ".parquet" for path in rig.archive_files()))
        leftovers = rig.leftovers()

        await rig.store.update_job(hurt.job_id, suspend=True)
        await hurt.feed()
        rig.redis.client.save()
        await rig.store.update_job(hurt.job_id, suspend=False)
        await hurt.reach(lambda counts: counts.finished == counts.total)
        rig.redis.primary.kill()
        await asyncio.to_thread(rig.redis.primary.start)
        await rig.store.update_job(hurt.job_id, suspend=False)
        await asyncio.gather(hurt.finish(), hurt.consume(2))

        sound, hurt = [await each.evidence(rig.store, rig.journal) for each in (sound, hurt)]
        return SimpleNamespace(sound=sound, hurt=hurt, leftovers=leftovers)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return asyncio.run(forgetful_run(tmp_path_factory.mktemp("forgetful")))


def test_a_redis_that_forgot_acknowledged_writes_is_caught_though_the_job_looks_whole(seen):
    assert checker.check(seen.sound) == []
    assert seen.hurt.job.counts.succeeded == 8
    assert {violation.rule for violation in checker.check(seen.hurt)} == {"steps"}


def test_what_a_live_job_has_is_seen_as_left_over(seen):
    assert {each.split()[0] for each in seen.leftovers} == {"process", "key", "file"}


def agent(evidence, index=0):
    return [each for each in evidence.attempts[evidence.rollouts[index].id] if each.stage == "agent"][-1]


def change(record, **fields):
    vars(record).update(fields)


def unseen_reply(evidence):
    call = agent(evidence).steps[1]
    agent(evidence).steps.append(call.model_copy(update={"response": {"id": "unseen"}}))


def engines_error(evidence):
    change(agent(evidence).steps[1], status=500, trainable=False, response={"error": checker.ENGINE_ERROR})


@pytest.mark.parametrize(
    ("doctor", "complaint"),
    [
        (lambda e: e.rollouts.pop(), "accepted and missing"),
        (lambda e: e.rollouts.append(e.rollouts[0]), "is there 2 times"),
        (lambda e: change(e.rollouts[0], state="running"), "has not finished"),
        (lambda e: change(e.rollouts[0], sequence=e.rollouts[1].sequence), "gaps or repeats"),
        (lambda e: change(e.job.counts, failed=1), "the job counts"),
        (lambda e: change(e.rollouts[0], reward=e.rollouts[1].reward), "ended as"),
        (lambda e: change(e.rollouts[0], metrics={"scored_run": 0}), "not of one attempt"),
        (lambda e: change(agent(e), error=Failure(kind="agent", message="killed")), "was charged"),
        (lambda e: agent(e).steps.pop(2), "are gone"),
        (lambda e: agent(e).steps.append(agent(e).steps[0]), "doubled"),
        (lambda e: agent(e).steps.append(agent(e).steps[1]), "stored 2 times"),
        (lambda e: agent(e).steps.append(agent(e, 1).steps[1]), "written to by"),
        (engines_error, "engine's error"),
        (unseen_reply, "never saw it"),
        (lambda e: [note.update(swallowed="an error") for note in e.notes], "as if it had had a fair run"),
        (lambda e: [note.update(sandbox="a") for note in e.notes], "was used twice"),
        (lambda e: e.notes[0].update(runs=2 * [str(e.notes[0]["chaos"]["run"])]), "exactly once in a fresh sandbox"),
        (lambda e: ([note.update(sandbox="a") for note in e.notes], e.killed_sandboxes.add("a")), "was not lost"),
        (lambda e: change(agent(e), error=Failure(kind="infrastructure", message="its sandbox")), "nobody killed"),
        (lambda e: e.left_sandboxes.add("a"), "outlived its owner"),
        (lambda e: e.notes.clear(), "noted nothing"),
        (lambda e: change(e.job.spec, parallelism=1), "by the server"),
        (lambda e: [note.update(started=0) for note in e.notes], "by the agents"),
        (lambda e: e.acknowledged.pop(), "never acknowledged: ['"),
        (lambda e: e.acknowledged.append(e.acknowledged[0]), "given again after that: ['"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_doctored_record_is_caught(seen, doctor, complaint):
    doctor(evidence := copy.deepcopy(seen.sound))
    assert any(complaint in violation.detail for violation in checker.check(evidence))
