"""Model calls merged into sequences to train on. Pure."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from rollyard.common.deltas import TokenIds
from rollyard.schemas.base import Reply
from rollyard.schemas.compact import prompt_ids
from rollyard.schemas.deferred import peek
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import BreakCause, LogprobsKind, ModelCall, Rollout, RoutedExperts
from rollyard.schemas.records import PolicySpan as PolicySpan
from rollyard.sequences.experts import join_experts
from rollyard.sequences.images import digests_of, urls_of


class CallSpan(Reply):
    """The call at `rollout.steps[step]` sampled `token_ids[start:end]`."""

    step: int
    start: int
    end: int
    images: int
    """How many of the sequence's images its prompt held."""


class TokenSequence(Reply):
    """One or more model calls of a rollout, as the tokens that the last of them saw and sampled."""

    rollout_id: str
    task_id: str
    group_id: str
    sample: int
    split: str
    sequence_index: int
    """From 0 within the rollout, in the order of each sequence's first call."""
    break_cause: BreakCause | Literal["unknown"] | None = None
    """Why its first call continued no earlier sequence. Null only in a rollout's first sequence."""
    reward: float | None
    """The whole rollout's."""
    truncated: bool = False
    """A length limit cut one of its calls."""
    calls: list[CallSpan] = []
    policy_versions: list[PolicySpan]
    """A span for each call, or for each version of a call that a weight update interrupted.

    Together they cover exactly the tokens whose mask is 1.
    """
    token_ids: list[int]
    loss_mask: list[int]
    """1 for a sampled token that this sequence trains on, 0 for context."""
    logprobs: list[float]
    """The engine's logprob of the token at the same position where the mask is 1, and 0.0 elsewhere."""
    logprobs_kind: LogprobsKind | None = None
    """That of all its calls. Null if it is not known, or if they differ."""
    images: list[str] = []
    """The URL of each image that `token_ids` has placeholders for, in order. A `data:` URL holds the image itself."""
    routed_experts: RoutedExperts | None = None
    """For each token but the last. Null unless all of them were recorded."""


@dataclass
class _Chain:
    break_cause: BreakCause | Literal["unknown"] | None
    prompt: TokenIds | list[int] = field(default_factory=list)
    """Of its last call."""
    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    image_digests: list[str] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    call_spans: list[CallSpan] = field(default_factory=list)
    policy_spans: list[PolicySpan] = field(default_factory=list)

    def tokens_lead_to(self, prompt: TokenIds | list[int]) -> bool:
        checked: int | None = 0
        if isinstance(prompt, TokenIds) and isinstance(self.prompt, TokenIds):
            checked = prompt.same_start(self.prompt)
        return checked is not None and prompt[checked : len(self.token_ids)] == self.token_ids[checked:]

    def images_lead_to(self, digests: list[str]) -> bool:
        """Images of one size have the same placeholder ids, so the tokens alone cannot tell."""
        return digests[: len(self.image_digests)] == self.image_digests


def unfit(rollout: Rollout) -> str | None:
    """Why this rollout must not be trained on."""
    if rollout.state != "succeeded":
        return rollout.state
    return None if rollout.excluded is None else "excluded"


def to_sequences(rollout: Rollout) -> list[TokenSequence]:
    """The rollout's trainable calls, merged wherever a prompt begins with the tokens and images of an earlier sequence.

    Each token that such a call sampled has mask 1 in exactly one sequence, after exactly the tokens that it was
    sampled after. No other token has. The rollout's state is not looked at.
    """
    return [_sequence(rollout, index, chain) for index, chain in enumerate(_chains(rollout))]


def _chains(rollout: Rollout) -> list[_Chain]:
    chains: list[_Chain] = []
    for index, step in enumerate(rollout.steps):
        if not isinstance(step, ModelCall) or not step.trainable:
            continue
        prompt = prompt_ids(step)
        completion = peek(step, "completion_token_ids")
        logprobs = peek(step, "logprobs") or []
        if not prompt or completion is None or len(completion) != len(logprobs) or None in logprobs:
            raise _unusable(rollout, index, "lacks token ids or a logprob for each sampled token")
        if not completion:
            continue
        versions = step.policy_versions or [PolicySpan(start=0, end=len(completion), version=step.policy_version)]
        if not _cover(versions, len(completion)):
            raise _unusable(rollout, index, "its `policy_versions` do not cover each sampled token once")
        digests = digests_of(step)

        chain = _chain_for(step, prompt, digests, chains)
        context = prompt[len(chain.token_ids) :]
        chain.prompt = prompt
        chain.token_ids += context + completion
        chain.loss_mask += [0] * len(context) + [1] * len(completion)
        chain.logprobs += [0.0] * len(context) + logprobs
        chain.image_digests = digests
        chain.calls.append(step)
        chain.call_spans.append(CallSpan(step=index, start=len(prompt), end=len(chain.token_ids), images=len(digests)))
        chain.policy_spans += [
            PolicySpan(start=len(prompt) + span.start, end=len(prompt) + span.end, version=span.version)
            for span in versions
            if span.end > span.start
        ]
    return chains


def _chain_for(call: ModelCall, prompt: TokenIds | list[int], digests: list[str], chains: list[_Chain]) -> _Chain:
    """The chain that the call continues, or a new one, which is added to `chains`."""
    same_tokens = [chain for chain in chains if chain.tokens_lead_to(prompt)]
    matches = [chain for chain in same_tokens if chain.images_lead_to(digests)]
    if matches:
        # The longest, since a shorter match stays open to every prompt that this one would have been.
        return max(matches, key=lambda match: len(match.token_ids))
    if not chains:
        chain = _Chain(None)
    elif call.break_cause:
        chain = _Chain(call.break_cause)
    elif same_tokens:
        chain = _Chain("history_edited")  # Only an image was changed.
    else:
        chain = _Chain("unknown")
    chains.append(chain)
    return chain


def _cover(spans: list[PolicySpan], length: int) -> bool:
    in_a_row = all(before.end == after.start for before, after in pairwise(spans))
    return in_a_row and spans[0].start == 0 and spans[-1].end == length


def _sequence(rollout: Rollout, index: int, chain: _Chain) -> TokenSequence:
    last_step = chain.call_spans[-1].step
    images = urls_of(chain.calls[-1]) if chain.image_digests else []
    if len(images) != len(chain.image_digests):
        raise _unusable(rollout, last_step, "its request lacks the images that its `image_digests` name")
    earlier_calls = [step for step in rollout.steps[:last_step] if isinstance(step, ModelCall)]
    kinds = {call.logprobs_kind for call in chain.calls}
    return TokenSequence(
        rollout_id=rollout.id,
        task_id=rollout.task_id,
        group_id=rollout.group_id,
        sample=rollout.sample,
        split=rollout.split,
        sequence_index=index,
        break_cause=chain.break_cause,
        reward=rollout.reward,
        truncated=any(call.truncated for call in chain.calls),
        calls=chain.call_spans,
        policy_versions=chain.policy_spans,
        token_ids=chain.token_ids,
        loss_mask=chain.loss_mask,
        logprobs=chain.logprobs,
        logprobs_kind=kinds.pop() if len(kinds) == 1 else None,
        images=images,
        routed_experts=join_experts(chain.token_ids, chain.image_digests, chain.calls, earlier_calls),
    )


def _unusable(rollout: Rollout, step: int, problem: str) -> RollyardError:
    return RollyardError(
        f"step {step} of rollout {rollout.id} is marked trainable, but {problem}; "
        "set its `trainable` to false to leave it out"
    )
