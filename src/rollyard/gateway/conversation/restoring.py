"""Putting sampled turns back. Pure.

Agents do not send back what was sampled: they drop reasoning, write tool arguments anew, and trim white space.
So messages are compared by a digest of their meaning, which none of that changes. A turn whose arguments the agent
has tidied is known by the id of its first tool call.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

from rollyard.common import jsontext
from rollyard.dialects.system_messages import is_remark
from rollyard.dialects.tidying import is_tidied
from rollyard.gateway.conversation.past import PastCall
from rollyard.schemas.base import JsonObject

_DIGEST_BYTES = 8


class Conversation(NamedTuple):
    messages: list[JsonObject]
    """With each turn of ours as it was sampled."""
    history: str
    opening: str
    """The digest of its messages up to the user's first question."""
    setup: str
    """The digest of its tools, and of the chat template's options."""
    previous: PastCall | None = None
    """The latest call that it holds unchanged, with all that came before."""
    first_new: int = 0
    """The position after that call's reply."""
    has_moved_turn: bool = False
    """After that it holds a turn of ours, which no longer follows what it was sampled after."""


def restore(request: JsonObject, past: Iterable[PastCall]) -> Conversation:
    messages = list(request["messages"])
    by_meaning: defaultdict[str, list[PastCall]] = defaultdict(list)
    by_call_id: defaultdict[str | None, list[PastCall]] = defaultdict(list)
    for call in past:
        by_meaning[call.meaning].append(call)
        if call.stop:
            by_meaning[call.meaning_with_stop].append(call)
        if ids := _call_ids(call.reply):
            by_call_id[ids[0]].append(call)

    # A prefilled reply is the agent's to word.
    prefill = len(messages) - 1 if request.get("continue_final_message") else None
    history, opening = blake2b(digest_size=_DIGEST_BYTES), ""
    in_opening = True
    turns: list[tuple[int, str, list[PastCall]]] = []
    for position, message in enumerate(messages):
        meaning = meaning_of(message)
        if meaning not in by_meaning and (ids := _call_ids(message)):
            originals = (call for call in reversed(by_call_id[ids[0]]) if is_tidied(message, call.reply or {}))
            meaning = next((call.meaning for call in originals), meaning)
        if message.get("role") == "assistant" and meaning in by_meaning and position != prefill:
            turns.append((position, history.hexdigest(), by_meaning[meaning]))
        history.update(meaning.encode())
        if in_opening and message.get("role") == "user":
            opening = history.hexdigest()
            # Codex starts each conversation with the same remark, so a sub-agent's differs only in what follows.
            in_opening = is_remark(message.get("content") or "")
        elif opening:
            in_opening = False

    setup = digest([request.get(name) or None for name in ("tools", "chat_template_kwargs", "reasoning_effort")])
    conversation = Conversation(messages, history.hexdigest(), opening, setup)
    # From the end, since a turn can only be of a call that came before the one which answered it. Otherwise a worked
    # example would change on the day that the policy happened to say the same.
    answered_by = None
    for position, before, alike in reversed(turns):
        earlier = [call for call in alike if answered_by is None or call.id < answered_by.id]
        in_place = [call for call in earlier if call.history == before]
        if not earlier:
            continue
        call = _likeliest(messages[position], in_place or earlier)
        messages[position] = _as_sampled(messages[position], call)
        if in_place:
            answered_by = call
        if conversation.previous is None:
            if in_place:
                conversation = conversation._replace(previous=call, first_new=position + 1)
            else:
                conversation = conversation._replace(has_moved_turn=True)
    return conversation


def digest(value: Any) -> str:
    return blake2b(jsontext.dumps(value), digest_size=_DIGEST_BYTES).hexdigest()


def meaning_of(message: JsonObject) -> str:
    parts = _parts(message.get("content"))
    if message.get("role") != "assistant":
        return digest([message.get("role"), parts, message.get("name"), message.get("tool_call_id")])
    text = "".join(part if isinstance(part, str) else digest(part) for part in parts)
    # An engine with no reasoning parser leaves the reasoning in the text.
    answer = text.rpartition("</think>")[2].strip()
    functions = [call.get("function") or {} for call in message.get("tool_calls") or ()]
    return digest([answer, [[function.get("name"), _arguments(function.get("arguments"))] for function in functions]])


def with_stop(reply: JsonObject, stop: str) -> JsonObject:
    return reply | {"content": (reply["content"] or "") + stop}


def _parts(content: Any) -> list[Any]:
    """Text as strings, and without the marks for prompt caches, which agents move from call to call."""
    if not isinstance(content, list):
        return [content] if content else []
    return [part.get("text") if part.get("type") == "text" else part.get(part.get("type"), part) for part in content]


def _arguments(arguments: Any) -> str:
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        # JavaScript writes 1.0 as 1.
        return json.dumps(json.loads(text or "{}", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return str(arguments).strip()


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _call_ids(message: JsonObject | None) -> list[str | None]:
    return [call.get("id") for call in (message or {}).get("tool_calls") or ()]


def _likeliest(message: JsonObject, calls: list[PastCall]) -> PastCall:
    """Of replies that mean the same, the one with these tool-call ids or this reasoning, or else the latest."""
    if len(calls) == 1:
        return calls[0]
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    ids = _call_ids(message)
    for call in reversed(calls):
        reply = call.reply or {}
        if (ids and _call_ids(reply) == ids) or (reasoning and reply.get("reasoning") == reasoning):
            return call
    return calls[-1]


def _as_sampled(message: JsonObject, call: PastCall) -> JsonObject:
    """It keeps the agent's ids for its tool calls, which the tools' results name."""
    sampled = dict(call.reply or message)
    if call.stop and call.meaning != meaning_of(message) == call.meaning_with_stop:
        # Agents that stop at a closing tag put it back.
        sampled = with_stop(sampled, call.stop)
    if "name" in message:
        sampled["name"] = message["name"]
    if "tool_calls" in sampled:
        pairs = zip(sampled["tool_calls"], _call_ids(message), strict=True)
        sampled["tool_calls"] = [tool_call | {"id": id_ or tool_call["id"]} for tool_call, id_ in pairs]
    return sampled
