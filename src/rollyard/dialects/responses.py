"""A chat reply as an OpenAI Responses reply, whole or streamed."""

from collections.abc import Iterator

from rollyard.dialects import chat
from rollyard.dialects.responses_request import chat_messages
from rollyard.dialects.responses_tools import call_item, callable_tools
from rollyard.dialects.turns import Turn, Usage, new_id
from rollyard.dialects.wire import OVERFLOW_CODE, code_and_message, named_events, pick
from rollyard.schemas.base import JsonObject

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_TOOL_DEFAULTS: JsonObject = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_EMPTY_ITEMS: dict[str, JsonObject] = {
    "reasoning": {"content": []},
    "message": {"content": []},
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
}


def from_upstream(request: JsonObject, reply: JsonObject) -> JsonObject:
    choice = reply["choices"][0]
    usage = Usage.of(reply)
    reason = _INCOMPLETE.get(choice.get("finish_reason"))
    status = "incomplete" if reason else "completed"
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": reply.get("created") or 0,
        "model": reply.get("model") or request.get("model"),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": [item | {"status": status} for item in _output(request, choice)],
        "usage": {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        },
        **_TOOL_DEFAULTS,
        **pick(request, (*_TOOL_DEFAULTS, *_ECHOED)),
    }


def _output(request: JsonObject, choice: JsonObject) -> Iterator[JsonObject]:
    turn = Turn.sampled(choice)
    if turn.reasoning:
        thought = {"type": "reasoning_text", "text": turn.reasoning}
        yield {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": [thought]}
    parts: list[JsonObject] = []
    if turn.text or not (turn.calls or turn.refusal):
        logprobs = [_logprob(entry) for entry in (choice.get("logprobs") or {}).get("content") or ()]
        parts.append({"type": "output_text", "text": turn.text, "annotations": [], "logprobs": logprobs})
    if turn.refusal:
        parts.append({"type": "refusal", "refusal": turn.refusal})
    if parts:
        yield {"type": "message", "id": new_id("msg"), "role": "assistant", "content": parts}
    if turn.calls:
        tools = callable_tools(request)
        yield from (call_item(call, tools) for call in turn.calls)


def _logprob(entry: JsonObject) -> JsonObject:
    return _token(entry) | {"top_logprobs": [_token(other) for other in entry.get("top_logprobs") or ()]}


def _token(entry: JsonObject) -> JsonObject:
    token = entry["token"]
    return {"token": token, "logprob": entry["logprob"], "bytes": entry.get("bytes") or list(token.encode())}


def to_events(request: JsonObject, reply: JsonObject) -> bytes:
    started: JsonObject = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events = [_event("created", response=started), _event("in_progress", response=started)]
    for index, item in enumerate(reply["output"]):
        events += (event | {"output_index": index} for event in _item_events(item))
    events.append(_event(reply["status"], response=reply))
    return _numbered(events)


def _numbered(events: list[JsonObject]) -> bytes:
    return named_events(event | {"sequence_number": number} for number, event in enumerate(events))


def _item_events(item: JsonObject) -> Iterator[JsonObject]:
    empty = _EMPTY_ITEMS.get(item["type"], {})
    yield _event("output_item.added", item=item | empty | {"status": "in_progress"})
    if item["type"] == "function_call":
        yield _event("function_call_arguments.delta", item_id=item["id"], delta=item["arguments"])
        yield _event("function_call_arguments.done", item_id=item["id"], **pick(item, ("name", "arguments")))
    elif item["type"] == "custom_tool_call":
        yield _event("custom_tool_call_input.delta", item_id=item["id"], delta=item["input"])
        yield _event("custom_tool_call_input.done", item_id=item["id"], input=item["input"])
    for index, part in enumerate(item.get("content", ())):
        place = {"item_id": item["id"], "content_index": index}
        field = "refusal" if part["type"] == "refusal" else "text"
        logprobs = pick(part, ["logprobs"])
        yield _event("content_part.added", **place, part=part | {field: ""} | {name: [] for name in logprobs})
        yield _event(f"{part['type']}.delta", **place, **logprobs, delta=part[field])
        yield _event(f"{part['type']}.done", **place, **logprobs, **{field: part[field]})
        yield _event("content_part.done", **place, part=part)
    yield _event("output_item.done", item=item)


def _event(kind: str, **fields: object) -> JsonObject:
    return {"type": f"response.{kind}", **fields}


def reply_message(reply: JsonObject, choice: int) -> JsonObject:
    return chat_messages(reply["output"])[choice]


def keep_alive(request: JsonObject) -> bytes:
    """Codex, known by its `client_metadata`, counts only events. OpenAI's SDK takes none before the reply begins."""
    if "client_metadata" in request:
        return named_events([{"type": "keepalive"}])
    return chat.keep_alive(request)


def error_events(request: JsonObject, status: int, body: JsonObject) -> bytes:
    """OpenAI's SDK raises at the first event, and Codex reads the second."""
    code, message = code_and_message(body)
    raised = {"type": "error", "code": code, "message": message, "param": None} | chat.error(status, code, message)
    if status < 500 and status != 429 and code != OVERFLOW_CODE:
        code = "invalid_prompt"  # Codex tries again at any code that it does not know.
    response = {"id": new_id("resp"), "object": "response", "status": "failed", "output": []}
    return _numbered([raised, _event("failed", response=response | {"error": {"code": code, "message": message}})])
