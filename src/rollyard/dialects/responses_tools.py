"""The Responses API's kinds of tool as chat's functions, and their calls in both directions."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.turns import RAW_ARGUMENTS, ToolCall, as_arguments, as_input, function_tool, new_id
from rollyard.dialects.wire import as_object, expect, objects, pick, refusal, text_at
from rollyard.schemas.base import JsonObject

CALLS = ("function_call", "custom_tool_call", "tool_search_call")

_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_FIELDS = ("type", "name", "description", "parameters", "strict", "execution", "defer_loading")
# The agent runs these itself, so it could do nothing without them. Only OpenAI's models know their arguments.
_BUILT_IN = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_FREE_FORM = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


class Tool(NamedTuple):
    kind: str
    namespace: str | None
    name: str
    function: JsonObject
    """As the engine is told of it."""


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def read_tools(given: Any, where: str, dropped: Dropped, namespace: str | None = None) -> Iterator[Tool]:
    for at, tool in objects(given or [], where):
        kind = text_at(tool, "type", at)
        if kind == "namespace":
            yield from _read_namespace(tool, at, dropped)
        elif kind in ("function", "custom") or (kind == _SEARCH and tool.get("execution") == "client"):
            name = _SEARCH if kind == _SEARCH else text_at(tool, "name", at)
            fields = dropped.all_but(tool, at, _FIELDS) | {"name": function_name(namespace, name)}
            yield Tool(kind, namespace, name, function_tool(_free_form(fields) if kind == "custom" else fields))
        elif kind in _BUILT_IN:
            raise refusal(f"the `{kind}` tool at `{at}`", "describe it as a function tool")
        else:
            dropped.note(f"{at}.{kind}")


def _read_namespace(namespace: JsonObject, where: str, dropped: Dropped) -> list[Tool]:
    """Its description is said once, in that of its first tool."""
    tools = list(read_tools(namespace.get("tools"), f"{where}.tools", dropped, text_at(namespace, "name", where)))
    if tools and namespace.get("description"):
        first = tools[0].function["function"]
        first["description"] = _paragraphs(namespace["description"], first.get("description"))
    return tools


def _free_form(tool: JsonObject) -> JsonObject:
    """The model is shown the grammar, and is not held to it."""
    grammar = (tool.get("format") or {}).get("definition")
    description = _paragraphs(tool.get("description"), grammar and f"`input` must follow this grammar:\n{grammar}")
    return tool | {"description": description, "parameters": _FREE_FORM}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def callable_tools(request: JsonObject) -> dict[str, Tool]:
    """By the names that the model knows: the request's own, and those that its conversation has brought."""
    items = request["input"] if isinstance(request.get("input"), list) else []
    sources = [request, *(item for item in items if item.get("type") in ("additional_tools", "tool_search_output"))]
    tools = [tool for source in sources for tool in read_tools(source.get("tools"), "tools", Dropped())]
    return {function_name(tool.namespace, tool.name): tool for tool in tools}


def call_item(call: ToolCall, tools: dict[str, Tool]) -> JsonObject:
    """A call that the model made, in the shape that its tool was declared in."""
    tool = tools.get(call.name) or Tool("function", None, call.name, {})
    if tool.kind == _SEARCH:
        fields = {"execution": "client", "arguments": as_input(call.arguments)}
        return {"type": "tool_search_call", "id": new_id("tsc"), "call_id": call.id, **fields}
    names = {"call_id": call.id, "name": tool.name} | pick(tool._asdict(), ["namespace"])
    if tool.kind == "custom":
        return {"type": "custom_tool_call", "id": new_id("ctc"), **names, "input": _free_text(call.arguments)}
    return {"type": "function_call", "id": new_id("fc"), **names, "arguments": call.arguments}


def read_call(item: JsonObject, where: str) -> ToolCall:
    """The reverse of `call_item`."""
    call_id = text_at(item, "call_id", where)
    if item["type"] == "tool_search_call":
        return ToolCall(call_id, _SEARCH, as_arguments(expect(item.get("arguments"), dict, f"{where}.arguments")))
    name = function_name(item.get("namespace"), text_at(item, "name", where))
    if item["type"] == "function_call":
        return ToolCall(call_id, name, text_at(item, "arguments", where))
    text = text_at(item, "input", where)
    raw = as_object(text) if text.startswith(f'{{"{RAW_ARGUMENTS}"') else None
    return ToolCall(call_id, name, as_arguments(raw or {"input": text}))


def _free_text(arguments: str) -> str:
    """Arguments of another shape are passed on for the tool to refuse, in a form that gives them back."""
    match as_object(arguments):
        case {"input": str(text), **others} if not others:
            return text
    return json.dumps({RAW_ARGUMENTS: arguments}, ensure_ascii=False)
