"""Model calls merged into sequences to train on. Pure."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from rollyard.common.deltas import Numbers
from rollyard.schemas.base import Reply
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import BreakCause, LogprobsKind, ModelCall, Rollout, RoutedExperts
from rollyard.schemas.records import PolicySpan as PolicySpan
from rollyard.sequences.calls import TrainableCall, trainable_calls
from rollyard.sequences.experts import join_experts
from rollyard.sequences.images import urls_of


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


class Merged(NamedTuple):
    """A sequence with its numbers apart, in arrays where they can be. Lists of them would be most of the cost."""

    outline: TokenSequence
    """With no `token_ids`, `loss_mask` or `logprobs`."""
    token_ids: Sequence[int]
    logprobs: list[Sequence[float]]
    """For each of the outline's `calls`."""


@dataclass
class _Chain:
    break_cause: BreakCause | Literal["unknown"] | None
    prompt: Numbers | list[int] = field(default_factory=list)
    completion: Sequence[int] = ()
    """These two of its last call."""
    logprobs: list[Sequence[float]] = field(default_factory=list)
    image_digests: list[str] = field(default_factory=list)
    calls: list[TrainableCall] = field(default_factory=list)
    call_spans: list[CallSpan] = field(default_factory=list)
    policy_spans: list[PolicySpan] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    def token_ids(self, start: int = 0) -> Sequence[int]:
        """`start` is within the last prompt."""
        context = self.prompt[start:]
        if isinstance(context, array) and isinstance(self.completion, array):
            return context + self.completion
        return [*context, *self.completion]

    def tokens_lead_to(self, prompt: Numbers | list[int]) -> bool:
        checked: int | None = 0
        if isinstance(prompt, Numbers) and isinstance(self.prompt, Numbers):
            checked = prompt.same_start(self.prompt)
        if checked is None:
            return False
        ours = self.token_ids(checked)
        theirs = prompt[checked : checked + len(ours)]
        # An array never equals a list.
        return ours == theirs if type(ours) is type(theirs) else list(ours) == list(theirs)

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
    return [_with_lists(merged) for merged in merge_calls(rollout)]


def merge_calls(rollout: Rollout) -> list[Merged]:
    return [_merged(rollout, index, chain) for index, chain in enumerate(_chains(rollout))]


def _with_lists(merged: Merged) -> TokenSequence:
    loss_mask = [0] * len(merged.token_ids)
    logprobs = [0.0] * len(merged.token_ids)
    for call, sampled in zip(merged.outline.calls, merged.logprobs, strict=True):
        loss_mask[call.start : call.end] = [1] * len(sampled)
        logprobs[call.start : call.end] = sampled
    lists = {"token_ids": list(merged.token_ids), "loss_mask": loss_mask, "logprobs": logprobs}
    return TokenSequence.model_validate(dict(merged.outline) | lists)


def _chains(rollout: Rollout) -> list[_Chain]:
    chains: list[_Chain] = []
    for call in trainable_calls(rollout):
        prompt = call.prompt
        completion = None if call.completion is None else call.completion[:]
        logprobs = [] if call.logprobs is None else call.logprobs[:]
        has_gaps = isinstance(logprobs, list) and None in logprobs
        if not prompt or completion is None or len(completion) != len(logprobs) or has_gaps:
            raise _unusable(rollout, call.step, "lacks token ids or a logprob for each sampled token")
        if not completion:
            continue
        if call.policy_versions and not _cover(call.policy_versions, len(completion)):
            raise _unusable(rollout, call.step, "its `policy_versions` do not cover each sampled token once")

        chain = _chain_for(call, prompt, chains)
        chain.prompt = prompt
        chain.completion = completion
        chain.logprobs.append(logprobs)
        chain.image_digests = call.image_digests
        chain.calls.append(call)
        start = len(prompt)
        end = start + len(completion)
        chain.call_spans.append(CallSpan(step=call.step, start=start, end=end, images=len(call.image_digests)))
        chain.policy_spans += _policy_spans(call, start, end)
    return chains


def _policy_spans(call: TrainableCall, start: int, end: int) -> list[PolicySpan]:
    if not call.policy_versions:
        return [PolicySpan(start=start, end=end, version=call.policy_version)]
    spans = [span for span in call.policy_versions if span.end > span.start]
    return [PolicySpan(start=start + span.start, end=start + span.end, version=span.version) for span in spans]


def _chain_for(call: TrainableCall, prompt: Numbers | list[int], chains: list[_Chain]) -> _Chain:
    """The chain that the call continues, or a new one, which is added to `chains`."""
    same_tokens = [chain for chain in chains if chain.tokens_lead_to(prompt)]
    matches = [chain for chain in same_tokens if chain.images_lead_to(call.image_digests)]
    if matches:
        # The longest, since a shorter match stays open to every prompt that this one would have been.
        return max(matches, key=lambda match: match.length)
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


def _merged(rollout: Rollout, index: int, chain: _Chain) -> Merged:
    last_step = chain.call_spans[-1].step
    images = urls_of(_model_calls(rollout, [last_step])[0]) if chain.image_digests else []
    if len(images) != len(chain.image_digests):
        raise _unusable(rollout, last_step, "its request lacks the images that its `image_digests` name")
    kinds = {call.logprobs_kind for call in chain.calls}
    token_ids = chain.token_ids()
    routed_experts = None
    if any(call.has_experts for call in chain.calls):
        own = _model_calls(rollout, (call.step for call in chain.calls))
        routed_experts = join_experts(token_ids, chain.image_digests, own, _model_calls(rollout, range(last_step)))
    outline = TokenSequence(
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
        token_ids=[],
        loss_mask=[],
        logprobs=[],
        logprobs_kind=kinds.pop() if len(kinds) == 1 else None,
        images=images,
        routed_experts=routed_experts,
    )
    return Merged(outline, token_ids, chain.logprobs)


def _model_calls(rollout: Rollout, positions: Iterable[int]) -> list[ModelCall]:
    return [step for position in positions if isinstance(step := rollout.steps[position], ModelCall)]


def _unusable(rollout: Rollout, step: int, problem: str) -> RollyardError:
    return RollyardError(
        f"step {step} of rollout {rollout.id} is marked trainable, but {problem}; "
        "set its `trainable` to false to leave it out"
    )
