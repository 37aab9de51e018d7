"""Whether a prompt goes on with an earlier call's sequence, and if not, why. Pure."""

from array import array
from typing import NamedTuple

from rollyard.gateway.conversation.past import Past, PastCall, checksums
from rollyard.gateway.conversation.restoring import Conversation
from rollyard.schemas.records import BreakCause

# Enough of a reply to show whether a template has kept the reasoning that it began with.
_FIRST_TOKENS = 4


class Link(NamedTuple):
    continues: PastCall | None = None
    break_cause: BreakCause | None = None

    @property
    def covered(self) -> int:
        """How many of the prompt's tokens the engine had read by the end of that call: all but the last sampled."""
        return self.continues.checkpoints[-1][0] - 1 if self.continues else 0


def checkpoints(ids: "array[int]", prompt_length: int) -> list[tuple[int, int]]:
    lengths = [prompt_length, min(prompt_length + _FIRST_TOKENS, len(ids)), len(ids)]
    found = checksums(ids, lengths)
    return [(length, found[length]) for length in lengths]


def link(prompt: "array[int]", conversation: Conversation, past: Past) -> Link:
    """The rule for going on is that of `to_sequences`: a prompt begins with all the tokens of a sequence."""
    calls = [call for call in past.calls.values() if call.checkpoints]
    if not calls:
        return Link()
    found = checksums(prompt, (length for call in calls for length, _ in call.checkpoints))

    def kept(call: PastCall) -> list[bool]:
        return [found.get(length) == checksum for length, checksum in call.checkpoints]

    continued = {call.continues for call in calls}
    ends = [call for call in calls if call.id not in continued and all(kept(call))]
    if ends:
        return Link(continues=max(ends, key=lambda call: call.checkpoints[-1][0]))
    if any(call.checkpoints[0][0] == len(prompt) and kept(call)[0] for call in calls):
        return Link(break_cause="resampled")

    previous = conversation.previous
    if previous is None and not conversation.has_moved_turn:
        same = [call for call in calls if call.history == conversation.history]
        if same:
            return Link(break_cause="resampled" if same[-1].tools == conversation.tools else "tools_changed")
        if all(call.opening != conversation.opening for call in calls):
            return Link(break_cause="new_conversation")
    if previous is None or conversation.has_moved_turn or previous.id in continued:
        return Link(break_cause="history_edited")
    if previous.tools != conversation.tools:
        return Link(break_cause="tools_changed")
    if not previous.checkpoints:
        return Link()
    if not previous.reply:
        return Link(break_cause="retokenized")
    has_prompt, has_first_tokens, _ = kept(previous)
    has_reasoning = "reasoning" in previous.reply or "</think>" in (previous.reply["content"] or "")
    if not has_prompt or (has_reasoning and not has_first_tokens):
        return Link(break_cause="reasoning_dropped")
    return Link(break_cause="retokenized")
