"""The Gemini dialect's translations."""

import json
import re

import pytest

from rollyard import RollyardError
from rollyard.dialects import DIALECTS
from rollyard.dialects.dropped import Dropped
from rollyard.gateway import routes
from rollyard.schemas.records import was_truncated
from tests.support.upstream import HELLO, vllm_reply

GEMINI = DIALECTS["gemini"]
THOUGHTS = {"generationConfig": {"thinkingConfig": {"includeThoughts": True}}}
NO_PARAMETERS = {"type": "object", "properties": {}}


def user(*parts):
    return {"role": "user", "parts": list(parts)}


def model(*parts):
    return {"role": "model", "parts": list(parts)}


def upstream(dropped=None, **fields):
    return GEMINI.to_upstream({"contents": [user({"text": "hello"})]} | fields, dropped or Dropped())


def reply(message, request=None, **choice):
    given = vllm_reply()
    given["choices"][0] |= {"message": message, **choice}
    return GEMINI.from_upstream(request or {}, given)


def call(arguments, call_id="c"):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def snake_cased(value):
    return json.loads(re.sub(r"(?<=[a-z])[A-Z]", lambda found: f"_{found[0].lower()}", json.dumps(value)))


@pytest.mark.parametrize("spelled", [dict, snake_cased])
def test_a_request_in_either_spelling(spelled):
    request = {
        "model": "m",
        "stream": True,
        "systemInstruction": {"parts": {"text": "be brief"}},
        "contents": [
            user(
                {"text": "look"},
                {"inlineData": {"mimeType": "image/png", "data": "a-_"}},
                {"fileData": {"mimeType": "image/png", "fileUri": "https://example.com/a.png"}},
            )
        ],
        "tools": [{"functionDeclarations": [{"name": "f", "description": "d", "parametersJsonSchema": {"a": 1}}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "generationConfig": {
            "temperature": 0,
            "topP": 0.5,
            "topK": 4.0,
            "seed": 1,
            "presencePenalty": 0.1,
            "frequencyPenalty": 0.2,
            "maxOutputTokens": 7,
            "stopSequences": ["END"],
            "candidateCount": 2,
            "responseMimeType": "application/json",
            "thinkingConfig": {"thinkingBudget": 9, "includeThoughts": True},
        },
    }
    images = ["data:image/png;base64,a+/=", "https://example.com/a.png"]
    shown = [{"type": "text", "text": "look"}, *({"type": "image_url", "image_url": {"url": url}} for url in images)]
    sent = upstream(dropped := Dropped(), **spelled(request))
    assert sent == {
        "model": "m",
        "messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": shown}],
        "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"a": 1}}}],
        "tool_choice": "required",
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 4,
        "seed": 1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.2,
        "max_tokens": 7,
        "stop": ["END"],
        "n": 2,
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 9,
    }
    assert (type(sent["top_k"]), dropped.names) == (int, [])


def test_googles_schemas_become_json_schema_and_the_users_names_stay():
    given = {
        "type": "OBJECT",
        "properties": {
            "min_items": {"type": "ARRAY", "min_items": "1", "items": {"ref": "#/defs/a_b"}},
            "type": {"any_of": [{"type": "STRING", "enum": ["OBJECT"]}, {"type": "INTEGER", "nullable": True}]},
        },
        "propertyOrdering": ["type"],
        "required": ["min_items"],
        "defs": {"a_b": {"type": "NUMBER"}},
    }
    optional = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    expected = {
        "type": "object",
        "properties": {
            "type": {"anyOf": [{"type": "string", "enum": ["OBJECT"]}, optional]},
            "min_items": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a_b"}},
        },
        "required": ["min_items"],
        "$defs": {"a_b": {"type": "number"}},
    }
    sent = upstream(
        tools=[{"functionDeclarations": [{"name": "f", "parameters": given}]}],
        generationConfig={"responseMimeType": "application/json", "responseSchema": given},
    )
    assert json.dumps(sent["tools"][0]["function"]["parameters"]) == json.dumps(expected)
    assert sent["response_format"]["json_schema"]["schema"] == expected


@pytest.mark.parametrize(
    ("calling", "names", "choice"),
    [
        ({}, "abc", None),
        ({"mode": "none"}, "abc", "none"),
        ({"mode": "ANY", "allowedFunctionNames": ["b"]}, "abc", {"type": "function", "function": {"name": "b"}}),
        ({"mode": "ANY", "allowedFunctionNames": ["c", "a"]}, "ac", "required"),
        ({"mode": "VALIDATED", "allowedFunctionNames": ["b"]}, "b", "auto"),
    ],
)
def test_the_choice_of_functions(calling, names, choice):
    tools = [{"functionDeclarations": [{"name": name}]} for name in "abc"]
    sent = upstream(tools=tools, toolConfig={"functionCallingConfig": calling})
    assert [tool["function"] for tool in sent["tools"]] == [{"name": n, "parameters": NO_PARAMETERS} for n in names]
    assert sent.get("tool_choice") == choice


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        ({"includeThoughts": True}, {}),
        ({"thinkingBudget": 0}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"thinkingBudget": -1}, {"chat_template_kwargs": {"enable_thinking": True}}),
        ({"thinkingLevel": "LOW"}, {"reasoning_effort": "low"}),
    ],
)
def test_thinking(thinking, expected):
    assert upstream(generationConfig={"thinkingConfig": thinking}) == {"messages": HELLO} | expected


