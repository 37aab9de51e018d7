"""Chat completions. Engines speak it, so only streaming is ours and unknown fields pass through."""

from collections.abc import Iterator

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.system_messages import with_leading_joined
from rollyard.dialects.wire import (
    OVERFLOW_CODE,
    code_and_message,
    data_events,
    expect,
    pick,
    without,
    without_half_pairs,
)
from rollyard.schemas.base import JsonObject

_EVERY_CHUNK = ("id", "created", "model", "system_fingerprint", "service_tier")


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    given = expect(request.get("messages"), list, "messages")
    messages = with_leading_joined(given)
    for joined in given[1 : 1 + len(given) - len(messages)]:
        dropped.all_but(joined, "messages[]", ("role", "content"))
    return unstreamed(request) | {"messages": [without_half_pairs(message) for message in messages]}


def unstreamed(request: JsonObject) -> JsonObject:
    upstream = request.copy()
    upstream.pop("stream", None)
    if options := upstream.pop("stream_options", None):
        expect(options, dict, "stream_options")
    return upstream


def from_upstream(request: JsonObject, reply: JsonObject) -> JsonObject:
    for choice in reply["choices"]:
        if not isinstance(choice.get("message"), dict):
            raise ValueError("a choice has no message")
        if not all(isinstance(call, dict) for call in choice["message"].get("tool_calls") or ()):
            raise ValueError("a tool call is not an object")
    choices = [choice | {"message": without_half_pairs(choice["message"])} for choice in reply["choices"]]
    return reply | {"choices": choices}


def to_events(request: JsonObject, reply: JsonObject) -> bytes:
    choices = [piece for index, choice in enumerate(reply["choices"]) for piece in _pieces(index, choice)]
    return chunk_events(request, reply, "chat.completion.chunk", choices)


def chunk_events(request: JsonObject, reply: JsonObject, kind: str, choices: list[JsonObject]) -> bytes:
    head = pick(reply, _EVERY_CHUNK) | {"object": kind}
    chunks = [head | {"choices": [choice]} for choice in choices]
    chunks[0] = without(reply, "usage") | chunks[0]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": reply.get("usage")})
    return data_events(chunks)


def _pieces(index: int, choice: JsonObject) -> Iterator[JsonObject]:
    """OpenAI's SDK keeps unknown fields only from a choice's first chunk, and counts logprobs there twice."""
    message = choice["message"]
    piece = {"index": index, "finish_reason": None}
    yield without(choice, "message", "logprobs") | piece | {"delta": {"role": "assistant"}}
    yield piece | {"delta": without(message, "role", "tool_calls"), "logprobs": choice.get("logprobs")}
    for position, call in enumerate(message.get("tool_calls") or ()):
        yield piece | {"delta": {"tool_calls": [call | {"index": position}]}}
    yield piece | {"delta": {}, "finish_reason": choice.get("finish_reason")}


def reply_message(reply: JsonObject, choice: int) -> JsonObject:
    message: JsonObject = reply["choices"][choice]["message"]
    return message


def error(status: int, code: str, message: str) -> JsonObject:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def overflow(prompt_tokens: int, context_length: int) -> JsonObject:
    message = (
        f"This model's maximum context length is {context_length} tokens. "
        f"However, your messages resulted in {prompt_tokens} tokens."
    )
    return error(400, OVERFLOW_CODE, message)


def keep_alive(request: JsonObject) -> bytes:
    return b": keep-alive\n\n"


def error_events(request: JsonObject, status: int, body: JsonObject) -> bytes:
    return data_events([error(status, *code_and_message(body))])
