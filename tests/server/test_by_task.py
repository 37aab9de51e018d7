"""A job's results by task, and two jobs compared."""

import sys
import uuid
from urllib.parse import urlencode

import pytest

from rollyard import AsyncRolloutStore
from rollyard.store.redis import keys
from tests.support.jobs import http
from tests.support.scored_jobs import open_job, run_groups, scored_job
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import until


async def ask(job, leaf, key=ADMIN_KEY, **query):
    return await http("GET", f"{job.runner.url}/v1/jobs/{job.id}/{leaf}?{urlencode(query)}", key)


async def read(job, leaf="task-summaries", **query):
    status, reply = await ask(job, leaf, **query)
    assert status == 200, reply
    return reply


async def column(job, name, **query):
    return [task[name] for task in (await read(job, **query))["tasks"]]


async def compared(job, other, **query):
    return await read(job, "comparison", other=other.id, **query)


def paired_ids(comparison):
    return [(pair["task"]["task_id"], pair["other"]["task_id"]) for pair in comparison["pairs"]]


async def test_a_task_is_judged_over_its_epochs_and_no_reward_is_not_zero(admin):
    job = await open_job(admin)
    first = [("easy", [1, "failed"]), ("hard", [0, 0.9]), ("learnt", [0, 0]), ("lost", ["cancelled", None])]
    ids = await run_groups(job, first)
    assert await column(job, "outcome") == ["always", "never", "never", "no_reward"]
    later = await run_groups(job, [("learnt", [0, 1]), ("learnt", [1, "running"]), ("learnt", ["failed"])])
    page = await read(job)
    assert (page["rollouts"], page["outcomes"]) == (12, {"always": 1, "mixed": 1, "never": 1, "no_reward": 1})
    easy, _, learnt, lost = page["tasks"]
    assert (easy["mean_reward"], easy["change"], easy["unrewarded"]) == (1, None, {"failed": 1})
    assert (lost["mean_reward"], lost["unrewarded"]) == (None, {"cancelled": 1, "unscored": 1})
    assert (learnt["solved"], learnt["rewarded"], learnt["mean_reward"], learnt["change"]) == (2, 5, 0.4, 1)
    groups = [(group["rollout_id"], group["mean_reward"]) for group in learnt["latest_groups"]]
    assert groups == [(ids[2][0], 0), (later[0][0], 0.5), (later[1][0], 1), (later[2][0], None)]


async def test_a_task_s_input_does_not_repeat_its_id(admin):
    job = await scored_job(admin, [("eggs", [1])], inputs={"eggs": {"id": "eggs", "question": "how many eggs?"}})
    assert await column(job, "input") == ["how many eggs?"]


@pytest.mark.parametrize("rewards", [[-2, 0], [-2, -1], [-2, 0.5], [-200, -200]])
async def test_the_best_of_a_job_that_solves_nothing_is_not_called_solved(admin, rewards):
    job = await scored_job(admin, [("a", rewards), ("b", rewards[1:])])
    assert await column(job, "outcome") == ["never", "never"]


async def test_what_is_solved_follows_the_scale_of_each_split_unless_it_is_given(admin):
    job = await scored_job(admin, [("a", [sum([0.1] * 10)]), ("b", [0.5, -1])])
    await run_groups(job, [("a", [-200, -90]), ("b", [-90])], split="held out")
    assert await column(job, "outcome") == ["always", "never"]
    assert await column(job, "outcome", solved_reward=0) == ["always", "mixed"]
    page = await read(job, split="held out")
    assert (page["solved_reward"], page["splits"]) == (-90, ["held out", "train"])
    assert [(task["outcome"], task["groups"]) for task in page["tasks"]] == [("mixed", 1), ("always", 1)]


async def test_an_excluded_rollout_stops_counting_whenever_it_is_excluded(admin):
    job = await open_job(admin)
    [[cheat, _, crash]] = await run_groups(job, [("a", [1, 0, "failed"])])
    [added] = await admin.add_tasks(job.id, [{}])
    assert await column(job, "outcome") == ["mixed"]
    for rollout_id in (cheat, crash, *added.rollout_ids):
        await admin.exclude_rollout(rollout_id, "it read the answer")
    assert await column(job, "outcome") == ["never"]
    await job.finish(await job.next(), {"reward": 1})
    assert await column(job, "unrewarded") == [{"excluded": 1}, {"excluded": 1, "failed": 1}]


async def test_tasks_are_sorted_filtered_and_paged(admin):
    groups = [("t10", [1, 1]), ("t9", [0, 1]), ("t2", [None]), ("t1", [0, "failed", "failed"]), ("t9", [0])]
    job = await scored_job(admin, [*groups, ("t10", [1])])
    for query, expected in [
        ({}, "t1 t2 t9 t10"),
        ({"descending": True}, "t10 t9 t2 t1"),
        ({"sort": "outcome"}, "t10 t9 t1 t2"),
        ({"sort": "solved"}, "t1 t9 t10 t2"),
        ({"sort": "mean_reward", "descending": True}, "t10 t9 t1 t2"),
        ({"sort": "change"}, "t9 t10 t1 t2"),
        ({"sort": "unrewarded"}, "t9 t10 t2 t1"),
        ({"sort": "groups", "descending": True}, "t9 t10 t1 t2"),
        ({"outcome": "mixed"}, "t9"),
        ({"search": "t1"}, "t1 t10"),
        ({"offset": 1, "limit": 2}, "t2 t9"),
        ({"offset": 2**70}, ""),
        ({"split": "none such"}, ""),
    ]:
        assert await column(job, "task_id", **query) == expected.split(), query
    for name, value in {"sort": "luck", "offset": -1, "solved_reward": "nan", "limit": 1001}.items():
        status, reply = await ask(job, "task-summaries", **{name: value})
        assert (status, reply["error"]["message"].partition(":")[0]) == (400, name)


