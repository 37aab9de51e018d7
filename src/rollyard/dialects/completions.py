"""Plain text completions, which go to the engine's own route of that name."""

from rollyard.dialects import chat
from rollyard.dialects.dropped import Dropped
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    if not isinstance(request.get("prompt"), str | list):
        raise RollyardError("`prompt` must be a string or a list")
    return chat.unstreamed(request)


def from_upstream(request: JsonObject, reply: JsonObject) -> JsonObject:
    for choice in reply["choices"]:
        if not isinstance(choice.get("text"), str):
            raise ValueError("a choice has no text")
    return reply


def to_events(request: JsonObject, reply: JsonObject) -> bytes:
    return chat.chunk_events(request, reply, "text_completion", reply["choices"])


def reply_message(reply: JsonObject, choice: int) -> JsonObject:
    return {"role": "assistant", "content": reply["choices"][choice]["text"]}
