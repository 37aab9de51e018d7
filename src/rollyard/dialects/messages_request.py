"""An Anthropic Messages request as a chat request."""

import json
from collections.abc import Iterator
from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.turns import SAMPLING, ToolCall, Turn, content, function_choice, function_tool
from rollyard.dialects.wire import expect, objects, only, pick, refusal, text_at, without_nulls
from rollyard.schemas.base import JsonObject

# A tool's input must be an object here, and a model may write anything. This key carries what it wrote.
RAW_ARGUMENTS = "_raw_arguments"

_TRANSLATED = (
    *SAMPLING,
    "model",
    "stream",
    "messages",
    "system",
    "max_tokens",
    "stop_sequences",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
)
_WITHOUT_EFFECT = ("metadata", "cache_control", "service_tier", "speed", "inference_geo")
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKS = {"enabled": True, "adaptive": True, "disabled": False}


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    only(request, "", _TRANSLATED + _WITHOUT_EFFECT)
    messages = list(_messages(request))
    output = only(request.get("output_config") or {}, "output_config", ("format", "effort"))
    upstream = pick(request, ("model", "max_tokens", *SAMPLING)) | {
        "messages": messages,
        "stop": request.get("stop_sequences") or None,
        "reasoning_effort": output.get("effort"),
        "response_format": _format(output.get("format")),
        **_tools(request),
        **_thinking(request),
    }
    if messages and messages[-1]["role"] == "assistant":
        upstream |= {"continue_final_message": True, "add_generation_prompt": False}
    return without_nulls(upstream)


def _messages(request: JsonObject) -> Iterator[JsonObject]:
    if system := request.get("system"):
        yield {"role": "system", "content": _content(system, "system")}
    for where, message in objects(request.get("messages"), "messages"):
        role = only(message, where, ("role", "content")).get("role")
        given = message.get("content")
        at = f"{where}.content"
        if role == "assistant":
            yield assistant_message(given, at)
        elif role == "user":
            yield from _user_messages(given, at)
        elif role == "system":
            yield {"role": role, "content": _content(given, at)}
        else:
            raise refusal(f"the role `{role}` at `{where}`", "use user, assistant or system")


def assistant_message(given: Any, where: str) -> JsonObject:
    turn = Turn()
    for at, block in _blocks(given, where):
        match block.get("type"):
            case "text":
                turn.text += text_at(block, "text", at)
            case "thinking":
                turn.reasoning += text_at(block, "thinking", at)
            case "tool_use":
                arguments = _arguments(expect(block.get("input"), dict, f"{at}.input"))
                turn.calls.append(ToolCall(text_at(block, "id", at), text_at(block, "name", at), arguments))
            case kind:
                raise refusal(f"the assistant's `{kind}` block at `{at}`", "send text, thinking or tool_use")
    return turn.message()


def _arguments(given: JsonObject) -> str:
    if len(given) == 1 and isinstance(raw := given.get(RAW_ARGUMENTS), str):
        return raw
    return json.dumps(given, ensure_ascii=False)  # Spaced as a chat template's `tojson` is.


def _user_messages(given: Any, where: str) -> Iterator[JsonObject]:
    """Tool results come first, since in chat they must follow their calls directly."""
    parts = []
    blocks = _blocks(given, where)
    for at, block in blocks:
        if block.get("type") != "tool_result":
            parts.append(_part(block, at))
            continue
        result = _content(block.get("content") or "", f"{at}.content")
        if block.get("is_error"):
            result = f"Error: {result}" if isinstance(result, str) else [{"type": "text", "text": "Error:"}, *result]
        yield {"role": "tool", "tool_call_id": text_at(block, "tool_use_id", at), "content": result}
    if parts or not blocks:
        yield {"role": "user", "content": content(parts)}


def _blocks(given: Any, where: str) -> list[tuple[str, JsonObject]]:
    return objects([{"type": "text", "text": given}] if isinstance(given, str) else given, where)


def _content(given: Any, where: str) -> str | list[JsonObject]:
    return content([_part(block, at) for at, block in _blocks(given, where)])


def _part(block: JsonObject, where: str) -> JsonObject:
    if block.get("type") == "text":
        return {"type": "text", "text": text_at(block, "text", where)}
    if block.get("type") != "image":
        raise refusal(f"the `{block.get('type')}` block at `{where}`", "send text or an image")
    at = f"{where}.source"
    source = expect(only(block, where, ("type", "source", "cache_control")).get("source"), dict, at)
    match source.get("type"):
        case "url":
            url = text_at(source, "url", at)
        case "base64":
            url = f"data:{text_at(source, 'media_type', at)};base64,{text_at(source, 'data', at)}"
        case kind:
            raise refusal(f"the `{kind}` image source at `{at}`", "use base64 or url")
    return {"type": "image_url", "image_url": {"url": url}}


def _tools(request: JsonObject) -> JsonObject:
    tools = []
    for where, tool in objects(request.get("tools") or [], "tools"):
        if tool.get("type") not in (None, "custom"):
            raise refusal(f"the `{tool['type']}` tool at `{where}`", "use a tool with an `input_schema`")
        text_at(only(tool, where, _TOOL_FIELDS), "name", where)
        schema = expect(tool.get("input_schema"), dict, f"{where}.input_schema")
        tools.append(function_tool(tool | {"parameters": schema}))
    given = only(request.get("tool_choice") or {}, "tool_choice", ("type", "name", "disable_parallel_tool_use"))
    kind = text_at(given, "type", "tool_choice") if given else None
    if kind not in (None, "tool", *_TOOL_CHOICES):
        raise refusal(f"a `tool_choice` of type `{kind}`", "use auto, any, none or tool")
    if not tools and kind in (None, "auto", "none"):
        return {}  # Engines refuse tool settings that come without tools.
    choice: JsonObject | str | None = None
    if kind == "tool":
        choice = function_choice(text_at(given, "name", "tool_choice"))
    elif kind:
        choice = _TOOL_CHOICES[kind]
    parallel = False if given.get("disable_parallel_tool_use") else None
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _thinking(request: JsonObject) -> JsonObject:
    if not (thinking := only(request.get("thinking") or {}, "thinking", ("type", "budget_tokens", "display"))):
        return {}
    if (kind := text_at(thinking, "type", "thinking")) not in _THINKS:
        raise refusal(f"`thinking` of type `{kind}`", "use enabled, adaptive or disabled")
    options = expect(request.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    return {
        "chat_template_kwargs": {"enable_thinking": _THINKS[kind]} | options,
        "thinking_token_budget": thinking.get("budget_tokens"),
    }


def _format(given: Any) -> JsonObject | None:
    if given is None:
        return None
    if (kind := only(given, "output_config.format", ("type", "schema")).get("type")) != "json_schema":
        raise refusal(f"an `output_config.format` of type `{kind}`", "use json_schema")
    schema = expect(given.get("schema"), dict, "output_config.format.schema")
    return {"type": kind, "json_schema": {"name": "output", "schema": schema, "strict": True}}
