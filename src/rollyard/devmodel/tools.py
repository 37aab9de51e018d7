"""Tool calls as text, in the `<tool_call>` convention of Hermes and Qwen."""

import json
import re
import uuid
from typing import Any

from rollyard.devmodel.engine import Json

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_OFFER = """You can call these tools:
<tools>
{}
</tools>
To call one, write its name and arguments as JSON between <tool_call> and </tool_call>."""


def write_call(name: str, arguments: Any) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def read_calls(text: str) -> tuple[str | None, list[Json]]:
    """A reply's content and tool calls. If any call is malformed, the whole reply is content."""
    calls = []
    for body in _CALL.findall(text):
        try:
            call = json.loads(body)
        except ValueError:
            return text, []
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return text, []
        function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
        calls.append({"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function", "function": function})
    if not calls:
        return text, []
    before_calls = text.partition("<tool_call>")[0]
    return before_calls or None, calls


def as_plain_chat(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Tools, calls and results written into the messages' text, for a chat template that knows nothing of tools."""
    plain = []
    for message in messages:
        role = message["role"]
        text = message["content"]
        if role == "tool":
            role = "user"
            text = f"<tool_response>\n{text}\n</tool_response>"
        calls = [call["function"] for call in message.get("tool_calls", [])]
        text += "\n".join(write_call(call["name"], call["arguments"]) for call in calls)
        plain.append({"role": role, "content": text})
    if tools:
        offer = _OFFER.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{offer}"
        else:
            plain.insert(0, {"role": "system", "content": offer})
    return plain
