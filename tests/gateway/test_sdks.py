"""The makers' own SDKs, unchanged, through the gateway."""

import json
import re

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from rollyard.worker.contract import attempt_environment
from tests.support.upstream import HELLO, start, vllm_reply

CALLS = [
    {"id": f"call_{a}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {a}, "b": 2}}'}}
    for a in (1, 5)
]
WORKING = {"role": "assistant", "content": "Adding\n\né\u2028", "reasoning": "two sums", "tool_calls": CALLS}
SENT_BACK = WORKING | {"reasoning_content": "two sums"}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{a}", "content": str(a + 2)} for a in (1, 5)]


class Sums(pydantic.BaseModel):
    sums: list[int]


class Agent:
    """Both clients, set up from nothing but the attempt's variables."""

    def __init__(self, job):
        self.job = job
        self.openai, self.anthropic = openai.AsyncOpenAI(max_retries=0), anthropic.AsyncAnthropic(max_retries=0)

    async def steps(self):
        return (await self.job.rollouts())[0].steps

    async def assert_same_record(self, model):
        def record(step):
            request = {name: value for name, value in step.request.items() if not name.startswith("stream")}
            response = re.sub("[0-9a-f]{32}", "", json.dumps(step.response))
            return request, response, step.prompt_token_ids, step.completion_token_ids, step.logprobs, step.trainable

        steps = await self.steps()
        half = len(steps) // 2
        assert [record(step) for step in steps[:half]] == [record(step) for step in steps[half:]]
        assert all(step.trainable for step in steps)
        assert model.requests[0] == model.requests[1]
        return steps[0].response, steps[-1].response


@pytest.fixture
async def agent(admin, model, monkeypatch):
    async def answer(request):
        reply = vllm_reply('{"sums": [3, 7]}')
        if request["messages"][-1]["role"] != "tool":
            reply["choices"][0] |= {"message": WORKING, "finish_reason": "tool_calls"}
        reply["choices"] = [reply["choices"][0] | {"index": index} for index in range(request.get("n", 1))]
        reply["usage"]["completion_tokens"] *= len(reply["choices"])
        return reply

    model.answer = answer
    job, lease, _ = await start(admin, model)
    variables = attempt_environment(lease.model_dump(), url=job.runner.url, input_file="", result_file="")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    agent = Agent(job)
    async with agent.openai, agent.anthropic:
        yield agent


def assert_holds(received, recorded):
    """SDKs add fields of their own while they accumulate a stream."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_holds(received.get(name), value)
    elif isinstance(recorded, list):
        for pair in zip(received, recorded, strict=True):
            assert_holds(*pair)
    else:
        assert received == recorded


async def test_chat(agent, model):
    request = {"model": "any", "messages": HELLO, "n": 2, "logprobs": True}
    whole = await agent.openai.chat.completions.create(**request)
    async with agent.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        async for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = await stream.get_final_completion()
    first, second = await agent.assert_same_record(model)
    assert whole.to_dict() == first
    assert [choice["message"] for choice in first["choices"]] == [WORKING, WORKING]
    assert_holds(streamed.to_dict(), second)


async def test_completions(agent, model):
    async def answer(_):
        choice = {"index": 0, "text": "hi", "finish_reason": "stop", "logprobs": {"token_logprobs": [-0.25, -0.2]}}
        choice |= {"prompt_token_ids": [1, 2, 3], "token_ids": [4, 5]}
        reply = vllm_reply() | {"object": "text_completion", "choices": [choice]}
        del reply["prompt_token_ids"]
        return reply

    model.answer = answer
    whole = await agent.openai.completions.create(model="any", prompt="hello")
    stream = await agent.openai.completions.create(model="any", prompt="hello", stream=True)
    assert [chunk.choices[0].text async for chunk in stream] == [whole.choices[0].text] == ["hi"]
    await agent.assert_same_record(model)


async def test_responses(agent, model):
    request = {"model": "any", "input": "hello", "include": ["message.output_text.logprobs"]}
    whole = await agent.openai.responses.create(**request)
    async with agent.openai.responses.stream(**request) as stream:
        streamed = await stream.get_final_response()
    first, second = await agent.assert_same_record(model)
    assert whole.to_dict() == first
    assert [entry.logprob for entry in whole.output[1].content[0].logprobs] == [-0.25, -0.2]
    assert_holds(streamed.to_dict(), second)

    events, deltas = pydantic.TypeAdapter(ResponseStreamEvent), []
    async for event in await agent.openai.responses.create(**request, stream=True):
        if events.validate_python(event.to_dict()).type.endswith(".delta"):
            deltas.append(event.delta)
    assert deltas == ["two sums", WORKING["content"], *(call["function"]["arguments"] for call in CALLS)]


async def test_messages(agent, model):
    request = {"model": "any", "max_tokens": 50, "messages": HELLO}
    whole = await agent.anthropic.messages.create(**request)
    async with agent.anthropic.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    first, second = await agent.assert_same_record(model)
    assert (whole.to_dict(), whole.stop_reason) == (first, "tool_use")
    assert_holds(streamed.to_dict(), second)

    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": str(sum(block.input.values()))}
        for block in streamed.content[2:]
    ]
    history = [*HELLO, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    final = await agent.anthropic.messages.parse(**request | {"messages": history}, output_format=Sums)
    assert final.parsed_output == Sums(sums=[3, 7])
    assert model.requests[-1]["messages"] == [*HELLO, SENT_BACK, *RESULTS]
    assert "sums" in model.requests[-1]["response_format"]["json_schema"]["schema"]["properties"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_runs_a_tool_loop(agent, model, streamed):
    import agents  # Slow to import, and only this test needs it.

    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    agents.set_tracing_disabled(True)
    adder = agents.Agent("adder", model="any", tools=[add], output_type=Sums)
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=agent.openai), tracing_disabled=True)
    if streamed:
        result = agents.Runner.run_streamed(adder, "hello", run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(adder, "hello", run_config=config)
    assert result.final_output == Sums(sums=[3, 7])
    assert model.requests[-1]["messages"] == [*HELLO, SENT_BACK, *RESULTS]
    assert [(step.dialect, step.trainable) for step in await agent.steps()] == [("responses", True)] * 2


async def test_both_sdks_find_the_model_and_read_a_refusal(agent, model):
    for client in (agent.openai, agent.anthropic):
        assert [card.id async for card in client.models.list()] == [model.name]
        assert (await client.models.retrieve(model.name)).id == model.name
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        await agent.openai.responses.create(model="any", input="hello", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError, match="bash_20250124") as refused:
        await agent.anthropic.messages.create(
            model="any", max_tokens=5, messages=HELLO, tools=[{"type": "bash_20250124", "name": "bash"}]
        )
    assert refused.value.body["type"] == "error"
    assert model.requests == []
