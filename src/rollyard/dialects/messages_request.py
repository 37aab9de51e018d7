"""An Anthropic Messages request as a chat request."""

import re
from collections.abc import Iterator
from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.system_messages import with_one_system_message
from rollyard.dialects.turns import (
    SAMPLING,
    ToolCall,
    Turn,
    as_arguments,
    content,
    function_choice,
    function_tool,
    tools_as_text,
)
from rollyard.dialects.wire import expect, objects, pick, refusal, text_at, without_nulls
from rollyard.schemas.base import JsonObject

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
    "output_format",
)
_WITHOUT_EFFECT = ("metadata", "cache_control", "service_tier", "speed", "inference_geo")
_TOOL_FIELDS = (
    "type",
    "name",
    "description",
    "input_schema",
    "strict",
    "defer_loading",
    "cache_control",
    "eager_input_streaming",
)
# The agent runs these itself, so it could do nothing without them. Only Anthropic's models know their arguments.
_BUILT_IN = ("bash_", "text_editor_", "computer_", "memory_")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKS = {"enabled": True, "adaptive": True, "disabled": False}
# Claude Code starts its system prompt with this. It is meant for Anthropic's servers, and varies between calls.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    dropped.all_but(request, "", _TRANSLATED + _WITHOUT_EFFECT)
    messages = with_one_system_message(list(_Conversation(request, dropped).messages()))
    output = dropped.all_but(request.get("output_config") or {}, "output_config", ("format", "effort"))
    upstream = pick(request, ("model", "max_tokens", *SAMPLING)) | {
        "messages": messages,
        "stop": request.get("stop_sequences") or None,
        "reasoning_effort": output.get("effort"),
        "response_format": _format(output.get("format") or request.get("output_format"), dropped),
        **_tools(request, dropped),
        **_thinking(request, dropped),
    }
    if messages and messages[-1]["role"] == "assistant":
        upstream |= {"continue_final_message": True, "add_generation_prompt": False}
    return without_nulls(upstream)


def deferred_tools(request: JsonObject) -> list[JsonObject]:
    """The model learns of each where the conversation refers to it."""
    return [tool for _, tool in objects(request.get("tools") or [], "tools") if tool.get("defer_loading")]


class _Conversation:
    def __init__(self, request: JsonObject, dropped: Dropped) -> None:
        self._request = request
        self._dropped = dropped

    def messages(self) -> Iterator[JsonObject]:
        if system := self._system():
            yield {"role": "system", "content": system}
        for where, message in objects(self._request.get("messages"), "messages"):
            role = self._dropped.all_but(message, where, ("role", "content")).get("role")
            given = message.get("content")
            at = f"{where}.content"
            if role == "assistant":
                yield assistant_message(given, at, self._dropped)
            elif role == "user":
                yield from self._user_messages(given, at)
            elif role == "system":
                yield {"role": role, "content": self._content(given or [], at)}
            else:
                raise refusal(f"the role `{role}` at `{where}`", "use user, assistant or system")

    def _system(self) -> str | list[JsonObject]:
        parts = []
        for part in self._parts(_blocks(self._request.get("system") or [], "system")):
            if part["type"] != "text":
                parts.append(part)
            elif text := _BILLING_LINE.sub("", part["text"]):
                parts.append(_text(text))
        return content(parts)

    def _user_messages(self, given: Any, where: str) -> Iterator[JsonObject]:
        """Tool results come first, since in chat they must follow their calls directly."""
        blocks = _blocks(given, where)
        results = [self._result(block, at) for at, block in blocks if block.get("type") == "tool_result"]
        parts = self._parts([(at, block) for at, block in blocks if block.get("type") != "tool_result"])
        yield from results
        if parts or not results:
            yield {"role": "user", "content": content(parts)}

    def _result(self, block: JsonObject, where: str) -> JsonObject:
        result = self._content(block.get("content") or "", f"{where}.content")
        if block.get("is_error"):
            result = f"Error: {result}" if isinstance(result, str) else [_text("Error:"), *result]
        return {"role": "tool", "tool_call_id": text_at(block, "tool_use_id", where), "content": result}

    def _content(self, given: Any, where: str) -> str | list[JsonObject]:
        return content(self._parts(_blocks(given, where)))

    def _parts(self, blocks: list[tuple[str, JsonObject]]) -> list[JsonObject]:
        parts = []
        for at, block in blocks:
            match block:
                case {"type": "text"}:
                    parts.append(_text(text_at(block, "text", at)))
                case {"type": "image"}:
                    parts.append(_image(self._dropped.all_but(block, at, ("type", "source", "cache_control")), at))
                case {"type": "tool_reference", "tool_name": name} | {"type": "tool_addition", "tool": {"name": name}}:
                    parts.append(_text(tools_as_text([self._deferred_tool(name)])))
                case {"type": "tool_addition", "tool": {"definition": definition}}:
                    parts.append(_text(tools_as_text([_function(definition)])))
                case {"type": "tool_removal", "tool": {"name": name}}:
                    parts.append(_text(f"You can no longer call the tool {name}."))
                case _:
                    self._dropped.unless_content(block, at, "block", "send text or an image")
        return parts

    def _deferred_tool(self, name: str) -> JsonObject:
        """Only the name of any other tool, since the list of tools has the rest."""
        found = (tool for tool in deferred_tools(self._request) if tool.get("name") == name)
        return _function(next(found, {"name": name}))


