"""Model calls merged into sequences to train on. Pure."""

from dataclasses import dataclass, field

from rollyard.schemas.base import Reply
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall, Rollout
from rollyard.schemas.records import PolicySpan as PolicySpan


class TokenSequence(Reply):
    """One or more model calls of a rollout, as the tokens that the last of them saw and sampled."""

    rollout_id: str
    task_id: str
    group_id: str
    sample: int
    split: str
    sequence_index: int
    """From 0 within the rollout, in the order of each sequence's first call."""
    reward: float | None
    """The whole rollout's."""
    policy_versions: list[PolicySpan]
    """One span for each call. Together they cover exactly the tokens whose mask is 1."""
    token_ids: list[int]
    loss_mask: list[int]
    """1 for a sampled token that this sequence trains on, 0 for context."""
    logprobs: list[float]
    """The engine's logprob of the token at the same position where the mask is 1, and 0.0 elsewhere."""


@dataclass
class _Chain:
    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spans: list[PolicySpan] = field(default_factory=list)

    def leads_to(self, prompt: list[int]) -> bool:
        return prompt[: len(self.token_ids)] == self.token_ids

    def extend(self, prompt: list[int], completion: list[int], logprobs: list[float], version: int | None) -> None:
        context = len(prompt) - len(self.token_ids)
        self.token_ids = prompt + completion
        self.loss_mask += [0] * context + [1] * len(completion)
        self.logprobs += [0.0] * context + logprobs
        self.spans.append(PolicySpan(start=len(prompt), end=len(self.token_ids), version=version))


def unfit(rollout: Rollout) -> str | None:
    """Why this rollout must not be trained on."""
    if rollout.state != "succeeded":
        return rollout.state
    return None if rollout.excluded is None else "excluded"


def to_sequences(rollout: Rollout) -> list[TokenSequence]:
    """The rollout's trainable calls, merged wherever a prompt begins with all the tokens of an earlier sequence.

    Each token that such a call sampled has mask 1 in exactly one sequence, after exactly the tokens that it was
    sampled after. No other token has. The rollout's state is not looked at.
    """
    chains: list[_Chain] = []
    for index, step in enumerate(rollout.steps):
        if not isinstance(step, ModelCall) or not step.trainable:
            continue
        prompt = step.prompt_token_ids
        completion = step.completion_token_ids
        recorded = step.logprobs or []
        logprobs = [logprob for logprob in recorded if logprob is not None]
        if not prompt or completion is None or not len(completion) == len(logprobs) == len(recorded):
            raise RollyardError(
                f"step {index} of rollout {rollout.id} is marked trainable, but lacks token ids or a logprob for each "
                "sampled token; set its `trainable` to false to leave it out"
            )
        if not completion:
            continue
        # The longest, since a shorter match stays open to every prompt that this one would have been.
        matches = [chain for chain in chains if chain.leads_to(prompt)]
        if matches:
            chain = max(matches, key=lambda match: len(match.token_ids))
        else:
            chain = _Chain()
            chains.append(chain)
        chain.extend(prompt, completion, logprobs, step.policy_version)
    return [
        TokenSequence(
            rollout_id=rollout.id,
            task_id=rollout.task_id,
            group_id=rollout.group_id,
            sample=rollout.sample,
            split=rollout.split,
            sequence_index=index,
            reward=rollout.reward,
            policy_versions=chain.spans,
            token_ids=chain.token_ids,
            loss_mask=chain.loss_mask,
            logprobs=chain.logprobs,
        )
        for index, chain in enumerate(chains)
    ]
