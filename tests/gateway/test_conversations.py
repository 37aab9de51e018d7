"""Putting turns back, and the causes of breaks, where the engine renders."""

import base64
import io
import json

import anthropic
import numpy as np
import pytest
from aiohttp import web

from rollyard import to_sequences
from rollyard.exports.conversations import to_conversations
from tests.support.upstream import sdk, start, vllm_reply

ARGUMENTS = '{"path": "a.py",  "line": 1.0}'
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def written(message, with_reasoning=True):
    reasoning = f"<think>{message['reasoning']}</think>" if with_reasoning and message.get("reasoning") else ""
    calls = "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    return f"{reasoning}{message.get('content') or ''}{calls}|"


def templated(model, says, *, keeps_reasoning=True, respells=False):
    """An engine with a token for each byte, and a chat template that writes every message as it is given."""

    async def answer(request):
        turns = (f"{message['role']}:{written(message, keeps_reasoning)}" for message in request["messages"])
        prompt = f"{len(request.get('tools', []))}{''.join(turns)}assistant:"
        message = {"role": "assistant", **says}
        sampled = list(written(message).encode())
        reply = vllm_reply(prompt=prompt.encode(), completion=[*sampled[:-1], 999] if respells else sampled)
        reply["choices"][0]["message"] = message
        return reply

    model.answer = answer


CALLING = {
    "reasoning": "I should look.",
    "content": "Looking.\n\n",
    "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}],
}


async def causes(job):
    (rollout,) = await job.rollouts()
    found = [step.break_cause for step in rollout.steps]
    assert len(to_sequences(rollout)) == 1 + len([cause for cause in found if cause])
    return found