def assistant_message(given: Any, where: str, dropped: Dropped) -> JsonObject:
    turn = Turn()
    for at, block in _blocks(given, where):
        match block.get("type"):
            case "text":
                turn.text += text_at(block, "text", at)
            case "thinking":
                turn.reasoning += text_at(block, "thinking", at)
            case "tool_use":
                arguments = as_arguments(expect(block.get("input"), dict, f"{at}.input"))
                turn.calls.append(ToolCall(text_at(block, "id", at), text_at(block, "name", at), arguments))
            case "redacted_thinking":
                dropped.note(f"{at}.redacted_thinking")
            case _:
                dropped.unless_content(block, at, "block", "an assistant may send text, thinking or tool_use")
    return turn.message()


def _blocks(given: Any, where: str) -> list[tuple[str, JsonObject]]:
    return objects([_text(given)] if isinstance(given, str) else given, where)


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _image(block: JsonObject, where: str) -> JsonObject:
    at = f"{where}.source"
    source = expect(block.get("source"), dict, at)
    match source.get("type"):
        case "url":
            url = text_at(source, "url", at)
        case "base64":
            url = f"data:{text_at(source, 'media_type', at)};base64,{text_at(source, 'data', at)}"
        case kind:
            raise refusal(f"the `{kind}` image source at `{at}`", "use base64 or url")
    return {"type": "image_url", "image_url": {"url": url}}


def _function(tool: JsonObject) -> JsonObject:
    return function_tool(tool | {"parameters": tool.get("input_schema")})


def _tools(request: JsonObject, dropped: Dropped) -> JsonObject:
    declared = objects(request.get("tools") or [], "tools")
    # The hosted search is dropped, so the model could never find what is deferred to it.
    lists_deferred = any(str(tool.get("type")).startswith("tool_search_tool") for _, tool in declared)
    tools, hosted = [], []
    for where, tool in declared:
        kind = tool.get("type") or "custom"
        if kind == "custom":
            text_at(dropped.all_but(tool, where, _TOOL_FIELDS), "name", where)
            expect(tool.get("input_schema"), dict, f"{where}.input_schema")
            if lists_deferred or not tool.get("defer_loading"):
                tools.append(_function(tool))
        elif kind.startswith(_BUILT_IN):
            raise refusal(f"the `{kind}` tool at `{where}`", "use a tool with an `input_schema`")
        else:
            dropped.note(f"{where}.{kind}")
            hosted.append(tool.get("name"))

    given = request.get("tool_choice") or {}
    dropped.all_but(given, "tool_choice", ("type", "name", "disable_parallel_tool_use"))
    choice = _tool_choice(given, hosted, dropped)
    if not tools and (hosted or choice in (None, "auto", "none")):
        return {}  # Engines refuse tool settings that come without tools.
    parallel = False if given.get("disable_parallel_tool_use") else None
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _tool_choice(given: JsonObject, hosted: list[Any], dropped: Dropped) -> JsonObject | str | None:
    if not given:
        return None
    kind = text_at(given, "type", "tool_choice")
    if kind == "tool" and given.get("name") not in hosted:
        return function_choice(text_at(given, "name", "tool_choice"))
    if kind not in _TOOL_CHOICES:
        dropped.note("tool_choice")
    return _TOOL_CHOICES.get(kind)


def _thinking(request: JsonObject, dropped: Dropped) -> JsonObject:
    thinking = dropped.all_but(request.get("thinking") or {}, "thinking", ("type", "budget_tokens", "display"))
    if not thinking:
        return {}
    if (kind := text_at(thinking, "type", "thinking")) not in _THINKS:
        dropped.note("thinking")
        return {}
    options = expect(request.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    return {
        "chat_template_kwargs": {"enable_thinking": _THINKS[kind]} | options,
        "thinking_token_budget": thinking.get("budget_tokens"),
    }


def _format(given: Any, dropped: Dropped) -> JsonObject | None:
    if given is None:
        return None
    if (kind := dropped.all_but(given, "output_config.format", ("type", "schema")).get("type")) != "json_schema":
        raise refusal(f"an `output_config.format` of type `{kind}`", "use json_schema")
    schema = expect(given.get("schema"), dict, "output_config.format.schema")
    return {"type": kind, "json_schema": {"name": "output", "schema": schema, "strict": True}}
