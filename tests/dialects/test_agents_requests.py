"""What coding agents send beyond plain chat: other kinds of tool, system messages anywhere, and unknown fields."""

import json
import re

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from rollyard import RollyardError
from rollyard.dialects import DIALECTS
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.tidying import is_tidied
from tests.dialects.test_translation import HELLO, SCHEMA, SMALLEST, reply, upstream, user

ADD = {"type": "function", "name": "add", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [ADD]}
CALLED = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
USED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]}


def text(words):
    return {"type": "text", "text": words}


def calling(name, arguments, call_id="1"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def names(request):
    return [tool["function"]["name"] for tool in request["tools"]]


def events(stream):
    return [json.loads(data) for data in re.findall(rb"^data: (.*)$", stream, re.MULTILINE)]


@pytest.mark.parametrize(
    ("name", "fields", "noted"),
    [
        ("responses", {"client_metadata": {"a": "b"}, "truncation": "disabled", "novel": None}, []),
        ("responses", {"novel": 0, "truncation": "auto"}, ["novel", "truncation"]),
        ("responses", {"reasoning": {"context": "all"}, "include": ["more"]}, ["include.more", "reasoning.context"]),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, ["tools[].web_search"]),
        ("responses", {"tool_choice": {"type": "web_search"}}, ["tool_choice"]),
        ("responses", {"input": [*HELLO, {"type": "novel", "id": "1"}]}, ["input[].novel"]),
        (
            "responses",
            {"input": [*HELLO, {"type": "reasoning", "encrypted_content": "x"}]},
            ["input[].encrypted_content"],
        ),
        ("messages", {"context_management": {"edits": [1]}, "metadata": {"a": "b"}}, ["context_management"]),
        ("messages", {"thinking": {"type": "novel"}}, ["thinking"]),
        (
            "messages",
            {"messages": [*HELLO, {"role": "system", "output_config": {"effort": "low"}}]},
            ["messages[].output_config"],
        ),
        ("messages", {"messages": user(text("hello"), {"type": "novel"})}, ["messages[].content[].novel"]),
        (
            "messages",
            {"tools": [{"type": "web_search_1", "name": "web"}], "tool_choice": {"type": "tool", "name": "web"}},
            ["tool_choice", "tools[].web_search_1"],
        ),
    ],
)
def test_what_the_model_would_not_read_is_dropped_and_noted(name, fields, noted):
    dropped = Dropped()
    assert DIALECTS[name].to_upstream(SMALLEST[name] | fields, dropped) == {"messages": HELLO}
    assert dropped.names == noted


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("responses", {"input": [{"type": "novel", "content": "read me"}]}, "`novel` item at `input[0]`"),
        ("responses", {"input": [{"type": "compaction_trigger"}]}, "`compaction_trigger` item"),
        ("responses", {"prompt": {"id": "stored"}}, "`prompt`"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "`local_shell` tool"),
        ("responses", {"tools": [MATHS, ADD | {"name": "maths__add"}]}, "`maths__add`"),
        ("messages", {"messages": user({"type": "novel", "text": "read me"})}, "`novel` block"),
    ],
)
def test_what_it_would_have_read_is_refused(name, fields, named):
    with pytest.raises(RollyardError, match=re.escape(named)):
        upstream(name, **fields)


def test_every_kind_of_tool_becomes_a_function():
    opening = {"type": "additional_tools", "tools": [{"type": "namespace", "name": "functions", "tools": [PATCH]}]}
    choice = {"type": "custom", "name": "patch"}
    sent = upstream("responses", tools=[MATHS, SEARCH], input=[opening, *HELLO], tool_choice=choice)
    assert (names(sent), sent["messages"]) == (["maths__add", "tool_search", "patch"], HELLO)
    add, _, patch = (tool["function"] for tool in sent["tools"])
    assert (add["description"], patch["parameters"]["required"]) == ("Sums.", ["input"])
    assert "[+-].*" in patch["description"]
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "patch"}}


@pytest.mark.parametrize(
    ("name", "arguments", "item"),
    [
        ("maths__add", '{"a": 1}', {"type": "function_call", "namespace": "maths", "name": "add"}),
        ("no__such", "{}", {"type": "function_call", "name": "no__such"}),
        ("patch", '{"input": "+é\\n"}', {"type": "custom_tool_call", "name": "patch", "input": "+é\n"}),
        ("patch", '{"input": "{\\"a\\": 1}"}', {"input": '{"a": 1}'}),
        ("patch", '{"input": 1}', {"type": "custom_tool_call"}),
        ("patch", "+x", {"input": '{"_raw_arguments": "+x"}'}),
        ("tool_search", '{"a": 1}', {"type": "tool_search_call", "execution": "client", "arguments": {"a": 1}}),
    ],
)
def test_a_call_reaches_the_agent_in_its_tools_shape_and_comes_back_as_sampled(name, arguments, item):
    request, message = {"input": HELLO, "tools": [MATHS, PATCH, SEARCH]}, calling(name, arguments)
    recorded = reply("responses", message, request)
    [given] = recorded["output"]
    assert item.items() <= given.items()
    Response.model_validate(recorded | {"tools": []})
    streamed = events(DIALECTS["responses"].to_events(request, recorded))
    assert streamed[-2]["item"] == given
    TypeAdapter(list[ResponseStreamEvent]).validate_python(streamed[2:-1])
    assert upstream("responses", input=[*HELLO, given])["messages"] == [*HELLO, message]


