"""A chat reply as a Gemini reply, whole or streamed."""

from rollyard.common import jsontext
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.gemini_contents import chat_messages, signature_of
from rollyard.dialects.gemini_request import shows_thoughts
from rollyard.dialects.turns import Turn, Usage, as_input, new_id
from rollyard.dialects.wire import OVERFLOW_CODE, without
from rollyard.schemas.base import JsonObject

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def from_upstream(request: JsonObject, reply: JsonObject) -> JsonObject:
    usage = Usage.of(reply)
    with_thoughts = shows_thoughts(request)
    return {
        "candidates": [_candidate(index, choice, with_thoughts) for index, choice in enumerate(reply["choices"])],
        "usageMetadata": {
            "promptTokenCount": usage.prompt,
            "cachedContentTokenCount": usage.cached,
            "candidatesTokenCount": usage.completion - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.prompt + usage.completion,
        },
        "modelVersion": reply.get("model") or request.get("model"),
        "responseId": new_id("resp"),
    }


def _candidate(index: int, choice: JsonObject, with_thoughts: bool) -> JsonObject:
    turn = Turn.sampled(choice)
    content = {"role": "model", "parts": _parts(turn, with_thoughts)}
    return {"index": index, "content": content, "finishReason": _finish_reason(choice, turn)}


def _finish_reason(choice: JsonObject, turn: Turn) -> str:
    if choice.get("finish_reason") == "length":
        return "MAX_TOKENS"
    if turn.refusal or choice.get("finish_reason") == "content_filter":
        return "SAFETY"
    return "STOP"


def _parts(turn: Turn, with_thoughts: bool) -> list[JsonObject]:
    parts: list[JsonObject] = []
    if (text := turn.text + turn.refusal) or not turn.calls:
        parts.append({"text": text})
    for call in turn.calls:
        parts.append({"functionCall": {"id": call.id, "name": call.name, "args": as_input(call.arguments)}})
    if turn.reasoning and with_thoughts:
        parts.insert(0, {"text": turn.reasoning, "thought": True})
    elif turn.reasoning:
        # An agent that asked for no thoughts takes the first part for the answer. The record still needs them.
        parts[0]["thoughtSignature"] = signature_of(turn.reasoning)
    return parts


def to_events(request: JsonObject, reply: JsonObject) -> bytes:
    """Thoughts go in a chunk of their own, as Google sends them."""
    thoughts, answers = [], []
    for candidate in reply["candidates"]:
        first, *rest = candidate["content"]["parts"]
        if first.get("thought"):
            thoughts.append({"index": candidate["index"], "content": {"role": "model", "parts": [first]}})
            answers.append(candidate | {"content": {"role": "model", "parts": rest}})
        else:
            answers.append(candidate)
    opening = _event(without(reply, "usageMetadata") | {"candidates": thoughts}) if thoughts else b""
    return opening + _event(reply | {"candidates": answers})


def _event(chunk: JsonObject) -> bytes:
    # The JavaScript SDK takes these two for ends of lines.
    line = jsontext.dumps(chunk).replace("\u2028".encode(), rb"\u2028").replace("\u2029".encode(), rb"\u2029")
    return b"data: %b\n\n" % line


def reply_message(reply: JsonObject, choice: int) -> JsonObject:
    return chat_messages(reply["candidates"][choice]["content"], Dropped())[0]


def error(status: int, code: str, message: str) -> JsonObject:
    name = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
    detail = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code, "domain": "rollyard"}
    return {"error": {"code": status, "message": message, "status": name, "details": [detail]}}


def overflow(prompt_tokens: int, context_length: int) -> JsonObject:
    message = (
        f"The input token count ({prompt_tokens}) exceeds the maximum number of tokens allowed ({context_length})."
    )
    return error(400, OVERFLOW_CODE, message)


def token_count(tokens: int) -> JsonObject:
    return {"totalTokens": tokens}


def keep_alive(request: JsonObject) -> bytes:
    """Neither SDK reads a comment, and an empty chunk would make the Python SDK's chats drop the turn."""
    return b"\n"


def error_events(request: JsonObject, status: int, body: JsonObject) -> bytes:
    """The body is in Google's form already. It goes bare: in an event, the JavaScript SDK takes it for a reply."""
    return jsontext.dumps(body) + b"\n"
