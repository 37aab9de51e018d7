"""Calls to a job's other models are routed by name, recorded, and never trained on."""

import asyncio
import io

import openai
import pytest
from aiohttp import web

from rollyard import exports, to_sequences
from tests.support.upstream import HELLO, ScriptedModel, sdk, start, until, vllm_reply


@pytest.fixture
async def other(admin):
    async def answer(_):
        return vllm_reply("from the other", prompt=(1, 2, 3, 4, 5), completion=(8, 9)) | {"model": "other"}

    async with ScriptedModel().serving() as other:
        other.answer = answer
        await other.register(admin)
        yield other


async def ended(admin, job, lease, **report):
    await job.finish(lease, {"reward": 1}, **report)
    return await admin.get_rollout(lease.rollout_id)


async def test_names_reach_their_models_and_only_the_policys_words_are_trained_on(admin, model, other):
    auxiliary = [
        {"name": other.name, "answersTo": ["*haiku*", "opus[1m]"], "sampling": {"temperature": 0.2}},
        {"name": model.name, "answersTo": ["title"]},
    ]
    use = {"sampling": {"temperature": 0.9}, "maxCalls": 2}
    job, lease, chat = await start(admin, model, use, job={"auxiliaryModels": auxiliary})
    for name in (
        "title",
        "gpt-5",
        other.name,
        "claude-Haiku-4",
        "opus[1m]",
        f"openai/{other.name.upper()}",
        f"openai/{model.name}",
    ):
        await chat.create(model=name, messages=HELLO)
    listed = await sdk(job.runner.url, lease).models.list()
    rollout = await ended(admin, job, lease)

    assert [card.id for card in listed.data] == [model.name, other.name]
    assert [step.auxiliary for step in rollout.steps] == [model.name, None, *[other.name] * 4, None]
    assert [request["temperature"] for request in model.requests + other.requests] == [1, 0.9, 0.9, *[0.2] * 4]
    assert [call.step for sequence in to_sequences(rollout) for call in sequence.calls] == [1, 6]
    usage = (await admin.get_job(rollout.job_id)).usage
    assert (usage.model_calls, usage.untrainable_calls, usage.auxiliary_calls) == (2, 0, 5)
    for name in ("sft", "atif", "sequences"):
        written = exports.FORMATS[name]([rollout], file := io.BytesIO())
        assert (written.records, written.figures["calls_left_out"]) == (2, 0)
        assert b"from the other" not in file.getvalue()


async def test_another_models_version_and_length_limit_are_not_the_rollouts(admin, model, other):
    async def cut_short(_):
        reply = vllm_reply()
        reply["choices"][0]["finish_reason"] = "length"
        return reply

    other.answer = cut_short
    job, lease, chat = await start(admin, model, job={"auxiliaryModels": [{"name": other.name}]})
    async with admin.updating_weights(model.name, version=7):
        pass
    await chat.create(model=other.name, messages=HELLO)
    await chat.create(model="any", messages=HELLO)
    rollout = await ended(admin, job, lease)
    assert (rollout.policy_version, rollout.truncated, rollout.steps[0].truncated) == (7, False, True)


async def test_a_side_call_in_flight_takes_none_of_the_policys_calls(admin, model, other):
    job, lease, chat = await start(admin, model, {"maxCalls": 1}, job={"auxiliaryModels": [{"name": other.name}]})
    released = other.hold()
    side_call = asyncio.create_task(chat.create(model=other.name, messages=HELLO))
    await until(lambda: other.requests)
    await chat.create(model="any", messages=HELLO)
    released.set()
    await side_call
    assert (await ended(admin, job, lease)).state == "succeeded"


@pytest.mark.parametrize(
    ("listed", "status", "cause"),
    [(False, 400, "is not this job's"), (True, 400, "refused a call"), (True, 500, "failed with status 500")],
)
async def test_an_agent_that_swallows_another_models_error_is_not_scored(admin, model, other, listed, status, cause):
    async def refuse(_):
        return web.json_response({"error": {"message": "no"}}, status=status)

    other.answer = refuse
    job, lease, chat = await start(admin, model, job={"auxiliaryModels": [{"name": other.name}] if listed else []})
    await chat.create(model="any", messages=HELLO)
    with pytest.raises(openai.APIStatusError):
        await chat.create(model=other.name, messages=HELLO)
    assert (await ended(admin, job, lease)).reward is None
    assert cause in (await admin.list_attempts(lease.rollout_id))[0].error.message
    assert len(model.requests) == 1


