"""A chat reply as an Anthropic Messages reply, whole or streamed."""

from collections.abc import Iterator

from rollyard.common import jsontext
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.messages_request import assistant_message
from rollyard.dialects.turns import Turn, Usage, as_input, new_id
from rollyard.dialects.wire import OVERFLOW_CODE, code_and_message, matched_stop, named_events
from rollyard.schemas.base import JsonObject

# Clients expect thinking to be signed. Nothing checks this one.
_SIGNATURE = "unsigned"
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def from_upstream(request: JsonObject, reply: JsonObject) -> JsonObject:
    choice = reply["choices"][0]
    usage = Usage.of(reply)
    turn = Turn.sampled(choice)
    reason, sequence = _stop(request, choice, turn)
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": reply.get("model") or request.get("model"),
        "content": list(_blocks(turn)),
        "stop_reason": reason,
        "stop_sequence": sequence,
        "usage": {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        },
    }


def _stop(request: JsonObject, choice: JsonObject, turn: Turn) -> tuple[str, str | None]:
    if choice.get("finish_reason") == "length":
        return "max_tokens", None
    if turn.refusal or choice.get("finish_reason") == "content_filter":
        return "refusal", None
    if turn.calls:
        return "tool_use", None
    if (matched := matched_stop(choice)) and matched in (request.get("stop_sequences") or ()):
        return "stop_sequence", matched
    return "end_turn", None


def _blocks(turn: Turn) -> Iterator[JsonObject]:
    if turn.reasoning:
        yield {"type": "thinking", "thinking": turn.reasoning, "signature": _SIGNATURE}
    if (text := turn.text + turn.refusal) or not turn.calls:
        yield {"type": "text", "text": text}
    for call in turn.calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": as_input(call.arguments)}


def to_events(request: JsonObject, reply: JsonObject) -> bytes:
    stop = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
    started: JsonObject = reply | dict.fromkeys(stop) | {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
    events: list[JsonObject] = [{"type": "message_start", "message": started}]
    for index, block in enumerate(reply["content"]):
        empty, deltas = _split(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": reply["usage"]}, {"type": "message_stop"}]
    return named_events(events)


def _split(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """A block's streamed fields as they start, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": jsontext.dumps(block["input"]).decode()}]
    names = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def reply_message(reply: JsonObject, choice: int) -> JsonObject:
    return assistant_message(reply["content"], "content", Dropped())


def error(status: int, code: str, message: str) -> JsonObject:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def overflow(prompt_tokens: int, context_length: int) -> JsonObject:
    message = f"prompt is too long: {prompt_tokens} tokens > {context_length} maximum"
    return error(400, OVERFLOW_CODE, message)


def token_count(tokens: int) -> JsonObject:
    return {"input_tokens": tokens}


def keep_alive(request: JsonObject) -> bytes:
    return named_events([{"type": "ping"}])


def error_events(request: JsonObject, status: int, body: JsonObject) -> bytes:
    return named_events([error(status, *code_and_message(body))])
