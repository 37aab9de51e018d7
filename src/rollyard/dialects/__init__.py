"""The APIs that agents speak, as pure translations to and from chat completions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rollyard.dialects import (
    chat,
    completions,
    gemini,
    gemini_request,
    messages,
    messages_request,
    responses,
    responses_request,
)
from rollyard.dialects.dropped import Dropped
from rollyard.schemas.base import JsonObject


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    path: re.Pattern[str]
    """Where its calls are posted. Its groups `model` and `stream`, if it has them, set those fields of the request."""
    to_upstream: Callable[[JsonObject, Dropped], JsonObject]
    """The agent's request, left as it is, to an unstreamed one for the engine. It notes what it leaves out."""
    from_upstream: Callable[[JsonObject, JsonObject], JsonObject]
    """The agent's request and the engine's reply, to the reply that is recorded."""
    to_events: Callable[[JsonObject, JsonObject], bytes]
    """The agent's request and the recorded reply, to server-sent events that may follow keep-alives. Deterministic."""
    keep_alive: Callable[[JsonObject], bytes]
    """The agent's request, to what a stream sends while its call waits."""
    error_events: Callable[[JsonObject, int, JsonObject], bytes]
    """The agent's request, a status and an error body in any form, to the end of a stream that has begun."""
    reply_message: Callable[[JsonObject, int], JsonObject]
    """The recorded reply and a choice's position, to the assistant's message in chat format."""
    error: Callable[[int, str, str], JsonObject]
    """A status, a code and a message, to an error body."""
    overflow: Callable[[int, int], JsonObject]
    """The lengths of a prompt and of the context, to the body of the 400 on which agents compact their history."""
    streams_overflow: bool = False
    """A streamed call gets that error as `error_events`, with status 200."""
    restates_errors: bool = False
    """An engine's error reaches the agent in this dialect's form, and not as the engine wrote it."""
    count_path: re.Pattern[str] | None = None
    token_count: Callable[[int], JsonObject] | None = None
    """A prompt's length, to the reply at `count_path`."""


_CHAT = Dialect(
    name="chat",
    path=re.compile("/v1/chat/completions"),
    to_upstream=chat.to_upstream,
    from_upstream=chat.from_upstream,
    to_events=chat.to_events,
    keep_alive=chat.keep_alive,
    error_events=chat.error_events,
    reply_message=chat.reply_message,
    error=chat.error,
    overflow=chat.overflow,
)
_COMPLETIONS = replace(
    _CHAT,
    name="completions",
    path=re.compile("/v1/completions"),
    to_upstream=completions.to_upstream,
    from_upstream=completions.from_upstream,
    to_events=completions.to_events,
    reply_message=completions.reply_message,
)
_RESPONSES = Dialect(
    name="responses",
    path=re.compile("/v1/responses"),
    to_upstream=responses_request.to_upstream,
    from_upstream=responses.from_upstream,
    to_events=responses.to_events,
    keep_alive=responses.keep_alive,
    error_events=responses.error_events,
    reply_message=responses.reply_message,
    error=chat.error,
    overflow=chat.overflow,
    streams_overflow=True,
)
_MESSAGES = Dialect(
    name="messages",
    path=re.compile("/v1/messages"),
    to_upstream=messages_request.to_upstream,
    from_upstream=messages.from_upstream,
    to_events=messages.to_events,
    keep_alive=messages.keep_alive,
    error_events=messages.error_events,
    reply_message=messages.reply_message,
    error=messages.error,
    overflow=messages.overflow,
    count_path=re.compile("/v1/messages/count_tokens"),
    token_count=messages.token_count,
)
_GEMINI_MODEL = "/v1(?:alpha|beta)?/models/(?P<model>.+)"
_GEMINI = Dialect(
    name="gemini",
    path=re.compile(f"{_GEMINI_MODEL}:(?:generateContent|(?P<stream>streamGenerateContent))"),
    to_upstream=gemini_request.to_upstream,
    from_upstream=gemini.from_upstream,
    to_events=gemini.to_events,
    keep_alive=gemini.keep_alive,
    error_events=gemini.error_events,
    reply_message=gemini.reply_message,
    error=gemini.error,
    overflow=gemini.overflow,
    restates_errors=True,
    count_path=re.compile(f"{_GEMINI_MODEL}:countTokens"),
    token_count=gemini.token_count,
)
DIALECTS = {dialect.name: dialect for dialect in (_CHAT, _COMPLETIONS, _RESPONSES, _MESSAGES, _GEMINI)}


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


def model_list(names: list[str]) -> JsonObject:
    cards = [model_card(name) for name in names]
    return {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
