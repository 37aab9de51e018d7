"""Reading tool calls from text, in the `<tool_call>` convention of Hermes and Qwen."""

from rollyard.devmodel.engine import Json
from rollyard.dialects.call_syntax import HERMES
from rollyard.dialects.turns import Turn


def read_calls(text: str) -> tuple[str | None, list[Json]]:
    """A reply's content and tool calls. If any call is malformed, the whole reply is content."""
    before_calls, calls = HERMES.read(text, [])
    message = Turn(text=before_calls, calls=calls).message()
    return message["content"], message.get("tool_calls", [])