@pytest.mark.parametrize("kind", ["tool_search_output", "additional_tools"])
def test_tools_that_arrive_later_are_told_as_text_and_can_be_called(kind):
    request = {"input": [*HELLO, CALLED, {"type": kind, "call_id": "1", "tools": [MATHS]}], "tools": [SEARCH]}
    sent = upstream("responses", **request)
    assert names(sent) == ["tool_search"]
    assert '"name": "maths__add"' in sent["messages"][-1]["content"]
    assert reply("responses", calling("maths__add", "{}"), request)["output"][0]["namespace"] == "maths"


def test_a_deferred_tool_is_told_where_it_is_found_unless_the_search_is_hosted():
    tools = [{"name": "find", "input_schema": {}}, {"name": "sum", "input_schema": SCHEMA, "defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "sum"}]}
    sent = upstream("messages", messages=[*HELLO, USED, *user(found)], tools=tools)
    assert names(sent) == ["find"]
    assert json.dumps(SCHEMA) in sent["messages"][-1]["content"]
    assert names(upstream("messages", tools=[*tools, {"type": "tool_search_tool_regex"}])) == ["find", "sum"]


def test_there_is_one_system_message_and_no_remark_becomes_a_question():
    expected = [
        {"role": "system", "content": "one\n\ntwo"},
        {"role": "user", "content": "hello\n\n<system-reminder>\nthree\n</system-reminder>"},
        calling("add", "{}"),
        {"role": "tool", "tool_call_id": "1", "content": "3\n\n<news>four</news>"},
        {"role": "assistant", "content": "done"},
        {"role": "user", "content": "<system-reminder>\nfive\n</system-reminder>"},
    ]

    def conversation(role, *exchange):
        two, three, five = ({"role": role, "content": words} for words in ("two", "three", "five"))
        return [two, *HELLO, three, *exchange, {"role": "assistant", "content": "done"}, five]

    output = {"type": "function_call_output", "call_id": "1", "output": "3"}
    items = conversation("developer", CALLED, output, {"role": "user", "content": "<news>four</news>"})
    assert upstream("responses", instructions="one", input=items) == {"messages": expected}
    result = user({"type": "tool_result", "tool_use_id": "1", "content": "3"}, text("<news>four</news>"))
    system = [text("x-anthropic-billing-header: varies=1;"), text("one")]
    assert upstream("messages", system=system, messages=conversation("system", USED, *result)) == {"messages": expected}


def test_chat_joins_only_the_system_messages_at_its_start():
    one, two = {"role": "system", "content": "one"}, {"role": "developer", "content": [text("two")]}
    joined = {"role": "system", "content": "one\n\ntwo"}
    assert upstream("chat", messages=[one, two, *HELLO, one])["messages"] == [joined, *HELLO, one]


def test_the_name_of_a_joined_system_message_is_noted():
    system = [{"role": "system", "content": "one"}, {"role": "system", "name": "example", "content": "two"}]
    DIALECTS["chat"].to_upstream({"messages": [*system, HELLO[0] | {"title": "kept"}]}, dropped := Dropped())
    assert dropped.names == ["messages[].name"]


def test_a_sub_agent_reads_its_task():
    task = {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "hello"}]}
    assert upstream("responses", input=[task]) == {"messages": HELLO}


@pytest.mark.parametrize(
    ("written", "sent", "same"),
    [
        ({"a": "x"}, {"all": False, "a": "x"}, True),
        ({"a": "x  \ny"}, {"a": "x\ny"}, True),
        ({"a": "5", "b": "true"}, {"a": 5, "b": True}, True),
        ({"a": "cd /repo && ls"}, {"a": "ls"}, True),
        ({"a": "x"}, {}, False),
        ({"a": "  x"}, {"a": "x"}, False),
        ({"a": "5"}, {"a": 6}, False),
        ({"a": "a long text"}, {"a": "a long"}, False),
    ],
)
def test_tidying_is_told_from_editing(written, sent, same):
    sampled = calling("edit", json.dumps(written))
    assert is_tidied(calling("edit", json.dumps(sent)), sampled) == same
    assert not is_tidied(calling("edit", json.dumps(sent), call_id="2"), sampled)
    assert not is_tidied(calling("edit", json.dumps(sent)) | {"content": "more"}, sampled)


def test_arguments_that_are_no_object_are_never_tidied():
    assert not is_tidied(calling("edit", 5), calling("edit", {"a": "x"}))
    assert not is_tidied(calling("edit", {"a": "x"}), calling("edit", ["a"]))


def test_codex_gets_events_while_it_waits_and_a_code_that_says_whether_to_try_again():
    responses = DIALECTS["responses"]
    assert events(responses.keep_alive({"client_metadata": {}})) == [{"type": "keepalive"}]
    assert events(responses.keep_alive({})) == []
    for status, body, code in [
        (502, responses.error(502, "model_unavailable", "why"), "model_unavailable"),
        (400, responses.error(400, "limit_reached", "why"), "invalid_prompt"),
        (400, responses.overflow(9, 8), "context_length_exceeded"),
    ]:
        assert events(responses.error_events({}, status, body))[-1]["response"]["error"]["code"] == code
