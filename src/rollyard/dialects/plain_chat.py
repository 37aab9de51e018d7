"""Tools, calls and results as text, in the `<tool_call>` convention of Hermes and Qwen."""

import json
from typing import Any

from rollyard.schemas.base import JsonObject

_OFFER = """You can call these tools:
<tools>
{}
</tools>
To call one, write its name and arguments as JSON between <tool_call> and </tool_call>."""


def write_call(name: str, arguments: Any) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def as_plain_chat(messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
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