@pytest.mark.parametrize("call_ids", [(None, None, None), ("1", "2", "3")])
def test_results_without_ids_find_their_calls_by_name_and_order(call_ids):
    def result(name, response):
        return {"functionResponse": {"name": name, "response": response}}

    calls = [{"functionCall": {"name": name, "id": id_}} for name, id_ in zip("ffg", call_ids, strict=True)]
    first = user(result("g", {"output": "a\nb"}), result("f", {"error": "é"}))
    last = user({"text": "go on"}, result("f", {"output": [1]}))
    turn, *rest = upstream(contents=[model(*calls), first, last])["messages"]
    ids = [each["id"] for each in turn["tool_calls"]]
    assert len(set(ids)) == 3
    assert [(message.get("tool_call_id"), message["content"]) for message in rest] == [
        (ids[2], "a\nb"),
        (ids[0], '{"error": "é"}'),
        (ids[1], "[1]"),
        (None, "go on"),
    ]


def test_a_result_with_an_id_and_an_image():
    calls = [{"functionCall": {"name": "f", "id": id_}} for id_ in "12"]
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    result = {"functionResponse": {"name": "f", "id": "2", "response": {"output": "seen"}, "parts": [image]}}
    _, message = upstream(contents=[model(*calls), user(result)])["messages"]
    assert (message["tool_call_id"], [part["type"] for part in message["content"]]) == ("2", ["text", "image_url"])


@pytest.mark.parametrize("asked", [{}, THOUGHTS])
@pytest.mark.parametrize(
    "said",
    [
        {"content": ""},
        {"content": "é\u2028\u2029", "reasoning": "why???>>>"},
        {"content": None, "reasoning": "r", "tool_calls": [call('{"a_b": "é"}'), call("{cut", "d"), call("[1]", "e")]},
    ],
)
def test_a_reply_comes_back_as_it_was_sampled_whole_or_in_chunks(said, asked):
    message = {"role": "assistant"} | said
    recorded = reply(message, asked)
    if "reasoning" in said:
        message["reasoning_content"] = said["reasoning"]
    lines = GEMINI.to_events(asked, recorded).decode().splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    assert GEMINI.reply_message(recorded, 0) == message
    for pieces in ([recorded], chunks):
        contents = [piece["candidates"][0]["content"] for piece in pieces]
        assert upstream(contents=[*contents, user({"text": "hello"})])["messages"] == [message, *HELLO]
    assert ("thought" in recorded["candidates"][0]["content"]["parts"][0]) == bool(asked and "reasoning" in said)
    assert (chunks[-1]["candidates"][0]["finishReason"], chunks[-1]["usageMetadata"]["totalTokenCount"]) == ("STOP", 5)


