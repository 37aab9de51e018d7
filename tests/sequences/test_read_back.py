import asyncio
from random import Random

import pytest

from rollyard import to_sequences
from tests.support.conversations import assert_masks_rightly, conversation
from tests.support.jobs import http
from tests.support.upstream import ScriptedModel, start, vllm_reply

WORDS = ["plain", "", 'caf\u00e9 \U0001f99c "quoted" \\ \x00\n', "long " * 200]


def request_for(call):
    """A message for each token, so that the messages branch and are rewritten as the ids are."""
    messages = [
        {"role": ["user", "assistant"][i % 2], "content": WORDS[token - 1]} for i, token in enumerate(call.prompt)
    ]
    tools = {"tools": [{"type": "function", "function": {"name": f"tool{call.prompt[0]}"}}]}
    return {"model": "any", "messages": messages} | (tools if call.prompt[-1] > 1 else {})


@pytest.mark.parametrize("seed", range(8))
async def test_random_conversations_read_back_exactly_and_mask_rightly(admin, seed):
    waiting, exchanges, calls = [], {}, []

    async def answer(request):
        call = next(call for call in waiting if request_for(call)["messages"] == request["messages"])
        waiting.remove(call)
        reply = vllm_reply("".join(WORDS[token - 1] for token in call.completion), call.prompt, call.completion)
        entries = reply["choices"][0]["logprobs"]["content"] = [{"token": "t", "logprob": p} for p in call.logprobs]
        if not call.trainable:
            entries[-1]["logprob"] = -9999.0
        return reply | {"id": f"call{calls.index(call)}"}

    async def send(request):
        status, response = await http("POST", f"{job.runner.url}/v1/chat/completions", lease.model_key, request)
        assert status == 200
        exchanges[response["id"]] = (request, response)

    async with ScriptedModel().serving() as model:
        model.answer = answer
        job, lease, _ = await start(admin, model)
        for together in conversation(Random(seed), 15):
            waiting += together
            calls += together
            await asyncio.gather(*(send(request_for(call)) for call in together))
    await job.finish(lease, {"reward": 1})

    [rollout] = await job.rollouts()
    unopened = to_sequences(rollout)
    assert "steps" not in vars(rollout)
    assert len(rollout.steps) == len(calls)
    assert to_sequences(rollout) == unopened
    assert {step.response["id"]: (step.request, step.response) for step in rollout.steps} == exchanges
    for step in rollout.steps:
        call = calls[int(step.response["id"].removeprefix("call"))]
        assert (step.prompt_token_ids, step.completion_token_ids) == (call.prompt, call.completion)
    assert_masks_rightly(to_sequences(rollout), calls)
