"""Which of a group's episodes verl gets, and which of their tokens. Pure."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.integrations.verl.config import Estimator
from rollyard.schemas.records import Rollout
from rollyard.sequences import TokenSequence, to_sequences, unfit
from rollyard.training.usable import why_left_out


class Trajectory(NamedTuple):
    """One row of verl's batch, under the names of its `AgentLoopOutput`."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float]


class Episode(NamedTuple):
    rollout: Rollout
    trajectories: list[Trajectory]


@dataclass
class Omissions:
    """What verl does not get of one batch."""

    episodes: dict[str, str] = field(default_factory=dict)
    """The reason for each, by its rollout's id."""
    sampled_tokens: int = 0
    """Of the usable episodes. The next two are parts of it."""
    tokens_past_limit: int = 0
    tokens_in_other_sequences: int = 0


def for_training(rollouts: list[Rollout], estimator: Estimator, max_length: int, omitted: Omissions) -> list[Episode]:
    """The usable episodes of one group. verl computes the group's baseline from those that it is given."""
    episodes = []
    for rollout in rollouts:
        sequences = to_sequences(rollout)
        if reason := why_left_out(rollout, sequences):
            omitted.episodes[rollout.id] = reason
        elif trajectories := _trajectories(sequences, estimator, max_length, omitted):
            episodes.append(Episode(rollout, trajectories))
        else:
            omitted.episodes[rollout.id] = f"has no sampled token within verl's length limit of {max_length}"
    if estimator.has_group_baseline and len(episodes) == 1 and len(rollouts) > 1:
        # verl gives a group of one the baseline 0, which would make its whole reward an advantage.
        omitted.episodes[episodes[0].rollout.id] = "is the only usable episode of its group, so it has no baseline"
        return []
    return episodes


def for_validation(rollouts: list[Rollout], omitted: Omissions) -> list[Episode]:
    """Every episode that was scored, whatever its tokens, since verl reads those only to show them."""
    episodes = []
    for rollout in rollouts:
        sequences = to_sequences(rollout)
        if unfit(rollout) or rollout.reward is None:
            omitted.episodes[rollout.id] = str(why_left_out(rollout, sequences))
            continue
        # verl wants a token to put the reward on.
        placeholder = Trajectory(prompt_ids=[0], response_ids=[0], response_mask=[0], response_logprobs=[0.0])
        whole = [_within(sequence, len(sequence.token_ids)) for sequence in sequences]
        episodes.append(Episode(rollout, [trajectory for trajectory in whole if trajectory] or [placeholder]))
    return episodes


def _trajectories(
    sequences: list[TokenSequence], estimator: Estimator, max_length: int, omitted: Omissions
) -> list[Trajectory]:
    sampled = sum(sum(sequence.loss_mask) for sequence in sequences)
    fitting = [trajectory for sequence in sequences if (trajectory := _within(sequence, max_length))]
    kept = fitting
    if fitting and not estimator.takes_several_sequences:
        kept = [max(fitting, key=lambda trajectory: sum(trajectory.response_mask))]
    omitted.sampled_tokens += sampled
    omitted.tokens_past_limit += sampled - _sampled(fitting)
    omitted.tokens_in_other_sequences += _sampled(fitting) - _sampled(kept)
    return kept


def _within(sequence: TokenSequence, max_length: int) -> Trajectory | None:
    """Only the end is ever cut, so every token that stays follows exactly the tokens that it was sampled after."""
    mask = sequence.loss_mask[:max_length]
    if 1 not in mask:
        return None
    start = mask.index(1)
    # verl puts the reward on the last token, and GAE skips a token that is masked.
    end = len(mask) - mask[::-1].index(1)
    return Trajectory(
        prompt_ids=sequence.token_ids[:start],
        response_ids=sequence.token_ids[start:end],
        response_mask=mask[start:end],
        response_logprobs=sequence.logprobs[start:end],
    )


def _sampled(trajectories: list[Trajectory]) -> int:
    return sum(sum(trajectory.response_mask) for trajectory in trajectories)