async def test_an_agent_that_rewrites_what_was_sampled_keeps_one_sequence_on_any_replica(admin, model, replica):
    job, lease, chat = await start(admin, model)
    templated(model, CALLING)
    messages = [user("Fix it.")]
    for turn, completions in enumerate([chat, sdk(replica.url, lease).chat.completions, chat]):
        await completions.create(model="any", messages=messages, tools=TOOLS)
        function = {"name": "read", "arguments": '{"line":1,"path":"a.py"}'}
        messages += [
            assistant("Looking.") | {"tool_calls": [{"id": f"mine-{turn}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"mine-{turn}", "content": "text"},
        ]
    assert await causes(job) == [None] * 3
    assert model.requests[-1]["messages"][1]["tool_calls"][0]["id"] == "mine-0"
    assert (await job.rollouts())[0].steps[-1].request["messages"] == messages[:-2]


async def test_so_does_one_that_speaks_messages_and_drops_its_thinking(admin, model):
    job, lease, _ = await start(admin, model)
    templated(model, CALLING)
    client = anthropic.AsyncAnthropic(base_url=job.runner.url, api_key=lease.model_key)
    messages, tools = [user("Fix it.")], [{"name": "read", "input_schema": {"type": "object"}}]
    for _ in range(3):
        reply = await client.messages.create(model="any", max_tokens=99, messages=messages, tools=tools)
        blocks = [block.to_dict() for block in reply.content if block.type != "thinking"]
        messages += [assistant(blocks), user([{"type": "tool_result", "tool_use_id": "call_1", "content": "text"}])]
    assert await causes(job) == [None] * 3


async def test_so_does_one_that_tidies_arguments(admin, model):
    job, _, chat = await start(admin, model)
    templated(model, CALLING)
    function = {"name": "read", "arguments": '{"whole": false, "path": "a.py ", "line": 1}'}
    tidied = assistant("Looking.") | {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    exchange = [tidied, {"role": "tool", "tool_call_id": "call_1", "content": "text"}]
    for turns in range(3):
        await chat.create(model="any", messages=[user("Fix it."), *exchange * turns])
    assert await causes(job) == [None] * 3
    conversations, _ = to_conversations((await job.rollouts())[0])
    assert len(conversations) == 1


@pytest.mark.parametrize("commands", [["cd /repo && ls", "ls", "pwd"], ["ls", "cd /repo && ls", "pwd"]])
async def test_a_tidied_turn_is_not_taken_for_another_that_reads_the_same(admin, model, replica, commands):
    def running(command, call_id):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        return assistant("") | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}

    job, lease, chat = await start(admin, model)
    messages = [user("Fix it.")]
    for turn, completions in enumerate([chat, chat, sdk(replica.url, lease).chat.completions]):
        call_id = f"call_{turn}"
        templated(model, running(commands[turn], call_id))
        await completions.create(model="any", messages=messages)
        messages += [running("ls", call_id), {"role": "tool", "tool_call_id": call_id, "content": "a.py"}]
    shown = [message["tool_calls"][0]["function"]["arguments"] for message in model.requests[-1]["messages"][1::2]]
    assert [json.loads(arguments)["command"] for arguments in shown] == commands[:2]
    assert await causes(job) == [None] * 3


async def test_conversations_that_begin_with_the_same_remark_are_told_apart(admin, model):
    job, _, chat = await start(admin, model)
    templated(model, {"content": "Hi."})
    for task in ("Fix it.", "Survey it."):
        await chat.create(model="any", messages=[user("<folder>/repo</folder>"), user(task)])
    assert await causes(job) == [None, "new_conversation"]


FIRST = [user("Hello.")]
GOES_ON = [*FIRST, assistant("Hi."), user("More.")]


@pytest.mark.parametrize(
    ("second", "engine", "cause"),
    [
        ({"messages": GOES_ON}, {}, None),
        ({"messages": GOES_ON}, {"keeps_reasoning": False}, "reasoning_dropped"),
        ({"messages": GOES_ON}, {"respells": True}, "retokenized"),
        ({"messages": GOES_ON, "tools": TOOLS}, {}, "tools_changed"),
        ({"messages": GOES_ON, "reasoning_effort": "low"}, {"respells": True}, "tools_changed"),
        ({"messages": [*FIRST, assistant("Bye."), user("More.")]}, {}, "history_edited"),
        ({"messages": [user("Hullo."), *GOES_ON[1:]]}, {}, "history_edited"),
        ({"messages": [user("A title, please.")]}, {}, "new_conversation"),
        ({"messages": FIRST}, {}, "resampled"),
    ],
)
async def test_every_break_has_its_cause(admin, model, second, engine, cause):
    job, _, chat = await start(admin, model)
    templated(model, {"reasoning": "A greeting.", "content": "Hi."}, **engine)
    await chat.create(model="any", messages=FIRST)
    await chat.create(model="any", **second)
    assert await causes(job) == [None, cause]


async def test_an_effort_that_the_template_refuses_is_dropped(admin, model):
    job, _, chat = await start(admin, model)
    templated(model, {"content": "Hi."})
    render = model.answer

    async def answer(request):
        if request.get("reasoning_effort") == "high":
            return web.json_response({"error": {"message": "Unexpected reasoning effort high."}}, status=400)
        return await render(request)

    model.answer = answer
    for messages in (FIRST, GOES_ON):
        await chat.create(model="any", messages=messages, reasoning_effort="high")
    assert await causes(job) == [None, None]
    assert [step.dropped_fields for step in (await job.rollouts())[0].steps] == [["reasoning_effort"]] * 2


async def test_routed_experts_are_stored_once_though_every_call_breaks(admin, model):
    job, _, chat = await start(admin, model, routed_experts=True)
    templated(model, {"reasoning": "A greeting.", "content": "Hi."}, keeps_reasoning=False)
    render = model.answer

    async def answer(request):
        reply = await render(request)
        read = (reply["prompt_token_ids"] + reply["choices"][0]["token_ids"])[:-1]
        np.save(file := io.BytesIO(), np.array(read, "uint8").reshape(-1, 1, 1))
        reply["choices"][0]["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return reply

    model.answer = answer
    for turns in range(6):
        await chat.create(model="any", messages=FIRST + GOES_ON[1:] * turns)
    (rollout,) = await job.rollouts()
    assert len({step.routed_experts.shape for step in rollout.steps[1:]}) == 1
    rows = [(list(base64.b64decode(each.routed_experts.data)), each.token_ids[:-1]) for each in to_sequences(rollout)]
    assert [found == wanted for found, wanted in rows] == [True] * 6


async def test_a_turn_whose_meaning_changed_is_sent_as_it_came(admin, model):
    _, _, chat = await start(admin, model)
    templated(model, CALLING)
    await chat.create(model="any", messages=FIRST)
    call = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": json.dumps({"path": "b.py"})}}
    messages = [*FIRST, assistant("Looking.") | {"tool_calls": [call]}, user("More.")]
    await chat.create(model="any", messages=messages)
    assert model.requests[-1]["messages"] == messages


async def test_a_worked_example_stays_as_it_is_when_the_policy_says_the_same(admin, model):
    job, _, chat = await start(admin, model)
    templated(model, {"reasoning": "A greeting.", "content": "Hi."})
    await chat.create(model="any", messages=GOES_ON)
    await chat.create(model="any", messages=[*GOES_ON, assistant("Hi."), user("Again.")])
    assert await causes(job) == [None, None]


async def test_a_text_completion_that_goes_on_in_other_tokens_was_retokenized(admin, model):
    job, lease, _ = await start(admin, model)

    async def answer(request):
        reply = vllm_reply(prompt=request["prompt"].encode())
        reply["choices"][0] |= {"text": " b", "logprobs": {"token_logprobs": [-1, -1]}}
        return reply

    model.answer = answer
    for prompt in ("a", "a b c", "z"):
        await sdk(job.runner.url, lease).completions.create(model="any", prompt=prompt)
    assert await causes(job) == [None, "retokenized", "new_conversation"]
