import openai
import pytest
from aiohttp import web

from tests.support.jobs import http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, sdk, start, vllm_reply


async def test_a_transcript_has_each_message_once_and_every_attempt_within_reach(admin, model):
    async def transcript(query=""):
        return await http("GET", f"{job.runner.url}/v1/rollouts/{lease.rollout_id}/transcript?{query}", ADMIN_KEY)

    async def answer(_):
        return replies.pop(0)

    replies = [vllm_reply(), web.json_response({"error": "too long"}, status=400), vllm_reply("bye", range(1, 8), [8])]
    model.answer = answer
    job, lease, _ = await start(admin, model, job={"samplesPerTask": 2, "parallelism": 1})
    await job.post(lease, "steps", {"steps": [{"kind": "event", "name": "first try"}]})
    await job.finish(lease, exit_code=1, log="oops")
    lease = await job.next()
    if lease.rollout_id.endswith(".1"):
        await job.finish(lease)
        lease = await job.next()
    chat = sdk(job.runner.url, lease).chat.completions
    await chat.create(model="any", messages=HELLO)
    with pytest.raises(openai.BadRequestError):
        await chat.create(model="any", messages=HELLO * 2)
    await chat.create(model="any", messages=[*HELLO, {"role": "assistant", "content": "hi"}, *HELLO])

    _, found = await transcript("tokens=true")
    [conversation] = found["conversations"]
    said = [(turn["message"]["content"], turn["step"]) for turn in conversation["turns"]]
    assert said == [("hello", None), ("hi", 0), ("hello", None), ("bye", 2)]
    assert [(step["status"], bool(step["response"])) for step in found["steps"]] == [(200, 0), (400, 1), (200, 0)]
    assert [step["request"] and step["request"]["messages"] for step in found["steps"]] == [None, HELLO * 2, None]
    assert [[tuple(run.values()) for run in runs] for runs in found["sequences"]] == [
        [
            (None, [1, 2, 3], None, None),
            (0, [4, 5], ["t", "t"], [-1 / 4, -1 / 5]),
            (None, [6, 7], None, None),
            (2, [8], ["t"], [-1 / 8]),
        ]
    ]
    assert (found["attempt"], [each["log"] for each in found["attempts"]]) == (2, ["oops", ""])
    assert [sample["id"] for sample in found["group"]] == [f"{job.id}.0", f"{job.id}.1"]
    assert [step["name"] for step in (await transcript("attempt=1"))[1]["steps"]] == ["first try"]
    status, refusal = await transcript("attempt=3")
    assert (status, refusal["error"]["message"]) == (404, "there is no attempt 3; this rollout has had 2")
