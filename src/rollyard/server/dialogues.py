"""An attempt's conversations for reading: each turn once, and each tool result tied to its call. Pure.

An export needs every context whole, so it begins a conversation wherever the agent drops a message. Here those are
joined again.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.dialects.tidying import is_tidied
from rollyard.exports.conversations import Conversation, as_text, gist, to_conversations
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import Rollout
from rollyard.schemas.transcript import Dialogue, ToolCallPlace, Turn

# Of the dialogues that end with the same reply, only the latest are compared with a new conversation.
_CANDIDATES = 16


class Prompt(NamedTuple):
    """The turns that one call was given."""

    dialogue: int
    context: list[int]
    """Shared by the calls that only added to each other's. This call's part is the first `length`."""
    length: int


class _Change(NamedTuple):
    """How a context became the start of the next one."""

    sources: list[int | None]
    """For each message of the new context, the turn that it repeats. None for one that the agent inserted."""
    dropped: list[int]


@dataclass
class _Thread:
    number: int
    dialogue: Dialogue
    context: list[int] = field(default_factory=list)
    """The turns of its last call, the reply included."""


def to_dialogues(rollout: Rollout) -> tuple[list[Dialogue], dict[int, Prompt]]:
    """The dialogues, and the prompt of each step that replied in one."""
    step_of = {id(step): index for index, step in enumerate(rollout.steps)}
    dialogues: list[Dialogue] = []
    prompts = {}
    by_last_reply: defaultdict[str, list[_Thread]] = defaultdict(list)
    for conversation in to_conversations(rollout, with_auxiliary=True)[0]:
        steps = [step_of.get(id(call)) for _, call in conversation.messages]
        first_reply, first_step = next((place, step) for place, step in enumerate(steps) if step is not None)
        history = _up_to_last_reply([chat for chat, _ in conversation.messages[:first_reply]])
        candidates = by_last_reply[gist(history[-1])] if history else []
        if found := _continued(candidates[-_CANDIDATES:], conversation, history, first_step):
            thread, change = found
            candidates[-_CANDIDATES:] = [other for other in candidates[-_CANDIDATES:] if other is not thread]
        else:
            dialogues.append(Dialogue(tools=conversation.tools, auxiliary=conversation.auxiliary, turns=[]))
            thread, change = _Thread(len(dialogues) - 1, dialogues[-1]), _Change([], [])

        turns = thread.dialogue.turns
        thread.context = []
        for place, ((chat, _), step) in enumerate(zip(conversation.messages, steps, strict=True)):
            is_history = place < len(change.sources)
            number = change.sources[place] if is_history else None
            if number is None:
                number = len(turns)
                dropped = change.dropped if place == first_reply else []
                turns.append(Turn(message=chat, step=step, dropped=dropped, inserted=is_history))
            if step is not None:
                prompts[step] = Prompt(thread.number, thread.context, place)
            thread.context.append(number)
        by_last_reply[gist(turns[-1].message)].append(thread)
    for dialogue in dialogues:
        _tie_results_to_calls(dialogue.turns)
    return dialogues, prompts


def _up_to_last_reply(prompt: list[JsonObject]) -> list[JsonObject]:
    end = max((place + 1 for place, chat in enumerate(prompt) if chat["role"] == "assistant"), default=0)
    return prompt[:end]


def _continued(
    threads: list[_Thread], conversation: Conversation, history: list[JsonObject], first_step: int
) -> tuple[_Thread, _Change] | None:
    """The thread that the conversation goes on with: the one that takes the least change, and of those the latest."""
    matches = []
    for thread in reversed(threads):
        dialogue = thread.dialogue
        last_step = dialogue.turns[-1].step
        has_ended = last_step is not None and last_step < first_step
        same_agent = (dialogue.tools, dialogue.auxiliary) == (conversation.tools, conversation.auxiliary)
        if has_ended and same_agent and (change := _change(thread, history)):
            matches.append((thread, change))
    return min(matches, key=lambda match: (match[1].sources.count(None), len(match[1].dropped)), default=None)


def _change(thread: _Thread, history: list[JsonObject]) -> _Change | None:
    """None if `history` is not the thread's context with some messages dropped or replaced."""
    context = thread.context
    before = [thread.dialogue.turns[number].message for number in context]
    tail = _same_start(before[::-1], history[::-1])
    if tail == 0:
        return None
    head = _same_start(before[:-tail], history[:-tail])
    middle = history[head:-tail]

    unmatched: defaultdict[str, deque[int]] = defaultdict(deque)
    for number, chat in zip(context[head:-tail], before[head:-tail], strict=True):
        unmatched[_spelling(chat)].append(number)
    repeated = [same.popleft() if (same := unmatched[_spelling(chat)]) else None for chat in middle]
    inserted_roles = {chat["role"] for chat, number in zip(middle, repeated, strict=True) if number is None}
    # Other instructions or other replies are another agent's.
    if inserted_roles & {"system", "developer", "assistant"}:
        return None
    if inserted_roles and tail == 1 and _may_match_by_chance(history):
        return None
    dropped = sorted(number for numbers in unmatched.values() for number in numbers)
    return _Change([*context[:head], *repeated, *context[-tail:]], dropped)


def _may_match_by_chance(history: list[JsonObject]) -> bool:
    """Whether it has only one reply, of plain text such as "OK"."""
    replies = [chat for chat in history if chat["role"] == "assistant"]
    return len(replies) == 1 and "tool_calls" not in replies[0]


def _same_start(earlier: list[JsonObject], later: list[JsonObject]) -> int:
    """How many messages both begin with."""
    for count, (ours, theirs) in enumerate(zip(earlier, later, strict=False)):
        if ours is not theirs and _said(ours) != _said(theirs) and not is_tidied(theirs, ours):
            return count
    return min(len(earlier), len(later))


def _said(chat: JsonObject) -> JsonObject:
    """Most agents send a reply back without its reasoning."""
    return {name: value for name, value in chat.items() if name != "reasoning_content"}


def _spelling(chat: JsonObject) -> str:
    return as_text(_said(chat))


def _tie_results_to_calls(turns: list[Turn]) -> None:
    """An id means its latest use. Calls of one turn with the same id, or with none, are answered in order."""
    unanswered: dict[str, deque[ToolCallPlace]] = {}
    for number, turn in enumerate(turns):
        calls: defaultdict[str, deque[ToolCallPlace]] = defaultdict(deque)
        for place, call in enumerate(turn.message.get("tool_calls", [])):
            calls[call["id"]].append(ToolCallPlace(turn=number, call=place))
        unanswered.update(calls)
        is_result = turn.message["role"] == "tool" and not turn.inserted
        if is_result and (waiting := unanswered.get(turn.message.get("tool_call_id", ""))):
            turn.answers = waiting.popleft()
