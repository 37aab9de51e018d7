"""An episode as one row of TRL's batch, however many sequences it has.

TRL computes advantages, weights and sequence-level ratios by row, so an episode must be exactly one. The row's
completion is the completions of all its sequences, joined. Its prompt is their prompts, each after a header that gives
the length of its completion. The row thus says how to take it apart, wherever TRL shuffles it to.
"""

from typing import NamedTuple

from rollyard.schemas.records import Rollout
from rollyard.sequences import TokenSequence

# A header is this plus a length. No vocabulary is so large, so a model that is given a joined row fails at once.
HEADER = 2**30


class Row(NamedTuple):
    """One rollout, under the keys that TRL reads or passes on to reward functions."""

    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    env_mask: list[int]
    rollout_id: str
    rollout_reward: float | None
    rollout_sequences: int
    rollout_truncated: bool


class Part(NamedTuple):
    """One sequence of a row."""

    prompt_ids: list[int]
    completion_ids: list[int]


def empty_row(rollout: Rollout, filler: int) -> Row:
    """TRL wants a row for every prompt, and a token in every row."""
    return Row(
        prompt_ids=[filler],
        completion_ids=[filler],
        logprobs=[0.0],
        env_mask=[0],
        rollout_id=rollout.id,
        rollout_reward=None,
        rollout_sequences=0,
        rollout_truncated=rollout.truncated,
    )


def episode_row(
    rollout: Rollout, sequences: list[TokenSequence], *, whole: bool = True, mask_truncated: bool = False
) -> Row:
    """All of the sequences if `whole`, and otherwise the one with most sampled tokens."""
    if whole:
        # TRL and reward functions expect the episode's last reply at the end of the row.
        kept = sorted(sequences, key=lambda sequence: sequence.calls[-1].step)
    else:
        kept = [max(sequences, key=lambda sequence: sum(sequence.loss_mask))]
    prompt_ids: list[int] = []
    completion_ids: list[int] = []
    logprobs: list[float] = []
    mask: list[int] = []
    for sequence in kept:
        start = sequence.calls[0].start
        if len(kept) > 1:
            prompt_ids.append(HEADER + len(sequence.token_ids) - start)
        prompt_ids += sequence.token_ids[:start]
        completion_ids += sequence.token_ids[start:]
        logprobs += sequence.logprobs[start:]
        mask += sequence.loss_mask[start:]
    if mask_truncated and any(sequence.truncated for sequence in kept):
        # TRL looks only at a row's last token, and so would miss a cut in an earlier turn.
        mask = [0] * len(mask)
    return Row(
        prompt_ids=prompt_ids,
        completion_ids=completion_ids,
        logprobs=logprobs,
        env_mask=mask,
        rollout_id=rollout.id,
        rollout_reward=rollout.reward,
        rollout_sequences=len(sequences),
        rollout_truncated=rollout.truncated,
    )


def split_row(prompt_ids: list[int], completion_ids: list[int]) -> list[Part]:
    """The sequences that `episode_row` joined. Their completions are empty if TRL has masked the row's."""
    if prompt_ids[0] < HEADER:
        return [Part(prompt_ids, completion_ids)]
    parts: list[Part] = []
    start = 0
    for token_id in prompt_ids:
        if token_id >= HEADER:
            end = start + token_id - HEADER
            parts.append(Part([], completion_ids[start:end]))
            start = end
        else:
            parts[-1].prompt_ids.append(token_id)
    return parts
