"""What dialects share: checking fields, and framing server-sent events."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError

# What a pure translation raises on JSON of a shape that it did not expect.
MISSHAPEN = (KeyError, IndexError, TypeError, ValueError, AttributeError)
# The request was at fault. Any other error is the model server's.
REFUSAL_STATUSES = (400, 413, 422)
OVERFLOW_CODE = "context_length_exceeded"
# Less than a request may nest, since the agent sends them back inside one.
_ARGUMENTS_DEPTH = 90
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def was_aborted(choice: JsonObject) -> bool:
    return choice.get("finish_reason") in ("abort", "server_interrupted", "error")


def matched_stop(choice: JsonObject) -> str | None:
    """The stop string that ended a reply, if the engine says: by vLLM's name, or by SGLang's."""
    matched = choice.get("stop_reason") or choice.get("matched_stop")
    return matched if isinstance(matched, str) else None


def as_object(arguments: str) -> JsonObject | None:
    """A tool call's arguments, if the model wrote them as an object."""
    with suppress(ValueError):
        if isinstance(parsed := jsontext.loads_untrusted(arguments or "{}", _ARGUMENTS_DEPTH), dict):
            return parsed
    return None


def without_half_pairs(message: Any) -> Any:
    """A chat message with no half of a surrogate pair in the arguments of its tool calls.

    They are JSON inside a string, which parsing the message did not reach, and which engines and agents parse.
    """
    if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [_call_without_half_pairs(call) for call in calls]}
    return message


def _call_without_half_pairs(call: Any) -> Any:
    try:
        arguments = call["function"]["arguments"]
    except (KeyError, TypeError):
        return call
    if not isinstance(arguments, str) or "\\u" not in arguments:
        return call
    return call | {"function": call["function"] | {"arguments": jsontext.replace_half_pairs(arguments)}}


def code_and_message(body: JsonObject) -> tuple[str, str]:
    """Of an error from an engine or from us. OpenAI's have them under `error`, and SGLang's at the top."""
    error = body.get("error", body)
    if not isinstance(error, dict):
        error = {"message": error}
    code, message = error.get("code"), error.get("message")
    return (
        code if isinstance(code, str) else "upstream_error",
        message if isinstance(message, str) else jsontext.dumps(body).decode(),
    )


def refusal(feature: str, advice: str = "leave it out") -> RollyardError:
    return RollyardError(f"the gateway does not support {feature}: {advice}")


def expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise RollyardError(f"`{where}` must be {_KINDS[kind]}")
    return value


def text_at(source: JsonObject, name: str, where: str) -> str:
    text: str = expect(source.get(name), str, f"{where}.{name}")
    return text


def objects(value: Any, where: str) -> list[tuple[str, JsonObject]]:
    """Each object of a list, after its place in the request."""
    found = []
    for position, item in enumerate(expect(value, list, where)):
        place = f"{where}[{position}]"
        found.append((place, expect(item, dict, place)))
    return found


def pick(source: JsonObject, names: Iterable[str]) -> JsonObject:
    return {name: source[name] for name in names if source.get(name) is not None}


def without_nulls(source: JsonObject) -> JsonObject:
    return {name: value for name, value in source.items() if value is not None}


def without(source: JsonObject, *names: str) -> JsonObject:
    return {name: value for name, value in source.items() if name not in names}


def data_events(chunks: Iterable[JsonObject]) -> bytes:
    return b"".join(b"data: %b\n\n" % jsontext.dumps(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


def named_events(events: Iterable[JsonObject]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), jsontext.dumps(event)) for event in events)
