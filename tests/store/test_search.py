"""Searching a job's transcripts and errors."""

import json
from unittest.mock import AsyncMock

import pytest

from rollyard import AsyncRolloutStore, RollyardError
from rollyard.common import deltas
from rollyard.store.reading import search
from rollyard.store.reading.texts import step_texts
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, sdk, until, vllm_reply

PROMPT = 'Die Straße heißt "Ünter"\nim C:\\Plan (a.*b) 語'
ARGUMENTS = {"command": 'grep "needle" файл'}


async def searchable_job(admin):
    """Task 0 has a conversation, 1 crashes and then succeeds, 2 has other steps, and 3 never starts."""

    async def answer(_):
        reply = vllm_reply("Let me look.", prompt=[987654, 2, 3])
        call = {"id": "call-77", "type": "function", "function": {"name": "shell", "arguments": json.dumps(ARGUMENTS)}}
        reply["choices"][0]["message"]["tool_calls"] = [call]
        return reply

    async with ScriptedModel().serving() as model:
        model.answer = answer
        await model.register(admin)
        job = await Driver.start(admin, [{}] * 3, close=False, model={"name": model.name})
        talking, crashing, playing = await job.lease(expires=False)
        chat = sdk(job.runner.url, talking).chat.completions
        messages = [{"role": "user", "content": PROMPT}]
        reply = await chat.create(model="any", messages=messages)
        messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": "call-77", "content": "no such file"}]
        await chat.create(model="any", messages=messages)
    await job.finish(talking, {"reward": 1, "output": {"answer": 4242}})
    await job.post(playing, "steps", {"steps": [{"kind": "env_step", "observation": {"room": "a dark cellar"}}]})
    await job.finish(playing, {"reward": 0}, log="all is \x1b[32mwell\x1b[0m here")
    await job.finish(crashing, exit_code=1, log="KeyError: 'question'")
    await job.finish(await job.next(), {"reward": 1})
    await admin.add_tasks(job.id, [{}])
    return job


async def check_searches(admin, job):
    async def found(text, **filters):
        page = await admin.get_rollout_page(job.id, search=text, steps=False, **filters)
        assert list(page.hits) == [rollout.id for rollout in page.rollouts]
        return [(r.task_id, (hit := page.hits[r.id]).attempt, hit.part, hit.excerpt[1]) for r in page.rollouts]

    for text in (PROMPT, '"Ünter"\nim C:\\', "(a.*b)", "me look", "shell", 'grep "needle" файл', "no such file"):
        assert await found(text.upper()) == [("0", 1, "steps", text)]
    assert await found('ünter" im') == [("0", 1, "steps", 'Ünter"\nim')]
    assert await found("4242") == [("0", 1, "output", "4242")]
    assert await found("keyerror: 'q") == [("1", 1, "error", "KeyError: 'q")]
    assert await found("dark cellar") == [("2", 1, "steps", "dark cellar")]
    assert await found("is well here") == [("2", 1, "log", "is well here")]
    assert await found("dark cellar", min_reward=1) == []
    for unseen in ("content", "assistant", "command", "answer", "room", "987654", "call-77", "chatcmpl", '\\"', "D.e"):
        assert await found(unseen) == []


async def test_it_finds_what_a_reader_sees_in_any_attempt(admin):
    await check_searches(admin, await searchable_job(admin))


