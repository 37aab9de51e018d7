"""Small conversations whose renderings show what a chat template does."""

from rollyard.schemas.base import JsonObject

# Words that no template holds, so that each can be found in what it writes.
INSTRUCTION = "ProbeInstruction"
QUESTION = "ProbeQuestion"
REASONING = "ProbeReasoning"
ANSWER = "ProbeAnswer"
DESCRIPTION = "ProbeDescription"
ARGUMENT = "ProbeArgument"
RESULT = "ProbeResult"

TOOL_NAME = "probe_tool"
ARGUMENTS = {"count": 2, "text": ARGUMENT}
_PROPERTIES = {
    "count": {"type": "integer", "description": "A number"},
    "text": {"type": "string", "description": "A text"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["count", "text"]}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": DESCRIPTION, "parameters": _PARAMETERS}}]
# Mistral's templates refuse an id of any other length.
_CALL_ID = "probe0001"

SYSTEM: JsonObject = {"role": "system", "content": INSTRUCTION}
# The white space shows whether a template trims.
USER: JsonObject = {"role": "user", "content": f" {QUESTION}\n"}
TEXT_REPLY: JsonObject = {"role": "assistant", "content": ANSWER}
CALL_REPLY: JsonObject = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": ARGUMENTS}}],
}
TOOL_RESULT: JsonObject = {"role": "tool", "tool_call_id": _CALL_ID, "content": f" {RESULT}\n"}


def with_reasoning(reply: JsonObject) -> JsonObject:
    return reply | {"reasoning": REASONING, "reasoning_content": REASONING}
