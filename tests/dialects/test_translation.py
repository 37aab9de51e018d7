"""What each dialect sends to the engine, and what it refuses."""

import copy
import re

import anthropic.types
import openai.types
import pytest
from openai.types.responses import Response

from rollyard import RollyardError
from rollyard.dialects import DIALECTS, model_card
from rollyard.dialects.dropped import Dropped

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
PNG = "data:image/png;base64,AAAA"
HELLO = [{"role": "user", "content": "hello"}]
SMALLEST = {
    "chat": {"messages": HELLO},
    "completions": {"prompt": "hello"},
    "responses": {"input": "hello"},
    "messages": {"messages": HELLO},
}


def upstream(name, **fields):
    request = SMALLEST[name] | fields
    before = copy.deepcopy(request)
    translated = DIALECTS[name].to_upstream(request, Dropped())
    assert request == before
    assert translated is not request
    return translated


def reply(name, message, request=None, **choice):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    choices = [{"message": message, "finish_reason": "stop"} | choice]
    return DIALECTS[name].from_upstream(request or {}, {"model": "m", "choices": choices, "usage": usage})


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "add", "arguments": arguments}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("name", ["chat", "completions"])
def test_an_engines_own_api_loses_only_the_stream_fields(name):
    sent = upstream(name, stream=True, stream_options={"include_usage": True}, n=2, novel=1)
    assert sent == SMALLEST[name] | {"n": 2, "novel": 1}


