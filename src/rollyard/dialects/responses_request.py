"""An OpenAI Responses request as a chat request."""

from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.turns import SAMPLING, ToolCall, Turn, content, function_choice, function_tool
from rollyard.dialects.wire import expect, objects, only, pick, refusal, text_at, without, without_nulls
from rollyard.schemas.base import JsonObject

_TRANSLATED = (
    *SAMPLING,
    "model",
    "stream",
    "input",
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "include",
    "top_logprobs",
    "truncation",
)
_WITHOUT_EFFECT = (
    "metadata",
    "store",
    "user",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "it keeps no conversation, so send the whole of it in `input`"
_ROLES = {"user": "user", "system": "system", "developer": "system"}


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    for name in ("previous_response_id", "conversation"):
        if request.get(name):
            raise refusal(f"`{name}`", _STATELESS)
    only(request, "", _TRANSLATED + _WITHOUT_EFFECT)
    if request.get("truncation") not in (None, "disabled"):
        raise refusal("`truncation`", "shorten `input` yourself")

    given = request.get("input")
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else chat_messages(given)
    if instructions := request.get("instructions"):
        messages.insert(0, {"role": "system", "content": expect(instructions, str, "instructions")})
    reasoning = only(request.get("reasoning") or {}, "reasoning", ("effort", "summary", "generate_summary"))
    text = only(request.get("text") or {}, "text", ("format", "verbosity"))
    upstream = pick(request, ("model", *SAMPLING)) | {
        "messages": messages,
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": reasoning.get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _format(text.get("format")),
        **_tools(request),
        **_logprobs(request),
    }
    return without_nulls(upstream)


def chat_messages(items: Any) -> list[JsonObject]:
    """The items of one reply (reasoning, text, calls) become one message again."""
    messages: list[JsonObject | Turn] = []
    for where, item in objects(items, "input"):
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            output = _content(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": text_at(item, "call_id", where), "content": output})
        elif kind == "message" and (role := text_at(item, "role", where)) != "assistant":
            if role not in _ROLES:
                raise refusal(f"the role `{role}` at `{where}`", "use user, assistant, system or developer")
            messages.append({"role": _ROLES[role], "content": _content(item.get("content"), f"{where}.content")})
        else:
            turn = messages[-1] if messages else None
            if not isinstance(turn, Turn) or _starts_another(turn, kind):
                turn = Turn()
                messages.append(turn)
            _add(turn, kind, item, where)
    return [message.message() if isinstance(message, Turn) else message for message in messages]


def _starts_another(turn: Turn, kind: str) -> bool:
    """A reply that has spoken and called no tool can go on only with a call."""
    has_spoken = bool(turn.text or turn.refusal)
    return has_spoken and not turn.calls and kind != "function_call"


def _add(turn: Turn, kind: str, item: JsonObject, where: str) -> None:
    if kind == "function_call":
        if item.get("namespace"):
            raise refusal(f"`{where}.namespace`")
        turn.calls.append(ToolCall(*(text_at(item, name, where) for name in ("call_id", "name", "arguments"))))
    elif kind == "reasoning":
        name = "content" if item.get("content") else "summary"
        parts = objects(item.get(name) or [], f"{where}.{name}")
        if not parts and item.get("encrypted_content"):
            raise refusal(f"`{where}.encrypted_content`", "send reasoning back as it was received")
        turn.reasoning += "".join(text_at(part, "text", at) for at, part in parts)
    elif kind != "message":
        raise refusal(f"the `{kind}` item at `{where}`", "send messages, reasoning, function calls and their outputs")
    elif isinstance(item.get("content"), str):
        turn.text += item["content"]
    else:
        for at, part in objects(item.get("content"), f"{where}.content"):
            if part.get("type") == "refusal":
                turn.refusal += text_at(part, "refusal", at)
            elif part.get("type") in ("output_text", "input_text"):
                turn.text += text_at(part, "text", at)
            else:
                raise refusal(f"the assistant's `{part.get('type')}` part at `{at}`")


def _content(given: Any, where: str) -> str | list[JsonObject]:
    return given if isinstance(given, str) else content([_part(part, at) for at, part in objects(given, where)])


def _part(part: JsonObject, where: str) -> JsonObject:
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": text_at(part, "text", where)}
    if part.get("type") != "input_image":
        raise refusal(f"the `{part.get('type')}` part at `{where}`", "send text or an image")
    if part.get("file_id"):
        raise refusal(f"`{where}.file_id`", "send `image_url`")
    return {"type": "image_url", "image_url": {"url": text_at(part, "image_url", where)} | pick(part, ["detail"])}


def _tools(request: JsonObject) -> JsonObject:
    tools = []
    for where, tool in objects(request.get("tools") or [], "tools"):
        if tool.get("type") != "function":
            raise refusal(f"the `{tool.get('type')}` tool at `{where}`", "use a function tool")
        text_at(tool, "name", where)
        tools.append(function_tool(only(tool, where, ("type", "name", "description", "parameters", "strict"))))
    choice = request.get("tool_choice")
    if isinstance(choice, dict):
        if choice.get("type") != "function":
            raise refusal(f"a `tool_choice` of type `{choice.get('type')}`", "use auto, none, required or a function")
        choice = function_choice(text_at(choice, "name", "tool_choice"))
    if not tools and choice in (None, "auto", "none"):
        return {}  # Engines refuse tool settings that come without tools.
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": request.get("parallel_tool_calls")}


def _format(given: Any) -> JsonObject | None:
    if given is None or (kind := expect(given, dict, "text.format").get("type")) == "text":
        return None
    if kind == "json_schema":
        return {"type": kind, "json_schema": without(given, "type")}
    if kind == "json_object":
        return {"type": kind}
    raise refusal(f"a `text.format` of type `{kind}`", "use text, json_object or json_schema")


def _logprobs(request: JsonObject) -> JsonObject:
    include = expect(request.get("include") or [], list, "include")
    for name in include:
        # Reasoning comes back in the clear, which serves what the encrypted form is for.
        if name not in (_LOGPROBS, "reasoning.encrypted_content"):
            raise refusal(f"`{name}` in `include`")
    if _LOGPROBS in include or request.get("top_logprobs"):
        return {"logprobs": True, "top_logprobs": request.get("top_logprobs")}
    return {}
