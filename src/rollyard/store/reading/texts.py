"""The texts that a reader sees in an attempt's steps, without expanding the context that each call repeats. Pure."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollyard.common import jsontext
from rollyard.common.deltas import CompactSteps, Run

# These tables cover every dialect. What they leave out is roles, ids, settings, images, signatures and tokens.
_REQUEST_FIELDS = {"messages", "prompt", "input", "instructions", "system", "contents"}
_REQUEST_FIELDS |= {"systemInstruction", "system_instruction"}
_RESPONSE_FIELDS = {"choices", "output", "content", "candidates", "error", "message", "detail"}
_TEXT_FIELDS = {"message", "content", "parts", "text", "refusal", "reasoning", "reasoning_content", "thinking"}
_TEXT_FIELDS |= {"summary", "output", "tool_calls", "function", "name"}
_TEXT_FIELDS |= {"functionCall", "function_call", "functionResponse", "function_response"}
# A tool's arguments or its result, whose fields may have any name.
_DATA_FIELDS = {"arguments", "args", "input", "response"}
_STEP_FIELDS = ("name", "data", "observation", "action", "next_observation", "info")


def step_texts(steps: CompactSteps, overlap: int) -> Iterator[str]:
    """Where a text continues an earlier call's, it comes with at least `overlap` characters of that."""
    seen: set[bytes] = set()
    for outline, runs in steps.outlines():
        if outline["kind"] != "model_call":
            yield from data_texts([outline.get(name) for name in _STEP_FIELDS])
            continue
        for side, names in (("request", _REQUEST_FIELDS), ("response", _RESPONSE_FIELDS)):
            yield from _message_texts([value for name, value in outline[side].items() if name in names])
            for path, run in runs.items():
                # A longer path is that of a field of one choice.
                if path[0] == side and path[1] in names and (len(path) == 2 or path[-1] in _TEXT_FIELDS):
                    yield from _added_texts(run, seen, overlap)


def data_texts(data: Any) -> Iterator[str]:
    """The strings and numbers of any JSON value, and none of its keys."""
    unread = [data]
    while unread:
        value = unread.pop()
        if isinstance(value, dict):
            unread += reversed(value.values())
        elif isinstance(value, list):
            unread += reversed(value)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            yield str(value)


def _added_texts(run: Run, seen: set[bytes], overlap: int) -> Iterator[str]:
    added = run.pieces[run.shared :]
    if not added:
        return
    if run.form == "items":
        # An agent with a sliding window stores its messages again.
        for piece in added:
            if piece not in seen:
                seen.add(piece)
                yield from _message_texts(jsontext.loads_stored(piece))
    elif run.form == "text":
        # A character has up to four bytes, and a block may begin inside one.
        blocks_before = 4 * overlap // len(run.pieces[0]) + 1
        yield b"".join(run.pieces[max(run.shared - blocks_before, 0) :]).decode(errors="ignore")
    elif run.form == "strings":
        yield from run.value()


def _message_texts(messages: Any) -> Iterator[str]:
    unread = [messages]
    while unread:
        value = unread.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            unread += reversed(value)
        elif isinstance(value, dict):
            unread += [field for name, field in reversed(value.items()) if name in _TEXT_FIELDS]
            yield from data_texts([_parsed(field) for name, field in value.items() if name in _DATA_FIELDS])


def _parsed(arguments: Any) -> Any:
    """Arguments that are an object written as JSON are shown by field, without their escapes."""
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        with suppress(ValueError):
            return jsontext.loads_untrusted(arguments)
    return arguments