async def test_it_finds_the_same_in_the_archive(tmp_path):
    settings = {"archive_url": tmp_path / "archive", "archive_after_seconds": 0}
    with RedisProcess(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log", **settings) as server:
        async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as admin:
            job = await searchable_job(admin)
            await until(lambda: redis.client.hlen(keys.key(job.id, "rollouts")) == 1)
            await check_searches(admin, job)


@pytest.mark.parametrize("descending", [False, True])
async def test_the_cursor_leads_to_each_hit_once(admin, descending):
    job = await Driver.start(admin, [{}] * 120, parallelism=120)
    for n, lease in enumerate(await job.lease(expires=False)):
        await job.finish(lease, {"reward": 1, "output": f"{'x' * 99}Needle{'y' * 99}" if n % 17 == 0 else "hay"})
    found, cursor = [], "0"
    while cursor:
        query = f"search=needle&limit=3&descending={descending}&cursor={cursor}"
        _, page = await http("GET", f"{job.runner.url}/v1/jobs/{job.id}/rollouts?{query}", ADMIN_KEY)
        found += [(int(rollout["task_id"]), page["hits"][rollout["id"]]["excerpt"]) for rollout in page["rollouts"]]
        cursor = page["cursor"]
    excerpt = [f"…{'x' * 60}", "Needle", f"{'y' * 60}…"]
    assert found == [(n, excerpt) for n in sorted(range(0, 120, 17), reverse=descending)]
    with pytest.raises(RollyardError, match="at most 500 characters"):
        await admin.get_rollout_page(job.id, search="x" * 501)


def texts_of(calls, overlap=20):
    entries, known = [], b""
    for request, response in calls:
        entry, added = deltas.encode([{"kind": "model_call", "request": request, "response": response}], known)
        entries.append(entry)
        known += added
    return list(step_texts(deltas.CompactSteps(entries, {}), overlap))


def test_context_that_calls_repeat_is_read_once():
    said = [{"role": "user", "content": f"turn {n}"} for n in range(100)]
    growing = [({"messages": said[: n + 1]}, {}) for n in range(100)]
    sliding = [({"messages": said[max(n - 10, 0) : n + 1]}, {}) for n in range(100)]
    assert texts_of(growing) == texts_of(sliding) == [message["content"] for message in said]


def test_a_growing_prompt_is_read_about_once_and_no_phrase_is_lost_between_its_blocks():
    prompt = "".join(f"語{n}é " for n in range(20_000))
    texts = texts_of([({"prompt": prompt[:end]}, {}) for end in range(2000, len(prompt) + 2000, 2000)])
    assert sum(map(len, texts)) < 2 * len(prompt)
    whole = "\n".join(texts)
    assert all(prompt[start : start + 20] in whole for start in range(0, 12_000, 3))


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        (
            {"system": "a", "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "b"}]}]},
            {"id": "x", "content": [{"type": "thinking", "thinking": "c", "signature": "x"}, {"input": {"x": "d"}}]},
        ),
        (
            {"instructions": "a", "input": [{"type": "function_call_output", "call_id": "x", "output": "b"}]},
            {"output": [{"type": "reasoning", "summary": [{"text": "c"}]}, {"arguments": '{"x": "d"}'}]},
        ),
        (
            {
                "systemInstruction": {"parts": [{"text": "a"}]},
                "contents": [
                    {"parts": [{"functionResponse": {"response": {"x": "b"}}}, {"inlineData": {"data": "x"}}]}
                ],
            },
            {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": {"name": "c", "args": ["d"]}}]}}]},
        ),
        (
            {"model": "x", "prompt": ["a", "b"]},
            {"choices": [{"text": "c", "token_ids": [1]}], "error": {"message": "d"}},
        ),
    ],
    ids=["messages", "responses", "gemini", "completions"],
)
def test_each_dialect_gives_its_texts_and_nothing_else(asked, answered):
    assert sorted(texts_of([(asked, answered)])) == ["a", "b", "c", "d"]


async def test_a_search_that_is_out_of_time_reads_one_rollout_and_hands_back_the_rest(monkeypatch):
    monkeypatch.setattr(search, "_SECONDS_PER_PAGE", 0)
    rollouts = [StoredRollout(number, {"state": "queued"}) for number in range(3)]
    late = search.Search(AsyncMock(), "job", "needle", limit=100)
    assert (await late.read(rollouts), late.is_over) == (rollouts[1:], True)
