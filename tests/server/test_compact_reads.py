import aiohttp
import pytest

from rollyard import AttemptRecord, Rollout
from rollyard.schemas.compact import MEDIA_TYPE
from tests.support.compact import episode
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import vllm_reply


async def record(admin, model, lengths, characters):
    """A finished job, with a rollout of each length."""

    async def answer(_):
        text = call["response"]["choices"][0]["message"]["content"]
        return vllm_reply(text, call["prompt_token_ids"], call["completion_token_ids"])

    model.answer = answer
    await model.register(admin)
    job = await Driver.start(admin, [{}] * len(lengths), model={"name": model.name})
    for turns in lengths:
        lease = await job.next(expires=False)
        for call in episode(turns, characters):
            await http("POST", f"{job.runner.url}/v1/chat/completions", lease.model_key, call["request"])
        await job.finish(lease, {"reward": 1})
    return job


async def test_twice_the_turns_are_twice_the_bytes_and_read_as_the_json_does(admin, model):
    async def size(route, accept):
        headers = {"authorization": f"Bearer {ADMIN_KEY}", "accept": accept}
        async with aiohttp.request("GET", f"{url}{route}", headers=headers, raise_for_status=True) as reply:
            return len(await reply.read())

    job = await record(admin, model, [10, 20], 1000)
    url = f"{job.runner.url}/v1/rollouts/{job.id}"
    for leaf in ("", "/attempts", "/transcript?tokens=true"):
        assert await size(f".1{leaf}", MEDIA_TYPE) < 2.1 * await size(f".0{leaf}", MEDIA_TYPE)
    assert await size(".1", "*/*") > 3.5 * await size(".0", "*/*")

    rollout = await admin.get_rollout(f"{job.id}.1")
    assert "prompt_token_ids" not in vars(rollout.steps[-1])
    assert [step.request for step in rollout.steps] == [call["request"] for call in episode(20)]
    assert rollout == Rollout(**(await http("GET", f"{url}.1", ADMIN_KEY))[1])
    _, attempts = await http("GET", f"{url}.1/attempts", ADMIN_KEY)
    assert await admin.list_attempts(rollout.id) == [AttemptRecord(**attempt) for attempt in attempts]


@pytest.mark.heavy
async def test_pages_end_where_their_form_fills_a_reply_and_go_on_from_there(admin, model):
    async def pages(leaf):
        cursor, found = "0", []
        while cursor:
            _, page = await http("GET", f"{job.runner.url}/v1/jobs/{job.id}/{leaf}&cursor={cursor}", ADMIN_KEY)
            found.append([len(rollout["steps"]) for rollout in page["rollouts"]])
            cursor = page["cursor"]
        return found

    # The long ones are stored in 1.6 MB each, and are 19 MB as JSON.
    job = await record(admin, model, [1, 11, 2, 11, 11], 280_000)
    assert await pages("results?limit=9") == [[1, 11], [2, 11], [11]]
    assert await pages("rollouts?descending=true") == [[11], [11], [2, 11], [1]]
    assert len((await admin.get_rollout_page(job.id)).rollouts) == 4
    rollouts = await job.rollouts()
    assert [len(rollout.steps) for rollout in rollouts] == [1, 11, 2, 11, 11]
    ids = [rollout.id for rollout in rollouts]
    assert [rollout.id for rollout in await admin.wait_for_rollouts(ids)] == ids
