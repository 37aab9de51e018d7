"""Many chat templates take one system message, and only as the first. Agents send several, and anywhere."""

import re
from typing import Any

from rollyard.schemas.base import JsonObject

# Agents put their own remarks between tags, such as <system-reminder> or <subagent_notification>.
_TAGGED = re.compile(r"\s*<([\w-]+)>.*</\1>\s*", re.DOTALL)


def with_one_system_message(messages: list[JsonObject]) -> list[JsonObject]:
    """Each later one is added to the tool result or user's message before it.

    As a message of the user's it would begin a new question, at which templates drop the reasoning of earlier turns.
    For that reason an agent's remark that follows a tool result is added to it too.
    """
    result: list[JsonObject] = []
    for message in with_leading_joined(messages):
        if result and result[-1]["role"] == "tool" and message["role"] == "user" and is_remark(message["content"]):
            result[-1] = _with_more(result[-1], message["content"])
        elif message["role"] != "system" or not result:
            result.append(message)
        elif not message["content"]:
            continue
        elif result[-1]["role"] == "assistant":
            result.append({"role": "user", "content": _as_reminder(message["content"])})
        else:
            result[-1] = _with_more(result[-1], _as_reminder(message["content"]))
    return result


def with_leading_joined(messages: list[Any]) -> list[Any]:
    """The system messages at the start become one. The messages may be of any shape."""
    count = 0
    while count < len(messages) and _is_system(messages[count]):
        count += 1
    if count < 2:
        return messages
    first = messages[0] | {"role": "system"}
    for message in messages[1:count]:
        first = _with_more(first, message["content"])
    return [first, *messages[count:]]


def _with_more(message: JsonObject, more: str | list[JsonObject]) -> JsonObject:
    parts = _parts(message["content"]) + _parts(more)
    if all(part["type"] == "text" for part in parts):
        return message | {"content": "\n\n".join(part["text"] for part in parts)}
    return message | {"content": parts}


def _is_system(message: Any) -> bool:
    match message:
        case {"role": "system" | "developer", "content": str() | list()}:
            return True
    return False


def _as_reminder(content: str | list[JsonObject]) -> str | list[JsonObject]:
    """The tags tell the model that these are not the tool's words, or the user's."""
    parts = _parts(content)
    if any(part["type"] != "text" for part in parts):
        return parts
    text = "\n\n".join(part["text"] for part in parts)
    return text if is_remark(text) else f"<system-reminder>\n{text}\n</system-reminder>"


def is_remark(content: str | list[JsonObject]) -> bool:
    """Whether it is all the agent's own words."""
    return bool(content) and all(_TAGGED.fullmatch(part.get("text", "")) for part in _parts(content))


def _parts(content: str | list[JsonObject]) -> list[JsonObject]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
