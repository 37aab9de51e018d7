"""Reading the tool calls that a model wrote as text."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollyard.common import jsontext
from rollyard.dialects.turns import ToolCall, new_id
from rollyard.dialects.wire import MISSHAPEN, as_object
from rollyard.schemas.base import JsonObject

# Reads the text between a call's tags, given the tools on offer. Raises one of UNREADABLE if it is malformed.
Syntax = Callable[[str, list[JsonObject]], list[ToolCall]]
# Python's parser reports deep nesting as a MemoryError.
UNREADABLE = (*MISSHAPEN, SyntaxError, RecursionError, MemoryError)

_NAME_THEN_JSON = re.compile(r"([\w.-]+)\s*(?:\[ARGS\]|<[^<>]+>)?\s*(\{.*\})", re.DOTALL)
_XML_FUNCTION = re.compile(r"<function=([^<>]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>(.*)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class CallFormat:
    """The tags around a model's calls, either of which may be empty, and the syntax between them."""

    opener: str
    closer: str
    syntax: Syntax

    def read(self, text: str, tools: list[JsonObject]) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls. If any call is malformed, the whole reply is text."""
        before, *blocks = text.split(self.opener) if self.opener else ["", text]
        calls = []
        for block in blocks:
            if self.closer not in block:
                return text, []
            body = block.rpartition(self.closer)[0] if self.closer else block
            try:
                found = self.syntax(body.strip(), tools)
            except UNREADABLE:
                return text, []
            if not found:
                return text, []
            calls += found
        return (before, calls) if calls else (text, [])


def new_call(name: Any, arguments: Any) -> ToolCall:
    """Raises ValueError unless an agent could be sent it."""
    call = as_object(json.dumps({"name": name, "arguments": arguments}))
    if not (call and name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and a JSON object of arguments")
    return ToolCall(new_id("call"), call["name"], json.dumps(call["arguments"], ensure_ascii=False))


def json_objects(body: str, tools: list[JsonObject]) -> list[ToolCall]:
    """`{"name": "add", "arguments": {"a": 1}}`, or a list of those. Llama says `parameters`."""
    parsed = jsontext.loads_untrusted(body)
    calls = parsed if isinstance(parsed, list) else [parsed]
    return [new_call(call["name"], call.get("arguments", call.get("parameters", {}))) for call in calls]


def name_then_json(body: str, tools: list[JsonObject]) -> list[ToolCall]:
    """`add[ARGS]{"a": 1}`"""
    name, arguments = _groups(_NAME_THEN_JSON, body)
    return [new_call(name, jsontext.loads_untrusted(arguments))]


def xml_function(body: str, tools: list[JsonObject]) -> list[ToolCall]:
    """`<function=add><parameter=a>1</parameter></function>`, with each tag on a line of its own."""
    name, inside = _groups(_XML_FUNCTION, body)
    *parameters, left_over = inside.split("</parameter>")
    if left_over.strip():
        raise ValueError("a parameter is not closed")
    arguments = {}
    for parameter in parameters:
        key, value = _groups(_XML_PARAMETER, parameter)
        # Any other white space is the value's own, such as the indentation of code.
        value = value.removeprefix("\n").removesuffix("\n")
        arguments[key] = value if _takes_text(tools, name, key) else _typed(value)
    return [new_call(name, arguments)]


def python_calls(body: str, tools: list[JsonObject]) -> list[ToolCall]:
    """`add(a=1)`, one to a line or in a list."""
    calls = []
    statements: list[Any] = ast.parse(body).body
    for statement in statements:
        nodes: list[Any] = statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]
        for node in nodes:
            if node.args:
                raise ValueError("an argument has no name")
            arguments = {given.arg: ast.literal_eval(_JsonConstants().visit(given.value)) for given in node.keywords}
            calls.append(new_call(ast.unparse(node.func), arguments))
    return calls


SYNTAXES: list[Syntax] = [json_objects, name_then_json, xml_function, python_calls]
HERMES = CallFormat("<tool_call>", "</tool_call>", json_objects)


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (found := pattern.fullmatch(text)):
        raise ValueError("the call is malformed")
    return found.groups()


def _takes_text(tools: list[JsonObject], name: str, key: str) -> bool:
    """XML quotes nothing, so only the tool's schema tells the text "1" from the number."""
    for tool in tools:
        with suppress(*MISSHAPEN):
            if tool["function"]["name"] == name:
                schema = tool["function"]["parameters"]["properties"][key]
                choices = schema.get("anyOf") or schema.get("oneOf") or [schema]
                return any("string" in choice.get("type", "") for choice in choices)
    return False


def _typed(value: str) -> Any:
    """Templates write JSON, or what Python prints. Anything else stays text, for the tool to refuse."""
    try:
        return jsontext.loads_untrusted(value)
    except ValueError:
        return _PYTHON_CONSTANTS.get(value.strip(), value)


class _JsonConstants(ast.NodeTransformer):
    """Templates write JSON's `true`, `false` and `null` in Python's calls."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))
