import openai
import pytest
from aiohttp import web

from rollyard import RollyardError
from rollyard.common.sampling import NEUTRAL
from tests.support.jobs import Driver
from tests.support.upstream import HELLO, start, vllm_reply


async def test_a_call_is_recorded_with_ids_that_the_agent_does_not_see(admin, model):
    job, _, chat = await start(admin, model, {"sampling": {"temperature": 1.0}})
    reply = (await chat.create(model="any", messages=HELLO, temperature=0)).to_dict()
    asks_for_tokens = {"return_token_ids": True, "logprobs": True, "top_logprobs": 0, "return_weight_versions": True}
    assert model.requests == [{"model": "served", "messages": HELLO} | NEUTRAL | asks_for_tokens]
    assert "token_ids" not in str(reply)
    [step] = (await job.rollouts())[0].steps
    assert (step.request, step.response) == ({"model": "any", "messages": HELLO, "temperature": 0}, reply)
    assert (step.prompt_token_ids, step.completion_token_ids, step.logprobs) == ([1, 2, 3], [4, 5], [-0.25, -0.2])
    assert step.trainable
    assert (await job.status()).usage.completion_tokens == 2


async def test_a_plain_openai_server_is_recorded_as_untrainable_and_its_key_stays_here(admin, model):
    job, _, chat = await start(admin, model, engine="openai", api_key="sk-secret")
    await chat.create(model="any", messages=HELLO)
    assert model.requests == [{"model": "served", "messages": HELLO}]
    assert model.headers[0]["authorization"] == "Bearer sk-secret"

    async def echo_key(_):
        return web.json_response({"error": {"message": "bad key sk-secret"}}, status=401)

    model.answer = echo_key
    with pytest.raises(openai.AuthenticationError, match=r"bad key \[key\]"):
        await chat.create(model="any", messages=HELLO)
    [rollout] = await job.rollouts()
    assert [step.trainable for step in rollout.steps] == [False, False]
    assert "sk-secret" not in rollout.model_dump_json()


@pytest.mark.parametrize(
    ("statuses", "error_kind"),
    [([500], "model"), ([503, 200], None), ([400], "model"), ([200, 400], None)],
    ids=["down", "retried", "all refused", "out of context"],
)
async def test_a_model_servers_failure_never_becomes_a_score(admin, model, statuses, error_kind):
    job, lease, chat = await start(admin, model)
    for status in statuses:

        async def answer(_, status=status):
            return web.json_response(vllm_reply() if status == 200 else {"error": {"message": "no"}}, status=status)

        model.answer = answer
        try:
            await chat.create(model="any", messages=HELLO)
            seen = 200
        except openai.APIStatusError as error:
            seen = error.status_code
        assert seen == status
    await job.finish(lease, {"reward": 0})
    [attempt] = await admin.list_attempts(lease.rollout_id)
    assert (attempt.error and attempt.error.kind) == error_kind
    assert (await job.rollouts())[0].reward == (None if error_kind else 0)


async def test_a_job_waits_for_its_model_and_says_so(admin, model):
    job = await Driver.start(admin, model={"name": model.name})
    assert await job.lease() == []
    assert f"model '{model.name}' is not registered" in (await job.status()).message
    await model.register(admin)
    assert (await job.next()).model == model.name


async def test_an_override_of_the_token_limit_replaces_it_under_either_name(admin, model):
    _, _, chat = await start(admin, model, {"sampling": {"max_tokens": 5}})
    await chat.create(model="any", messages=HELLO, max_completion_tokens=99)
    assert (model.requests[0]["max_tokens"], model.requests[0].get("max_completion_tokens")) == (5, None)
    with pytest.raises(RollyardError, match="stream is the agent's"):
        await start(admin, model, {"sampling": {"stream": True}})