@pytest.mark.parametrize("signature", ["skip_validation", "AAAA", "é", "A"])
def test_a_signature_that_is_not_ours_adds_nothing_and_a_last_turn_is_a_prefill(signature):
    sent = upstream(contents=[model({"text": "a", "thoughtSignature": signature})])
    assert (sent["messages"], sent["continue_final_message"]) == ([{"role": "assistant", "content": "a"}], True)


@pytest.mark.parametrize(("given", "reason"), [("length", "MAX_TOKENS"), ("content_filter", "SAFETY"), ("x", "STOP")])
def test_why_a_reply_ended(given, reason):
    recorded = reply({"content": "a"}, finish_reason=given)
    assert (recorded["candidates"][0]["finishReason"], was_truncated(recorded, 0)) == (reason, given == "length")


def test_an_aborted_generation_is_not_passed_off_as_finished():
    with pytest.raises(ValueError, match="abort"):
        reply({"content": "a"}, finish_reason="abort")


def test_what_cannot_change_the_tokens_is_dropped_and_noted():
    sent = upstream(
        dropped := Dropped(),
        contents=[user({"text": "hello", "partMetadata": {"a": 1}})],
        tools=[{"googleSearch": {}}, {"url_context": {}}],
        toolConfig={"functionCallingConfig": {"mode": "AUTO"}},
        safetySettings=[{"threshold": "OFF"}],
        generationConfig={"responseLogprobs": True},
        nextMonth=1,
    )
    assert sent == {"messages": HELLO}
    assert dropped.names == [
        "contents[].parts[].partMetadata",
        "generationConfig.responseLogprobs",
        "nextMonth",
        "safetySettings",
        "tools[].googleSearch",
        "tools[].urlContext",
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"cachedContent": "c"}, "`cachedContent`"),
        ({"contents": None}, "`contents` must be a list"),
        ({"contents": [{"role": "narrator"}]}, "`narrator` at `contents[0]`"),
        ({"contents": [user({"text": 1})]}, "`contents[0].parts[0].text` must be a string"),
        ({"contents": [user({"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}})]}, "`audio/wav`"),
        ({"contents": [user({"fileData": {"mimeType": "image/png", "fileUri": "file:///a"}})]}, "stored file"),
        ({"contents": [user({"functionCall": {"name": "f"}})]}, "with the role model"),
        ({"contents": [model({"functionResponse": {"name": "f"}})]}, "with the role user"),
        ({"contents": [model({"executableCode": {"code": "1"}})]}, "`contents[0].parts[0].executableCode`"),
        ({"generationConfig": {"responseMimeType": "text/x.enum"}}, "`text/x.enum`"),
        ({"toolConfig": {"functionCallingConfig": {"mode": "SOME"}}}, "`SOME`"),
    ],
)
def test_what_would_make_the_record_untrue_is_refused_by_name(fields, named):
    with pytest.raises(RollyardError, match=re.escape(named)):
        upstream(**fields)


def test_tokens_are_counted_of_a_whole_request_too():
    whole = {"model": "models/other", "contents": [user({"text": "hello"})]}
    assert GEMINI.to_upstream({"model": "m", "generateContentRequest": whole}, Dropped()) == upstream(model="m")


@pytest.mark.parametrize(
    ("path", "fields", "counts"),
    [
        ("/v1beta/models/org/a:b:generateContent", {"model": "org/a:b", "stream": False}, False),
        ("/v1/models/m:streamGenerateContent", {"model": "m", "stream": True}, False),
        ("/v1alpha/models/m:countTokens", {"model": "m"}, True),
    ],
)
def test_routes(path, fields, counts):
    assert routes.find_route(path) == routes.Route(GEMINI, fields, counts)
