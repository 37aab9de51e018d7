"""The gateway renders, before a scripted engine that is called with ids."""

import asyncio
import json

import anthropic
import openai
import pytest

from rollyard import to_sequences
from tests.support.tokenizers import qwen_folder, stub_folder
from tests.support.upstream import HELLO, sdk, start, until

pytestmark = pytest.mark.heavy
ASK = {"model": "any", "messages": HELLO}
END_OF_TURN = 257
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
JSON_CALL = '<tool_call>\n{"name": "read",  "arguments": {"path":"a.py", "line": 1}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=read>\n<parameter=path>\na.py\n</parameter>\n<parameter=line>\n1\n</parameter>\n"
    "</function>\n</tool_call>"
)
THOUGHT = "I should look.\n</think>\n\n"
FAMILIES = {
    "qwen2_5": ("", JSON_CALL),
    "qwen3": (f"<think>\n{THOUGHT}", JSON_CALL),
    "qwen3_5_think": (THOUGHT, XML_CALL),
    "qwen3_6": (THOUGHT, XML_CALL),
    "qwen3_coder": ("", XML_CALL),
}


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return str(stub_folder(tmp_path_factory.mktemp("stub")))


async def chat_turn(job, lease, messages):
    """As LangChain keeps a conversation: with no reasoning, and with arguments that it has parsed."""
    tools = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
    reply = await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=messages, tools=tools)
    message = reply.choices[0].message
    messages.append({"role": "assistant", "content": (message.content or "").strip()})
    for call in message.tool_calls or ():
        arguments = json.loads(call.function.arguments)
        function = {"name": call.function.name, "arguments": json.dumps(arguments, sort_keys=True)}
        messages[-1]["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "text"})
        return arguments
    messages.append({"role": "user", "content": "Go on."})
    return message.content


async def messages_turn(job, lease, messages):
    client = anthropic.AsyncAnthropic(base_url=job.runner.url, api_key=lease.model_key)
    tools = [{"name": "read", "input_schema": PARAMETERS}]
    async with client.messages.stream(model="any", max_tokens=999, messages=messages, tools=tools) as stream:
        *_, last = blocks = (await stream.get_final_message()).content
    messages.append({"role": "assistant", "content": [block.to_dict() for block in blocks]})
    if last.type == "tool_use":
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": last.id, "content": "text"}]}
        )
        return last.input
    messages.append({"role": "user", "content": "Go on."})
    return last.text


@pytest.mark.parametrize("family", FAMILIES)
async def test_an_agent_that_only_appends_makes_one_sequence(admin, model, family, tmp_path):
    from tokenizers import Tokenizer

    folder, (thought, call) = qwen_folder(tmp_path, family), FAMILIES[family]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for turn in (chat_turn, messages_turn):
        job, lease, _ = await start(admin, model, tokenizer=str(folder))
        messages, seen, sampled = list(HELLO), [], []
        for says in (call, "Done.", call, call, "Done."):
            # A letter at a time, which is not how the tokenizer would split it.
            pieces = [thought, *says] if says == "Done." else [thought, says]
            ids = [token for piece in [*pieces, "<|im_end|>"] for token in tokenizer.encode(piece).ids]
            model.speak(ids)
            sampled += ids
            seen.append(await turn(job, lease, messages))
        arguments = {"path": "a.py", "line": 1}
        assert seen == [arguments, "Done.", arguments, arguments, "Done."]
        (sequence,) = to_sequences((await job.rollouts())[0])
        assert [token for token, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask] == sampled


async def test_another_replica_goes_on_from_the_same_ids_and_an_edit_is_rendered_afresh(admin, model, stub, replica):
    job, lease, chat = await start(admin, model, tokenizer=stub)
    model.speak([*b" Hi. ", END_OF_TURN])
    more = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "More."}]
    edited = [{"role": "user", "content": "hullo"}, *more]
    await chat.create(**ASK)
    await sdk(replica.url, lease).chat.completions.create(model="any", messages=[*HELLO, *more])
    for messages in ([*HELLO, *more, *more], edited, [*edited, *more]):
        await chat.create(model="any", messages=messages)
    (rollout,) = await job.rollouts()
    assert [step.break_cause for step in rollout.steps] == [None, None, None, "history_edited", None]
    assert [len(sequence.policy_versions) for sequence in to_sequences(rollout)] == [3, 2]
    assert [step.prompt_token_ids for step in rollout.steps] == [request["prompt"] for request in model.requests]


