"""Reading tool calls from text, in the `<tool_call>` convention of Hermes and Qwen."""

import json
import re
import uuid

from rollyard.devmodel.engine import Json

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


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