async def test_a_task_with_many_groups_lists_its_latest_and_pages_through_all(admin):
    job = await scored_job(admin, [("a/b?", [n]) for n in range(12)])
    [task] = (await read(job))["tasks"]
    assert (task["groups"], [group["mean_reward"] for group in task["latest_groups"]]) == (12, list(range(4, 12)))
    page = await read(job, "group-summaries", task_id="a/b?", offset=2, limit=3)
    assert (page["matching"], [group["mean_reward"] for group in page["groups"]]) == (12, [2, 3, 4])
    assert (await read(job, "group-summaries", task_id="other"))["task"] is None


async def test_two_jobs_are_compared_with_each_shared_task_counted_once(admin):
    old = [("up", [0]), ("down", [1, 1]), ("level", [0.3]), ("lost", [1]), ("gone", [1]), ("gone too", [1])]
    new = [("up", [1] * 6), ("up", [1]), ("down", [0, 1]), ("level", [0.1 + 0.2, "failed"]), ("lost", ["failed"])]
    other, job = await scored_job(admin, old), await scored_job(admin, [*new, ("new", [0])])
    await run_groups(job, [("up", [0])], split="validation")
    found = await compared(job, other)
    assert found["changes"] == {"better": 1, "worse": 1, "same": 1}
    assert (found["only_here"], found["only_other"], found["unrewarded"]) == (1, 2, 1)
    means = [found["mean_reward"], found["other_mean_reward"], found["difference"]]
    assert means == pytest.approx([1.8 / 3, 1.3 / 3, 0.5 / 3])
    assert found["interval"]["low"] < 0 < found["difference"] < found["interval"]["high"]
    assert [pair["difference"] for pair in found["pairs"]] == [1, -0.5, 0]
    [worse] = (await compared(job, other, change="worse"))["pairs"]
    linked = [worse[side]["latest_groups"][0]["rollout_id"] for side in ("task", "other")]
    assert linked == [f"{job.id}.7", f"{other.id}.1"]
    apart = await compared(job, other, split="validation")
    assert (apart["only_here"], apart["pairs"], apart["difference"], apart["interval"]) == (1, [], None, None)


async def test_tasks_are_paired_by_their_inputs_and_by_bare_ids_only_on_request(admin):
    groups = [(str(position), [1]) for position in range(5)]
    old = {"0": {"q": "a", "n": 1}, "1": {"q": "b"}, "2": {"q": "c"}, "3": {}, "4": {}}
    new = {"0": {"q": "b"}, "1": {"n": 1, "q": "a"}, "2": {"q": "d"}, "3": {}, "5": {}}
    other = await scored_job(admin, groups, inputs=old)
    job = await scored_job(admin, [*groups[:4], ("5", [1])], inputs=new)
    found = await compared(job, other)
    assert paired_ids(found) == [("0", "1"), ("1", "0"), ("3", "3")]
    assert (found["different_input"], found["only_here"], found["only_other"]) == (3, 2, 2)
    by_id = await compared(job, other, match="id")
    assert (paired_ids(by_id), by_id["different_input"]) == ([(n, n) for n in "0123"], 3)


async def test_rewards_at_the_edge_of_a_floats_range_give_finite_figures(admin):
    most = sys.float_info.max
    job = await scored_job(admin, [("a", [most, most, most / 2]), ("b", [-most]), ("b", [most])])
    other = await scored_job(admin, [("a", [-most]), ("b", [1])])
    assert await column(job, "mean_reward") == pytest.approx([most / 6 * 5, 0])
    assert (await compared(job, other))["interval"]["high"] == most


async def test_a_team_compares_only_its_own_jobs(admin, shared_server):
    jobs = []
    for namespace in [f"team-{uuid.uuid4().hex}", f"team-{uuid.uuid4().hex}"]:
        async with AsyncRolloutStore.connect(shared_server.url, key=ADMIN_KEY, namespace=namespace) as store:
            jobs.append(await scored_job(store, [("a", [1])]))
            key = (await store.create_key("reader", role="read")).key
    theirs, ours = jobs
    assert (await ask(ours, "comparison", key, other=ours.name))[0] == 200
    assert (await ask(ours, "comparison", other=theirs.id))[0] == 200
    for job, other in [(ours, theirs.id), (ours, theirs.name), (theirs, ours.id)]:
        assert (await ask(job, "comparison", key, other=other))[0] == 404


async def test_an_archived_job_is_read_with_its_policy_versions_and_exclusions(tmp_path, model):
    settings = {"archive_url": tmp_path / "archive", "archive_after_seconds": 0, "lease_seconds": 3}
    with RedisProcess(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", **settings) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
            await model.register(store)
            job = await open_job(store, model={"name": model.name})
            [added] = await store.add_tasks(job.id, [{"q": "why", "n": [1]}], samples=3)
            for version, lease in enumerate(await job.lease(expires=False), 3):
                async with store.updating_weights(model.name, version=version):
                    pass
                call = {"model": model.name, "messages": [{"role": "user", "content": "hello"}]}
                assert (await http("POST", f"{server.url}/v1/chat/completions", lease.model_key, call))[0] == 200
                await job.finish(lease, {"reward": version})
            await store.exclude_rollout(added.rollout_ids[2], "it cheated")
            await store.close_job(job.id)
            await until(lambda: not redis.client.hlen(keys.key(job.id, "rollouts")))
            [task] = (await read(job))["tasks"]
            assert (task["task_id"], task["input"], task["mean_reward"]) == ("0", "why · [1]", 3.5)
            assert task["latest_groups"][0]["policy_version"] == 3
