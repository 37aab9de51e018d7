"""Gemini's contents as chat messages."""

import base64
import json
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.gemini_json import known_fields, repeated, standard_base64
from rollyard.dialects.turns import ToolCall, Turn, as_arguments, content
from rollyard.dialects.wire import expect, refusal, text_at
from rollyard.schemas.base import JsonObject

_USER_ROLES = (None, "", "user", "function", "tool")
_PART_KINDS = ("text", "inlineData", "fileData", "functionCall", "functionResponse")
_PART_FIELDS = (*_PART_KINDS, "thought", "thoughtSignature")
_OUR_SIGNATURE = b"reasoning:"

_Parts = list[tuple[str, JsonObject]]


def system_messages(instruction: Any, dropped: Dropped) -> list[JsonObject]:
    if not instruction:
        return []
    _, parts = _role_and_parts(instruction, "systemInstruction", dropped)
    return [{"role": "system", "content": content(_shown(parts, dropped))}]


def chat_messages(contents: Any, dropped: Dropped) -> list[JsonObject]:
    messages: list[JsonObject] = []
    # The Python SDK keeps each chunk of a streamed reply as a content of its own.
    turn: Turn | None = None
    unanswered: list[ToolCall] = []
    for where, given in repeated(contents, "contents"):
        role, parts = _role_and_parts(given, where, dropped)
        if role == "model":
            turn = turn or Turn()
            _add_to_turn(turn, parts, dropped)
            continue
        if role not in _USER_ROLES:
            raise refusal(f"the role `{role}` at `{where}`", "use user or model")
        if turn:
            messages.append(turn.message())
            unanswered = list(turn.calls)
            turn = None
        messages += _user_messages(parts, unanswered, dropped)
    if turn:
        messages.append(turn.message())
    return messages


def signature_of(reasoning: str) -> str:
    """A `thoughtSignature` that holds the reasoning itself."""
    return base64.b64encode(_OUR_SIGNATURE + reasoning.encode()).decode()


def _reasoning_in(signature: str) -> str:
    """Empty for a signature of Google's, or one that the agent made up."""
    with suppress(ValueError):
        decoded = base64.b64decode(standard_base64(signature))
        if decoded.startswith(_OUR_SIGNATURE):
            return decoded.removeprefix(_OUR_SIGNATURE).decode()
    return ""


def _role_and_parts(given: Any, where: str, dropped: Dropped) -> tuple[Any, _Parts]:
    fields = known_fields(given, where, ("role", "parts"), dropped)
    parts = []
    for at, each in repeated(fields.get("parts") or [], f"{where}.parts"):
        part = known_fields(each, at, _PART_FIELDS, dropped)
        if all(part.get(kind) is None for kind in _PART_KINDS):
            # To go on without a part of another kind would be to answer another conversation than the agent's.
            others = tuple(name for name in part if name not in _PART_FIELDS)
            _refuse_any(part, others, at, "send text, images, function calls and their responses")
        parts.append((at, part))
    return fields.get("role"), parts


def _refuse_any(part: JsonObject, kinds: tuple[str, ...], where: str, advice: str) -> None:
    for kind in kinds:
        if part.get(kind):
            raise refusal(f"`{where}.{kind}`", advice)


def _add_to_turn(turn: Turn, parts: _Parts, dropped: Dropped) -> None:
    for at, part in parts:
        _refuse_any(part, ("inlineData", "fileData", "functionResponse"), at, "send it with the role user")
        if part.get("thoughtSignature"):
            turn.reasoning += _reasoning_in(text_at(part, "thoughtSignature", at))
        if part.get("text") and part.get("thought"):
            turn.reasoning += text_at(part, "text", at)
        elif part.get("text"):
            turn.text += text_at(part, "text", at)
        if part.get("functionCall"):
            turn.calls.append(_call(part["functionCall"], f"{at}.functionCall", len(turn.calls), dropped))


def _call(given: Any, where: str, position: int, dropped: Dropped) -> ToolCall:
    call = known_fields(given, where, ("id", "name", "args"), dropped)
    name = text_at(call, "name", where)
    call_id = text_at(call, "id", where) if call.get("id") else _missing_id(name, position)
    return ToolCall(call_id, name, as_arguments(expect(call.get("args") or {}, dict, f"{where}.args")))


def _missing_id(name: str, position: int) -> str:
    """The same in every request. It depends on the name because some templates look a result's name up by its id."""
    return "call_" + blake2b(f"{position} {name}".encode(), digest_size=8).hexdigest()


def _user_messages(parts: _Parts, unanswered: list[ToolCall], dropped: Dropped) -> list[JsonObject]:
    """Tool results come first, since in chat they must follow their calls directly."""
    messages = [
        _tool_message(part["functionResponse"], f"{at}.functionResponse", unanswered, dropped)
        for at, part in parts
        if part.get("functionResponse")
    ]
    shown = _shown(parts, dropped)
    if shown or not messages:
        messages.append({"role": "user", "content": content(shown)})
    return messages


def _tool_message(given: Any, where: str, unanswered: list[ToolCall], dropped: Dropped) -> JsonObject:
    result = known_fields(given, where, ("id", "name", "response", "parts"), dropped)
    _, media = _role_and_parts({"parts": result.get("parts")}, where, dropped)
    text = {"type": "text", "text": _result_text(result.get("response", {}))}
    call_id = _take_call(unanswered, result, where)
    return {"role": "tool", "tool_call_id": call_id, "content": content([text, *_shown(media, dropped)])}


def _take_call(unanswered: list[ToolCall], result: JsonObject, where: str) -> str:
    """The id of the call that a result answers: the one with its id, or else the first with its name."""
    name = text_at(result, "name", where)
    by_id = [call for call in unanswered if call.id == result.get("id")]
    by_name = [call for call in unanswered if call.name == name]
    if call := next(iter(by_id + by_name), None):
        unanswered.remove(call)
        return call.id
    return text_at(result, "id", where) if result.get("id") else _missing_id(name, 0)


def _result_text(response: Any) -> str:
    """The API takes only an object, and names `output` as the place for what the function gave."""
    if isinstance(response, dict) and list(response) == ["output"]:
        response = response["output"]
    return response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)


def _shown(parts: _Parts, dropped: Dropped) -> list[JsonObject]:
    """The text and images among them, as parts of a chat message."""
    shown: list[JsonObject] = []
    for at, part in parts:
        _refuse_any(part, ("functionCall",), at, "send it with the role model")
        if part.get("text"):
            shown.append({"type": "text", "text": text_at(part, "text", at)})
        for kind in ("inlineData", "fileData"):
            if part.get(kind):
                url = _image_url(part[kind], f"{at}.{kind}", dropped)
                shown.append({"type": "image_url", "image_url": {"url": url}})
    return shown


def _image_url(given: Any, where: str, dropped: Dropped) -> str:
    media = known_fields(given, where, ("mimeType", "data", "fileUri"), dropped)
    kind = text_at(media, "mimeType", where)
    if not kind.startswith("image/"):
        raise refusal(f"the `{kind}` data at `{where}`", "send text or an image")
    if not media.get("fileUri"):
        return f"data:{kind};base64,{standard_base64(text_at(media, 'data', where))}"
    url = text_at(media, "fileUri", where)
    if not url.startswith(("http://", "https://")):
        raise refusal(f"the stored file at `{where}`", "send it as `inlineData`")
    return url
