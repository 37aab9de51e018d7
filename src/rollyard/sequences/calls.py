"""What merging needs of each of a rollout's trainable calls."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rollyard.common.deltas import CompactSteps, Numbers
from rollyard.schemas.compact import numbers_of, unopened_steps
from rollyard.schemas.deferred import peek
from rollyard.schemas.records import BreakCause, LogprobsKind, ModelCall, PolicySpan, Rollout
from rollyard.sequences.images import digests_of

_NUMBERS = ("prompt_token_ids", "completion_token_ids", "logprobs")


class TrainableCall(NamedTuple):
    step: int
    prompt: Numbers | list[int] | None
    completion: Numbers | list[int] | None
    logprobs: Numbers | list[Any] | None
    policy_version: int | None
    policy_versions: list[PolicySpan]
    image_digests: list[str]
    break_cause: BreakCause | None
    truncated: bool
    logprobs_kind: LogprobsKind | None
    has_experts: bool


def trainable_calls(rollout: Rollout) -> list[TrainableCall]:
    # Making a model of each step would be most of the cost of a batch. But models fill in what older steps lack.
    if steps := unopened_steps(rollout):
        with suppress(KeyError):
            return list(_from_stored(steps))
    return list(_from_models(rollout))


def _from_models(rollout: Rollout) -> Iterator[TrainableCall]:
    for index, step in enumerate(rollout.steps):
        if isinstance(step, ModelCall) and step.trainable:
            prompt, completion, logprobs = (numbers_of(step, name) for name in _NUMBERS)
            yield TrainableCall(
                step=index,
                prompt=prompt,
                completion=completion,
                logprobs=logprobs,
                policy_version=step.policy_version,
                policy_versions=step.policy_versions,
                image_digests=digests_of(step),
                break_cause=step.break_cause,
                truncated=step.truncated,
                logprobs_kind=step.logprobs_kind,
                has_experts=peek(step, "routed_experts") is not None,
            )


def _from_stored(steps: CompactSteps) -> Iterator[TrainableCall]:
    """Raises KeyError if it would take more of a step than these fields."""
    for index, (step, runs) in enumerate(steps.outlines(first_frames=True)):
        if step["kind"] == "model_call" and step["trainable"]:
            for path, run in runs.items():
                if len(path) == 1:
                    step[str(path[0])] = run.numbers() or run.value()
            if step["image_digests"] is None:
                raise KeyError("image_digests")
            yield TrainableCall(
                step=index,
                prompt=step["prompt_token_ids"],
                completion=step["completion_token_ids"],
                logprobs=step["logprobs"],
                policy_version=step["policy_version"],
                policy_versions=[PolicySpan.model_validate(span, extra="ignore") for span in step["policy_versions"]],
                image_digests=step["image_digests"],
                break_cause=step["break_cause"],
                truncated=step["truncated"],
                logprobs_kind=step["logprobs_kind"],
                has_experts=step["routed_experts"] is not None,
            )
