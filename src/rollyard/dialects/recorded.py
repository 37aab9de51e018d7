"""A recorded call's request in chat format. Messages that stored calls share are translated once, for all of them."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rollyard.common.deltas import Run
from rollyard.dialects import DIALECTS
from rollyard.dialects.dropped import Dropped
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import packed
from rollyard.schemas.deferred import peek
from rollyard.schemas.records import ModelCall

_HISTORY_FIELDS = {"chat": "messages", "messages": "messages", "responses": "input"}


class _History(NamedTuple):
    dialect: str
    messages: list[Any]
    settled: list[tuple[int, int]]
    """For each count of items from 0: the most of them whose messages no later item changes, and how many those are."""


_histories: WeakKeyDictionary[Run, _History] = WeakKeyDictionary()


def chat_request(call: ModelCall) -> JsonObject:
    """As its dialect's `to_upstream` gives it, and with the same errors. Its messages are not to be changed."""
    to_upstream = DIALECTS[call.dialect].to_upstream
    step = packed(call, "request")
    name = _HISTORY_FIELDS.get(call.dialect)
    if step and name and (run := step.runs.get(("request", name))) and run.form == "items":
        messages = _history(call.dialect, run).messages
        # A prefill sets other fields of the request too.
        if not _ends_with_assistant(messages):
            request = to_upstream(step.field("request", leaving_null=run) | {name: []}, Dropped())
            return request | {"messages": request["messages"] + messages}
    return to_upstream(peek(call, "request"), Dropped())


def _history(dialect: str, run: Run) -> _History:
    earlier, shared = _translated_start(dialect, run)
    start, count = earlier.settled[shared]
    messages = earlier.messages[:count]
    settled = earlier.settled[: start + 1]
    # In the Responses API, one turn of the assistant is several items.
    open_items = []
    open_messages = []
    for position, item in enumerate(run.items(start), start + 1):
        open_items.append(item)
        open_messages = DIALECTS[dialect].to_upstream({_HISTORY_FIELDS[dialect]: open_items}, Dropped())["messages"]
        if _ends_with_assistant(open_messages):
            settled.append(settled[-1])
        else:
            messages += open_messages
            settled.append((position, len(messages)))
            open_items = []
            open_messages = []
    _histories[run] = _History(dialect, messages + open_messages, settled)
    return _histories[run]


def _translated_start(dialect: str, run: Run) -> tuple[_History, int]:
    """A history that is translated already, and how many of the run's first items are also its."""
    shared = len(run.pieces)
    candidate: Run | None = run
    while candidate:
        history = _histories.get(candidate)
        if history and history.dialect == dialect:
            return history, shared
        shared = min(shared, candidate.shared)
        candidate = candidate.base
    return _History(dialect, [], [(0, 0)]), 0


def _ends_with_assistant(messages: list[Any]) -> bool:
    match messages:
        case [*_, {"role": "assistant"}]:
            return True
    return False
