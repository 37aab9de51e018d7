"""An attempt's sequences for reading: runs of sampled tokens, and the context between them. Pure."""

from typing import cast

from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import ModelCall, Rollout
from rollyard.schemas.transcript import AddedTurns, SequenceOutline, TokenRun
from rollyard.sequences import Merged, merge_calls
from rollyard.sequences.breaks import explain
from rollyard.server.dialogues import Prompt

# Each sequence repeats its context, so 200 turns that break every time hold millions of tokens.
_PAGE_TOKENS = 200_000
_PAGE_SEQUENCES = 50


def read_sequences(rollout: Rollout, prompts: dict[int, Prompt], first: int | None) -> JsonObject:
    """A transcript's fields about tokens. With `first`, only a page of the sequences has its tokens."""
    sequences = merge_calls(rollout)
    outlines = [_outline(sequence) for sequence in sequences]
    page_size = None
    if first is not None:
        if first > 0 and first >= len(sequences):
            raise RollyardError(f"there is no sequence {first}; this attempt has {len(sequences)}", ErrorCode.NOT_FOUND)
        longest = max((outline.tokens for outline in outlines), default=1)
        page_size = min(max(_PAGE_TOKENS // longest, 1), _PAGE_SEQUENCES)
        sequences = sequences[first : first + page_size]
    runs = [_runs(rollout, sequence, prompts) for sequence in sequences]
    return {"sequences": runs, "sequence_outlines": outlines, "sequences_per_page": page_size}


def _outline(sequence: Merged) -> SequenceOutline:
    cause = sequence.outline.break_cause
    what, cure = explain(cause) if cause else (None, None)
    sampled = sum(map(len, sequence.logprobs))
    return SequenceOutline(tokens=len(sequence.token_ids), sampled=sampled, break_cause=cause, why=what, advice=cure)


def _runs(rollout: Rollout, sequence: Merged, prompts: dict[int, Prompt]) -> list[TokenRun]:
    runs = []
    position = 0
    previous_step = None
    for span, sampled in zip(sequence.outline.calls, sequence.logprobs, strict=True):
        if span.start > position:
            added = _added_turns(prompts, span.step, previous_step)
            runs.append(TokenRun(token_ids=list(sequence.token_ids[position : span.start]), added=added))
        ids = list(sequence.token_ids[span.start : span.end])
        texts = cast(ModelCall, rollout.steps[span.step]).completion_token_texts
        runs.append(TokenRun(step=span.step, token_ids=ids, texts=texts, logprobs=list(sampled)))
        position = span.end
        previous_step = span.step
    return runs


def _added_turns(prompts: dict[int, Prompt], step: int, previous_step: int | None) -> AddedTurns | None:
    """None if the call's tokens continue the previous call's, but its messages do not."""
    prompt = prompts.get(step)
    if prompt is None:
        return None
    start = 0
    if previous_step is not None:
        previous = prompts.get(previous_step)
        if previous is None or previous.context is not prompt.context:
            return None
        start = previous.length + 1
    return AddedTurns(conversation=prompt.dialogue, turns=prompt.context[start : prompt.length])
