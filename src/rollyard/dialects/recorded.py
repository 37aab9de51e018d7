"""A recorded call's request in chat format. Messages that stored calls share are translated once, for all of them.

A history is cut where each turn of the assistant begins, since no item changes a message on the other side of that.
What comes before the first cut is its opening, which can add to the system message and the tools.
"""

from bisect import bisect_left
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rollyard.common.deltas import Run
from rollyard.dialects import DIALECTS
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.messages_request import deferred_tools
from rollyard.dialects.wire import MISSHAPEN
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import packed
from rollyard.schemas.deferred import peek
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall

_HISTORY_FIELDS = {"chat": "messages", "messages": "messages", "responses": "input", "gemini": "contents"}


class _Translator(NamedTuple):
    dialect: str
    deferred_tools: list[JsonObject]
    """The only part of a request, beside its history, that messages are made from."""

    def messages(self, items: list[Any]) -> list[Any]:
        request = {_HISTORY_FIELDS[self.dialect]: items, "tools": self.deferred_tools}
        messages: list[Any] = DIALECTS[self.dialect].to_upstream(request, Dropped())["messages"]
        return messages

    def is_assistants(self, item: Any) -> bool:
        try:
            return _ends_with_assistant(self.messages([item]))
        except (RollyardError, *MISSHAPEN):
            return False  # It may make sense only after the items before it.


class _Cut(NamedTuple):
    items_before: int
    messages_before: int


class _History(NamedTuple):
    translator: _Translator
    opening: list[Any]
    """Its items, untranslated."""
    messages: list[Any]
    """Those after the opening."""
    cuts: list[_Cut]


_histories: WeakKeyDictionary[Run, _History] = WeakKeyDictionary()


def chat_request(call: ModelCall) -> JsonObject:
    """As its dialect's `to_upstream` gives it, and with the same errors. Its messages are not to be changed."""
    to_upstream = DIALECTS[call.dialect].to_upstream
    step = packed(call, "request")
    name = _HISTORY_FIELDS.get(call.dialect)
    if step and name and (run := step.runs.get(("request", name))) and run.form == "items":
        rest = step.field("request", leaving_null=run)
        translator = _Translator(call.dialect, deferred_tools(rest) if call.dialect == "messages" else [])
        history = _histories[run] = _history(translator, run)
        # A prefill sets other fields of the request too.
        if not _ends_with_assistant(history.messages):
            request = to_upstream(rest | {name: history.opening}, Dropped())
            return request | {"messages": request["messages"] + history.messages}
    return to_upstream(peek(call, "request"), Dropped())


def _history(translator: _Translator, run: Run) -> _History:
    opening, messages, cuts = _translated_start(translator, run)
    start = cuts[-1].items_before if cuts else 0
    since_cut: list[Any] = []
    for position, item in enumerate(run.items(start), start):
        if since_cut and translator.is_assistants(item):
            translated = translator.messages(since_cut)
            # In the Responses API, one turn of the assistant is several items.
            if not _ends_with_assistant(translated):
                if cuts:
                    messages += translated
                else:
                    opening = since_cut
                cuts.append(_Cut(position, len(messages)))
                since_cut = []
        since_cut.append(item)
    if not cuts:
        return _History(translator, since_cut, [], [])
    return _History(translator, opening, messages + translator.messages(since_cut), cuts)


def _translated_start(translator: _Translator, run: Run) -> tuple[list[Any], list[Any], list[_Cut]]:
    """The opening, messages and cuts of an earlier history, up to the last cut that this run shares with it."""
    shared = len(run.pieces)
    candidate: Run | None = run
    while candidate:
        history = _histories.get(candidate)
        if history and history.translator == translator:
            cuts = history.cuts[: bisect_left(history.cuts, shared, key=lambda cut: cut.items_before)]
            return history.opening, history.messages[: cuts[-1].messages_before] if cuts else [], cuts
        shared = min(shared, candidate.shared)
        candidate = candidate.base
    return [], [], []


def _ends_with_assistant(messages: list[Any]) -> bool:
    match messages:
        case [*_, {"role": "assistant"}]:
            return True
    return False