async def test_an_interrupted_reply_goes_on_from_its_own_ids_under_the_new_weights(admin, model, stub, replica):
    job, lease, _ = await start(admin, model, tokenizer=stub)
    ids = [*b"abcdefghijklmnopqrstuvwxyz", END_OF_TURN]
    model.speak(ids, seconds_each=0.1)
    call = asyncio.create_task(sdk(replica.url, lease).chat.completions.create(**ASK, max_tokens=99, seed=1))
    for version in (1, 2):
        so_far = len(model.streamed)
        await until(lambda so_far=so_far: len(model.streamed) > so_far + 2)
        async with admin.updating_weights(model.name, version=version, interrupt=True):
            assert not call.done()
            await until(lambda: not model.streaming)
    reply = await call
    (rollout,) = await job.rollouts()
    (step,) = rollout.steps
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("abcdefghijklmnopqrstuvwxyz", 27)
    assert (step.completion_token_ids, step.trainable, rollout.policy_version) == (ids, True, 0)
    (sequence,) = to_sequences(rollout)
    assert [span.version for span in sequence.policy_versions] == [0, 1, 2]
    assert [span.start for span in sequence.policy_versions] == [len(request["prompt"]) for request in model.requests]
    assert [request["max_tokens"] for request in model.requests] == [99 - span.start for span in step.policy_versions]
    assert len({request["seed"] for request in model.requests}) == 3


async def test_two_choices_are_two_steps_and_a_cut_reply_can_be_gone_on_from(admin, model, stub):
    job, _, chat = await start(admin, model, tokenizer=stub)
    model.speak([*b"Hello.", END_OF_TURN])
    reply = await chat.create(**ASK, n=2, max_tokens=3, logprobs=True)
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [("Hel", "length")] * 2
    assert [entry.token for entry in reply.choices[0].logprobs.content] == ["H", "e", "l"]
    await chat.create(model="any", messages=[*HELLO, reply.choices[0].message.to_dict(), *HELLO])
    (rollout,) = await job.rollouts()
    assert [step.break_cause for step in rollout.steps] == [None, "resampled", None]
    assert len(to_sequences(rollout)) == 2


async def test_a_stop_string_put_back_and_a_repeated_reply_are_gone_on_from(admin, model, stub):
    job, _, chat = await start(admin, model, tokenizer=stub)
    model.speak([*b"<code>1</code>"])
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"maximum": 2**64}}}]
    ask = {"model": "any", "stop": "</code>", "tools": tools}
    for _ in range(2):
        assert (await chat.create(messages=HELLO, **ask)).choices[0].message.content == "<code>1"
    more = [*HELLO, {"role": "assistant", "content": "<code>1</code>"}, *HELLO]
    await chat.create(messages=more, **ask)
    assert [step.break_cause for step in (await job.rollouts())[0].steps] == [None, "resampled", None]
    assert "".join(map(chr, model.requests[2]["prompt"])).count("<code>1</code>") == 1


async def test_what_only_the_engine_can_do_goes_to_its_chat_route(admin, model, stub):
    _, _, chat = await start(admin, model, tokenizer=stub)
    await chat.create(**ASK, response_format={"type": "json_object"})
    assert model.requests[-1]["messages"] == HELLO


@pytest.mark.parametrize(
    "field", [{"max_tokens": "9"}, {"n": 0}, {"stop": [1]}, {"stop_token_ids": 5}, {"chat_template_kwargs": 1}]
)
async def test_a_bad_setting_is_refused_by_name(admin, model, stub, field):
    job, _, chat = await start(admin, model, tokenizer=stub)
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        await chat.create(**ASK, extra_body=field)
    assert [step.status for step in (await job.rollouts())[0].steps] == [400]
