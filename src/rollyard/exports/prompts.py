"""The prompts that a compact format leaves out, since a later call's begins with them. Pure."""

from collections.abc import Callable

from rollyard.common.deltas import Numbers
from rollyard.exports.conversations import Conversation
from rollyard.schemas.compact import numbers_of
from rollyard.schemas.records import ModelCall

Prompt = Numbers | list[int]


def repeated_prompts(conversation: Conversation, is_written: Callable[[ModelCall], bool]) -> set[int]:
    """The positions of those messages. `is_written` says whether the format can carry a call's token ids."""
    repeated = set()
    next_written: Prompt = []
    for position, (_, call) in reversed(list(enumerate(conversation.messages))):
        if call is None:
            continue
        prompt = numbers_of(call, "prompt_token_ids") or []
        if prompt and _begins_with(next_written, prompt):
            repeated.add(position)
        elif is_written(call):
            next_written = prompt
    return repeated


def _begins_with(prompt: Prompt, start: Prompt) -> bool:
    checked = prompt.same_start(start) if isinstance(prompt, Numbers) and isinstance(start, Numbers) else 0
    return checked is not None and list(prompt[checked : len(start)]) == list(start[checked:])
