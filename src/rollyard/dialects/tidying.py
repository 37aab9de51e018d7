"""Some agents send a tool call back as their tool read it, and not as the model wrote it. Claude Code does."""

import re
from typing import Any

from rollyard.dialects.wire import as_object
from rollyard.schemas.base import JsonObject

_CHANGE_OF_FOLDER = re.compile(r"\Acd \S+ && ")


def is_tidied(sent: JsonObject, sampled: JsonObject) -> bool:
    """Whether two chat messages have the same text and calls, with the same ids, apart from such tidying."""
    calls, originals = sent.get("tool_calls") or [], sampled.get("tool_calls") or []
    if not calls or len(calls) != len(originals) or _text(sent) != _text(sampled):
        return False
    return all(map(_is_same_call, calls, originals))


def _text(message: JsonObject) -> Any:
    content = message.get("content") or ""
    return content.strip() if isinstance(content, str) else content


def _is_same_call(sent: JsonObject, sampled: JsonObject) -> bool:
    """The agent may have added arguments, such as those with defaults."""
    if (sent.get("id"), sent["function"]["name"]) != (sampled.get("id"), sampled["function"]["name"]):
        return False
    given, written = _arguments(sent), _arguments(sampled)
    if given is None or written is None:
        return bool(sent["function"] == sampled["function"])
    return all(name in given and _is_same_value(given[name], value) for name, value in written.items())


def _arguments(call: JsonObject) -> JsonObject | None:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        return as_object(arguments)
    return arguments if isinstance(arguments, dict) else None


def _is_same_value(given: Any, written: Any) -> bool:
    if given == written:
        return True
    if not isinstance(written, str):
        return False
    if not isinstance(given, str):
        # A number, a truth value or a list that the model wrote in quotes.
        return as_object(f'{{"value": {written}}}') == {"value": given}
    # A shell command loses its change to the folder that it is already in.
    command = _CHANGE_OF_FOLDER.sub("", written)
    return _lines(given) in (_lines(written), _lines(command))


def _lines(text: str) -> list[str]:
    """Without white space at their ends, or a second backslash before the `;` of a `find` command."""
    return [line.rstrip() for line in text.replace("\\\\;", "\\;").split("\n")]
