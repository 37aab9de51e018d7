"""The APIs that agents speak, as pure translations to and from chat completions."""

from collections.abc import Callable
from dataclasses import dataclass

from rollyard.dialects import chat, completions, messages, messages_request, responses, responses_request
from rollyard.schemas.base import JsonObject


@dataclass(frozen=True)
class Dialect:
    name: str
    path: str
    to_upstream: Callable[[JsonObject], JsonObject]
    """The agent's request, left as it is, to an unstreamed one for the engine. Refuses by name what it cannot say."""
    from_upstream: Callable[[JsonObject, JsonObject], JsonObject]
    """The agent's request and the engine's reply, to the reply that is recorded."""
    to_events: Callable[[JsonObject, JsonObject], bytes]
    """The agent's request and the recorded reply, to a whole stream of server-sent events. Deterministic."""
    reply_message: Callable[[JsonObject, int], JsonObject]
    """The recorded reply and a choice's position, to the assistant's message in chat format."""
    error: Callable[[int, str, str], JsonObject]
    """A status, a code and a message, to an error body."""


DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect(
            "chat",
            "/v1/chat/completions",
            chat.to_upstream,
            chat.from_upstream,
            chat.to_events,
            chat.reply_message,
            chat.error,
        ),
        Dialect(
            "completions",
            "/v1/completions",
            completions.to_upstream,
            completions.from_upstream,
            completions.to_events,
            completions.reply_message,
            chat.error,
        ),
        Dialect(
            "responses",
            "/v1/responses",
            responses_request.to_upstream,
            responses.from_upstream,
            responses.to_events,
            responses.reply_message,
            chat.error,
        ),
        Dialect(
            "messages",
            "/v1/messages",
            messages_request.to_upstream,
            messages.from_upstream,
            messages.to_events,
            messages.reply_message,
            messages.error,
        ),
    )
}


def model_card(name: str) -> JsonObject:
    """OpenAI's fields and Anthropic's together, since both ask at the same path."""
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "rollyard",
        "type": "model",
        "created_at": "1970-01-01T00:00:00Z",
        "display_name": name,
        "lifecycle": "active",
    }


def model_list(name: str) -> JsonObject:
    return {"object": "list", "data": [model_card(name)], "has_more": False, "first_id": name, "last_id": name}
