import json
from operator import itemgetter

import openai
import pytest
from aiohttp import web

from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import stub_engine
from tests.support.dialogues import assistant, exchange, user
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.tokenizers import stub_folder
from tests.support.upstream import HELLO, sdk, start, vllm_reply


async def read(job, query=""):
    return (await http("GET", f"{job.runner.url}/v1/rollouts/{job.id}.0/transcript?{query}", ADMIN_KEY))[1]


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
    parts = itemgetter("step", "token_ids", "texts", "logprobs")
    assert [[parts(run) for run in runs] for runs in found["sequences"]] == [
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


async def test_context_names_its_messages_and_a_break_its_cause_a_page_at_a_time(admin, model):
    job, lease, _ = await start(admin, model)
    said = [user("a"), assistant("b"), user("c"), assistant("d"), user("e"), assistant("f")]
    await exchange(model, job, lease, said[:2])
    await exchange(model, job, lease, said[:4], range(1, 8), [8])
    await exchange(model, job, lease, said[2:], range(9, 100_010), [9], "length")

    found = await read(job, "tokens=true")
    added = [[run["added"]["turns"] for run in runs if run["step"] is None] for runs in found["sequences"]]
    assert added == [[[0], [2]], [[2, 3, 4]]]
    assert [(each["tokens"], each["sampled"], each["why"]) for each in found["sequence_outlines"]] == [
        (8, 3, None),
        (100_002, 1, "the agent changed or removed an earlier message"),
    ]
    assert [step["truncated"] for step in found["steps"]] == [False, False, True]
    for first in (0, 1):
        page = await read(job, f"tokens=true&first_sequence={first}")
        assert (page["sequences"], page["sequences_per_page"]) == ([found["sequences"][first]], 1)
        assert page["sequence_outlines"] == found["sequence_outlines"]
    refusal = await read(job, "tokens=true&first_sequence=2")
    assert refusal["error"]["message"] == "there is no sequence 2; this attempt has 2"


async def test_an_attempt_that_no_trainer_is_given_says_why(admin):
    async def why(job, query=""):
        return (await read(job, query))["not_trained"]

    job = await Driver.start(admin, verifier=VERIFIER)
    await job.finish(await job.next(), exit_code=1)
    assert await why(job) == "this attempt was discarded, and the rollout waits for another"
    await job.finish(await job.next())
    assert await why(job) is None
    await job.finish(await job.next(), {"reward": 1})
    assert await why(job) is None
    assert await why(job, "attempt=1") == "this attempt was discarded, and a later one took its place"
    assert "a verifier's attempt" in await why(job, "attempt=3")
    await admin.exclude_rollout(f"{job.id}.0", "it cheated")
    assert await why(job) == "the rollout was excluded: it cheated"
    assert [sample["excluded"] for sample in (await read(job))["group"]] == ["it cheated"]

    failed = await Driver.start(admin, config={"maxAttempts": 1})
    await failed.finish(await failed.next(), exit_code=1)
    assert await why(failed) == "the rollout failed"
    cancelled = await Driver.start(admin)
    await cancelled.next()
    await admin.cancel_job(cancelled.id)
    assert await why(cancelled) == "the rollout was cancelled"


@pytest.mark.heavy
async def test_context_is_decoded_only_by_the_tokenizer_that_made_it(admin, model, tmp_path):
    async def context():
        return (await read(job, "tokens=true"))["sequences"][0][0]["text"]

    with serve_in_thread(stub_engine()) as url:
        job, _, chat = await start(admin, model, endpoints=[url], tokenizer=str(stub_folder(tmp_path)))
        await chat.create(model="any", messages=[user("数: 2 + 3")])
    assert await context() == "<|start|>user\n数: 2 + 3<|end|><|start|>assistant\n"

    other = stub_folder(tmp_path / "other") / "tokenizer.json"
    saved = json.loads(other.read_text())
    saved["model"]["vocab"] = {token: 255 - number for token, number in saved["model"]["vocab"].items()}
    other.write_text(json.dumps(saved))
    await model.register(admin, tokenizer=str(other.parent))
    assert await context() is None
