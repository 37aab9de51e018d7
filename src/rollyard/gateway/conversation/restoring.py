"""Putting sampled turns back. Pure.

Agents do not send back what was sampled: they drop reasoning, write tool arguments anew, and trim white space.
So messages are compared by a digest of their meaning, which none of that changes. A turn whose arguments the agent
has tidied is known by the id of its first tool call.
"""

import json
from hashlib import blake2b
from typing import Any, NamedTuple

from rollyard.common import jsontext
from rollyard.common.prefixes import Fingerprint
from rollyard.dialects.system_messages import is_remark
from rollyard.dialects.tidying import is_tidied
from rollyard.gateway.conversation.past import Past, PastCall, Scan, call_ids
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


_NO_MESSAGES = Scan(Fingerprint.of(b""), 0, blake2b(digest_size=_DIGEST_BYTES), "", True, [])


def restore(request: JsonObject, past: Past) -> Conversation:
    messages = list(request["messages"])
    scan = past.scan = _scan(messages, past)
    # A prefilled reply is the agent's to word.
    prefill = len(messages) - 1 if request.get("continue_final_message") else None
    previous, first_new, has_moved_turn = None, 0, False
    # From the end, since a turn can only be of a call that came before the one which answered it. Otherwise a worked
    # example would change on the day that the policy happened to say the same.
    answered_by = None
    for position, before, meaning in reversed(scan.turns):
        earlier, in_place = [], []
        for call in past.by_meaning.get(meaning, ()):
            if answered_by is None or call.id < answered_by.id:
                earlier.append(call)
                if call.history == before:
                    in_place.append(call)
        if not earlier or position == prefill:
            continue
        call = _likeliest(messages[position], in_place or earlier)
        messages[position] = _as_sampled(messages[position], call)
        if in_place:
            answered_by = call
        if previous is None:
            if in_place:
                previous, first_new = call, position + 1
            else:
                has_moved_turn = True
    setup = digest([request.get(name) or None for name in ("tools", "chat_template_kwargs", "reasoning_effort")])
    return Conversation(messages, scan.history.hexdigest(), scan.opening, setup, previous, first_new, has_moved_turn)


def _scan(messages: list[JsonObject], past: Past) -> Scan:
    text = jsontext.dumps(messages)
    start = past.scan if past.scan and past.scan.fingerprint.starts_items(text) else _NO_MESSAGES
    history, turns = start.history.copy(), start.turns.copy()
    opening, in_opening = start.opening, start.in_opening
    for position, message in enumerate(messages[start.length :], start.length):
        meaning = _meaning_before_tidying(message, past)
        if message.get("role") == "assistant":
            turns.append((position, history.hexdigest(), meaning))
        history.update(meaning.encode())
        if in_opening and message.get("role") == "user":
            opening = history.hexdigest()
            # Codex starts each conversation with the same remark, so a sub-agent's differs only in what follows.
            in_opening = is_remark(message.get("content") or "")
        elif opening:
            in_opening = False
    return Scan(Fingerprint.of_items(text), len(messages), history, opening, in_opening, turns)


def _meaning_before_tidying(message: JsonObject, past: Past) -> str:
    """Only calls with its id have a say. A tidied turn may read just as another call's reply, even a later one's."""
    meaning, ids = meaning_of(message), call_ids(message)
    with_its_id = past.by_call_id.get(ids[0], []) if ids else []
    if any(call.meaning == meaning for call in reversed(with_its_id)):
        return meaning
    return next((call.meaning for call in reversed(with_its_id) if is_tidied(message, call.reply or {})), meaning)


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


def _likeliest(message: JsonObject, calls: list[PastCall]) -> PastCall:
    """Of replies that mean the same, the one with these tool-call ids or this reasoning, or else the latest."""
    if len(calls) == 1:
        return calls[0]
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    ids = call_ids(message)
    for call in reversed(calls):
        reply = call.reply or {}
        if (ids and call_ids(reply) == ids) or (reasoning and reply.get("reasoning") == reasoning):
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
        pairs = zip(sampled["tool_calls"], call_ids(message), strict=True)
        sampled["tool_calls"] = [tool_call | {"id": id_ or tool_call["id"]} for tool_call, id_ in pairs]
    return sampled
