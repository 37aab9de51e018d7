"""Whether a prompt goes on with an earlier call's sequence, and if not, why. Pure."""

from array import array
from typing import NamedTuple

from rollyard.gateway.conversation.past import Past, PastCall, checksums
from rollyard.gateway.conversation.restoring import Conversation
from rollyard.schemas.records import BreakCause


class Link(NamedTuple):
    continues: PastCall | None = None
    break_cause: BreakCause | None = None
    covered: int = 0
    """How many of the prompt's first tokens the engine has read in earlier calls."""

    def for_another_choice(self) -> "Link":
        """Only one choice of a call can go on with a sequence."""
        return Link(None, "resampled", self.covered)


class _Kept(NamedTuple):
    """What a new prompt begins with, of an earlier call's tokens."""

    prompt: bool
    first_tokens: bool
    all: bool


def link(prompt: "array[int]", conversation: Conversation, past: Past, extends: PastCall | None) -> Link:
    """The rule for going on is that of `to_sequences`: a prompt begins with all the tokens of a sequence.

    `extends` is the call whose tokens the prompt was made from, if it was.
    """
    longest = past.longest
    if not longest:
        return Link()
    if extends is longest or checksums(prompt, [longest.length]).get(longest.length) == longest.checksums[-1]:
        return Link(longest, None, longest.length - 1)

    # Only a call whose prompt this one begins with can have more of its tokens kept.
    starts = checksums(prompt, past.by_prompt).items()
    calls = [call for length, checksum in starts for call in past.by_prompt[length].get(checksum, ())]
    calls.sort(key=lambda call: call.id)
    found = checksums(prompt, (length for call in calls for length in call.checked_lengths))
    kept: dict[str, _Kept] = {}
    covered = 0
    for call in calls:
        pairs = zip(call.checked_lengths, call.checksums, strict=True)
        kept[call.id] = _Kept(*(found.get(length) == checksum for length, checksum in pairs))
        # The engine never read the last token that it sampled.
        covered = max(covered, (call.length if kept[call.id].all else call.prompt_length) - 1)

    ends = [call for call in calls if kept[call.id].all and call.id not in past.continued]
    if ends:
        return Link(max(ends, key=lambda call: call.length), None, covered)
    if any(call.prompt_length == len(prompt) for call in calls):
        return Link(None, "resampled", covered)
    previous = conversation.previous
    if previous is None or conversation.has_moved_turn or previous.id in past.continued:
        trainable = [call for call in past.calls.values() if call.length]
        return Link(None, _change_of_messages(conversation, trainable), covered)
    of_previous = kept.get(previous.id, _Kept(False, False, False))
    return Link(None, _change_of_rendering(conversation, previous, of_previous), covered)


def _change_of_messages(conversation: Conversation, calls: list[PastCall]) -> BreakCause:
    """For a conversation that does not only add to the end of a sequence."""
    history, opening = conversation.history, conversation.opening
    for call in reversed(calls):
        if call.history == history:
            return "resampled" if call.setup == conversation.setup else "tools_changed"
    has_our_turn = conversation.previous or conversation.has_moved_turn
    if has_our_turn or opening in [call.opening for call in calls]:
        return "history_edited"
    return "new_conversation"


def _change_of_rendering(conversation: Conversation, previous: PastCall, kept: _Kept) -> BreakCause | None:
    """For one that only adds to `previous`. None if that call cannot be trained on, which leaves nothing to compare."""
    if previous.setup != conversation.setup:
        return "tools_changed"
    if not previous.length:
        return None
    if not previous.reply:
        return "retokenized"
    has_reasoning = "reasoning" in previous.reply or "</think>" in (previous.reply["content"] or "")
    if not kept.prompt or (has_reasoning and not kept.first_tokens):
        return "reasoning_dropped"
    return "retokenized"