def test_responses_and_messages_say_the_same_thing_in_chat():
    expected = {
        "messages": [
            {"role": "system", "content": "be brief"},
            *user({"type": "text", "text": "look"}, {"type": "image_url", "image_url": {"url": PNG}}),
        ],
        "max_tokens": 7,
        "temperature": 0,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA, "strict": True}},
        "tools": [{"type": "function", "function": {"name": "add", "description": "sums", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
    }
    shared = {"temperature": 0, "stream": True, "metadata": {"user_id": "u"}}
    assert expected == upstream(
        "responses",
        instructions="be brief",
        input=user({"type": "input_text", "text": "look"}, {"type": "input_image", "image_url": PNG}),
        max_output_tokens=7,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "output", "schema": SCHEMA, "strict": True}},
        tools=[{"type": "function", "name": "add", "description": "sums", "parameters": SCHEMA, "strict": None}],
        tool_choice={"type": "function", "name": "add"},
        parallel_tool_calls=False,
        previous_response_id=None,
        background=False,
        **shared,
    )
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert expected == upstream(
        "messages",
        system=[{"type": "text", "text": "be brief", "cache_control": {"type": "ephemeral"}}],
        messages=user({"type": "text", "text": "look"}, image),
        max_tokens=7,
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        tools=[{"name": "add", "description": "sums", "input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "add", "disable_parallel_tool_use": True},
        **shared,
    )


def test_prefill_thinking_and_failed_tools_reach_the_engine():
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "no such file", "is_error": True}
    history = [*user({"type": "text", "text": "go on"}, failed), {"role": "assistant", "content": "So"}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert upstream("messages", messages=history, thinking=thinking, stop_sequences=["END"]) == {
        "messages": [
            {"role": "tool", "tool_call_id": "c", "content": "Error: no such file"},
            {"role": "user", "content": "go on"},
            {"role": "assistant", "content": "So"},
        ],
        "stop": ["END"],
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 1024,
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


@pytest.mark.parametrize("name", ["responses", "messages"])
@pytest.mark.parametrize(
    "said",
    [
        {"content": ""},
        {"content": " é\n", "reasoning": "\nhm\n"},
        {"content": "", "reasoning_content": "cut o"},
        {"content": "both", "reasoning": "hm", "tool_calls": [call("1", '{"a": "é"}'), call("2", "{}")]},
        {"content": None, "tool_calls": [call("1", '{"a": '), call("2", "[1]"), call("3", '{"a": NaN}')]},
    ],
)
def test_a_reply_sent_back_is_the_message_that_the_engine_wrote(name, said):
    message = {"role": "assistant"} | said
    recorded = reply(name, message)
    if thought := said.get("reasoning") or said.get("reasoning_content"):
        message |= {"reasoning": thought, "reasoning_content": thought}
    if name == "responses":
        Response.model_validate(recorded)
        sent = upstream(name, input=[*HELLO, *recorded["output"], *HELLO])
    else:
        anthropic.types.Message.model_validate(recorded)
        sent = upstream(name, messages=[*HELLO, {"role": "assistant", "content": recorded["content"]}, *HELLO])
    assert sent == {"messages": [*HELLO, message, *HELLO]}
    assert DIALECTS[name].reply_message(recorded, 0) == message


@pytest.mark.parametrize(
    ("choice", "stop", "incomplete"),
    [
        ({}, ("end_turn", None), None),
        ({"stop_reason": 151645}, ("end_turn", None), None),
        ({"stop_reason": "END"}, ("stop_sequence", "END"), None),
        ({"matched_stop": "END"}, ("stop_sequence", "END"), None),
        ({"finish_reason": "length"}, ("max_tokens", None), {"reason": "max_output_tokens"}),
        ({"finish_reason": "content_filter"}, ("refusal", None), {"reason": "content_filter"}),
    ],
)
def test_stop_reasons_and_usage(choice, stop, incomplete):
    message = reply("messages", {"content": "x"}, {"stop_sequences": ["END"]}, **choice)
    assert (message["stop_reason"], message["stop_sequence"]) == stop
    assert [message["usage"][f"{kind}_tokens"] for kind in ("input", "cache_read_input", "output")] == [5, 4, 2]
    response = reply("responses", {"content": "x"}, **choice)
    assert (response["incomplete_details"], response["status"] == "completed") == (incomplete, not incomplete)
    assert [response["usage"][f"{kind}_tokens"] for kind in ("input", "output", "total")] == [9, 2, 11]


@pytest.mark.parametrize("name", ["responses", "messages"])
def test_an_aborted_generation_is_not_passed_off_as_finished(name):
    with pytest.raises(ValueError, match="abort"):
        reply(name, {"content": "x"}, finish_reason="abort")


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("chat", {"messages": "hello"}, "`messages` must be a list"),
        ("chat", {"stream_options": "usage"}, "`stream_options` must be an object"),
        ("completions", {"prompt": None}, "`prompt`"),
        ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "`item_reference` item"),
        ("responses", {"input": user({"type": "input_file"})}, "`input_file` part at `input[0].content[0]`"),
        ("responses", {"input": user({"type": "input_image", "file_id": "f"})}, "file_id`"),
        ("responses", {"input": user({"type": "input_text"})}, "`input[0].content[0].text` must be a string"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`bash_20250124` tool"),
        (
            "messages",
            {"messages": user({"type": "document", "source": {"type": "file"}})},
            "`document` block at `messages[0].content[0]`",
        ),
        ("messages", {"messages": user({"type": "image", "source": {"type": "file"}})}, "`file` image source"),
        ("messages", {"messages": ["hello"]}, "`messages[0]` must be an object"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(name, fields, named):
    with pytest.raises(RollyardError, match=re.escape(named)):
        upstream(name, **fields)


def test_cards_and_errors_fit_the_sdks_types():
    assert openai.types.Model.model_validate(model_card("policy")).id == "policy"
    assert anthropic.types.ModelInfo.model_validate(model_card("policy")).id == "policy"
    for status in (400, 401, 403, 404, 410, 429, 502, 503, 504):
        body = DIALECTS["messages"].error(status, "code", "why")
        assert anthropic.types.ErrorResponse.model_validate(body).error.message == "why"
        assert openai.types.ErrorObject.model_validate(DIALECTS["chat"].error(status, "code", "why")["error"]).code


def test_the_older_field_for_structured_output_and_a_bias_reach_the_engine():
    schema = {"type": "json_schema", "schema": SCHEMA}
    assert upstream("messages", output_format=schema) == upstream("messages", output_config={"format": schema})
    for name in ("messages", "responses"):
        assert upstream(name, logit_bias={"7": -100})["logit_bias"] == {"7": -100}