async def test_a_crash_after_only_auxiliary_calls_is_not_verified(admin, model, other):
    spec = {"auxiliaryModels": [{"name": other.name}], "verifier": {"command": ["verify"]}}
    spec["config"] = {"command": ["agent"], "onFailure": "Verify", "maxAttempts": 1}
    job, lease, chat = await start(admin, model, job=spec)
    await chat.create(model=other.name, messages=HELLO)
    assert (await ended(admin, job, lease, exit_code=1)).state == "failed"


async def test_the_verifiers_calls_reach_its_own_model(admin, model, other):
    verifier = {"command": ["verify"], "model": {"name": other.name, "sampling": {"temperature": 0}}}
    job, lease, chat = await start(admin, model, job={"verifier": verifier})
    await chat.create(model="any", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="is not this job's"):
        await chat.create(model=other.name, messages=HELLO)
    await job.finish(lease, {"reward": 1})
    lease = await job.next()
    assert lease.stage == "agent"  # Asking for the judge failed its first attempt.
    await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=HELLO)
    await job.finish(lease)

    lease = await job.next()
    reply = await sdk(job.runner.url, lease).chat.completions.create(model="gpt-5", messages=HELLO)
    rollout = await ended(admin, job, lease)
    assert (lease.stage, lease.model, reply.choices[0].message.content) == ("verifier", other.name, "from the other")
    assert ([request["temperature"] for request in other.requests], rollout.reward) == ([0], 1)
    assert [step.trainable for step in (await admin.list_attempts(rollout.id))[-1].steps] == [False]


async def test_a_pattern_for_the_agents_side_calls_does_not_make_the_policy_its_own_judge(admin, model, other):
    spec = {"auxiliaryModels": [{"name": model.name, "answersTo": ["*haiku*"]}]}
    spec["verifier"] = {"command": ["verify"], "model": {"name": other.name}}
    job, lease, _ = await start(admin, model, job=spec)
    await job.finish(lease)
    reply = await sdk(job.runner.url, await job.next()).chat.completions.create(model="claude-haiku", messages=HELLO)
    assert reply.choices[0].message.content == "from the other"


async def test_another_models_malformed_tool_call_is_not_the_policys_mistake(admin, model, other):
    async def malformed(_):
        return web.json_response({"object": "error", "message": "bad JSON", "type": "malformed_tool_call"}, status=500)

    other.answer = malformed
    await other.register(admin, engine="sglang")
    job, lease, chat = await start(admin, model, job={"auxiliaryModels": [{"name": other.name}]})
    await chat.create(model="any", messages=HELLO)
    with pytest.raises(openai.APIStatusError):
        await chat.create(model=other.name, messages=HELLO)
    assert (await ended(admin, job, lease)).reward is None


@pytest.mark.parametrize(("name", "reward"), [("customer", None), ("summary", 1)])
async def test_a_late_refusal_is_the_episodes_own_only_if_it_is_the_policys(admin, model, other, name, reward):
    async def refuse(_):
        return web.json_response({"error": {"message": "maximum context length is 9 tokens"}}, status=400)

    auxiliary = [{"name": other.name, "answersTo": ["customer"]}, {"name": model.name, "answersTo": ["summary"]}]
    job, lease, chat = await start(admin, model, job={"auxiliaryModels": auxiliary})
    for answered in ("any", "customer"):
        await chat.create(model=answered, messages=HELLO)
    model.answer = other.answer = refuse
    with pytest.raises(openai.BadRequestError):
        await chat.create(model=name, messages=HELLO)
    assert (await ended(admin, job, lease)).reward == reward


async def test_a_call_that_says_it_is_for_compaction_answers_to_that(admin, model):
    auxiliary = [{"name": model.name, "answersTo": ["compaction"]}]
    job, lease, chat = await start(admin, model, job={"auxiliaryModels": auxiliary})
    for headers in (
        {"x-claude-code-request-class": "compaction"},
        {"x-codex-turn-metadata": '{"request_kind": "compaction"}'},
        {"x-codex-turn-metadata": '{"request_kind": "turn", "agent_name": "compaction"}'},
        {"x-codex-turn-metadata": "compaction", "x-claude-code-request-class": "main"},
    ):
        await chat.create(model=model.name, messages=HELLO, extra_headers=headers)
    assert [step.trainable for step in (await ended(admin, job, lease)).steps] == [False, False, True, True]
