"""The pieces of chat completions that the translated dialects build and read."""

import json
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.dialects.wire import as_object, pick, was_aborted, without_half_pairs
from rollyard.schemas.base import JsonObject

# Chat's own names, which an SDK sends as arguments or through `extra_body`.
SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "chat_template_kwargs",
)
# In some APIs a tool's input must be an object, and a model may write anything. This key carries what it wrote.
RAW_ARGUMENTS = "_raw_arguments"


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass
class Turn:
    """What the assistant said in one message."""

    reasoning: str = ""
    text: str = ""
    refusal: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def sampled(cls, choice: JsonObject) -> "Turn":
        if was_aborted(choice):
            raise ValueError(f"the engine gave up, with finish_reason {choice['finish_reason']!r}")
        message = without_half_pairs(choice["message"])
        return cls(
            message.get("reasoning") or message.get("reasoning_content") or "",
            message.get("content") or "",
            message.get("refusal") or "",
            [
                ToolCall(call.get("id") or new_id("call"), call["function"]["name"], call["function"]["arguments"])
                for call in message.get("tool_calls") or ()
            ],
        )

    def message(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": self.text or (None if self.calls else "")}
        if self.reasoning:
            # Engines differ in which name they hand to the chat template.
            message["reasoning"] = message["reasoning_content"] = self.reasoning
        if self.refusal:
            message["refusal"] = self.refusal
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
            message = without_half_pairs(message)
        return message


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int

    @classmethod
    def of(cls, reply: JsonObject) -> "Usage":
        usage = reply.get("usage") or {}
        return cls(
            usage.get("prompt_tokens") or 0,
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            usage.get("completion_tokens") or 0,
            (usage.get("completion_tokens_details") or usage).get("reasoning_tokens") or 0,
        )


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def content(parts: list[JsonObject]) -> str | list[JsonObject]:
    """One text is a plain string, so that both ways of writing it make the same prompt."""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


def function_tool(tool: JsonObject) -> JsonObject:
    return {"type": "function", "function": pick(tool, ("name", "description", "parameters", "strict"))}


def tools_as_text(tools: list[JsonObject]) -> str:
    """For tools that arrive during a conversation. Adding them to its list would change the start of the prompt."""
    if not tools:
        return "No tools were found."
    return "\n".join(["You can now call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])


def as_input(arguments: str) -> JsonObject:
    parsed = as_object(arguments)
    return {RAW_ARGUMENTS: arguments} if parsed is None else parsed


def as_arguments(given: JsonObject) -> str:
    """The reverse of `as_input`."""
    if len(given) == 1 and isinstance(raw := given.get(RAW_ARGUMENTS), str):
        return raw
    return json.dumps(given, ensure_ascii=False)  # Spaced as a chat template's `tojson` is.


def function_choice(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}
