"""Batches of token sequences."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import LogprobsKind, PolicySpan, Rollout, RoutedExperts
from rollyard.sequences import Merged, merge_calls
from rollyard.training.connectors import LearnerConnector
from rollyard.training.pipeline import Batch, Columns, Content, Pipeline, Row, check_whole, pad


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenBatch(Batch):
    """A row for each sequence, padded on the right. Arrays are (rows, length) unless noted, and none is shifted."""

    token_ids: NDArray[np.int64]
    attention_mask: NDArray[np.bool_]
    """False on padding."""
    logprobs: NDArray[np.float32]
    """The engine's logprob of the token at the same position where `loss_mask` is true, and 0 elsewhere."""
    logprobs_kinds: list[LogprobsKind | None] = field(default_factory=list)
    """For each row."""
    policy_versions: list[list[PolicySpan]] = field(default_factory=list)
    """For each row, the spans that cover its `loss_mask`."""
    truncated: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    """(rows,): a length limit cut one of the sequence's replies. The pipeline's `max_length` does not set it."""
    images: list[list[str]] = field(default_factory=list)
    """For each row, the URL of each image that its `token_ids` have placeholders for."""
    routed_experts: NDArray[np.unsignedinteger[Any]] | None = None
    """(rows, length, layers, experts for each token), or None if no row has them."""
    routed_experts_mask: NDArray[np.bool_] | None = None
    """Where `routed_experts` were recorded: not on padding, a sequence's last token, or a row that has none."""


class TokenPipeline(Pipeline[TokenBatch]):
    """Call it with groups to get their model calls as a `TokenBatch`. The spaces only reach `learner_connector`."""

    def __init__(
        self,
        *,
        learner_connector: LearnerConnector | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        max_length: int | None = None,
        scale_advantages: bool = True,
        pad_token_id: int = 0,
    ) -> None:
        check_whole("pad_token_id", pad_token_id, least=0)
        self._pad_token_id = pad_token_id
        super().__init__(
            learner_connector=learner_connector,
            observation_space=observation_space,
            action_space=action_space,
            max_length=max_length,
            scale_advantages=scale_advantages,
        )

    def _rows_of(self, rollout: Rollout) -> list[Content]:
        return [_content(merged) for merged in merge_calls(rollout)]

    def _cut(self, row: Content, length: int) -> Content:
        images = row.details["images"]
        begun = [call for call in row.details["calls"] if call.start < length]
        if images and begun:
            # A cut inside a later prompt could leave some of an image's placeholders, which no model takes.
            length = min(length, begun[-1].end)
            images = images[: begun[-1].images]
        spans = [
            PolicySpan(start=span.start, end=min(span.end, length), version=span.version)
            for span in row.details["policy_versions"]
            if span.start < length
        ]
        return Content(super()._cut(row, length).columns, {**row.details, "images": images, "policy_versions": spans})

    def _batch(self, rows: list[Row], **shared: Any) -> TokenBatch:
        experts, experts_mask = _pad_experts(rows)
        return TokenBatch(
            token_ids=pad(rows, "token_ids", np.int64, fill=self._pad_token_id),
            attention_mask=pad(rows, "attention_mask", np.bool_),
            logprobs=pad(rows, "logprobs", np.float32),
            logprobs_kinds=[row.details["logprobs_kind"] for row in rows],
            policy_versions=[row.details["policy_versions"] for row in rows],
            truncated=np.array([row.details["truncated"] for row in rows], np.bool_),
            images=[row.details["images"] for row in rows],
            routed_experts=experts,
            routed_experts_mask=experts_mask,
            **shared,
        )


def _content(merged: Merged) -> Content:
    sequence = merged.outline
    length = len(merged.token_ids)
    columns: Columns = {
        "token_ids": np.asarray(merged.token_ids),
        "attention_mask": np.broadcast_to(True, length),
        "loss_mask": np.zeros(length, np.bool_),
        "logprobs": np.zeros(length, np.float32),
    }
    for call, logprobs in zip(sequence.calls, merged.logprobs, strict=True):
        columns["loss_mask"][call.start : call.end] = True
        columns["logprobs"][call.start : call.end] = logprobs
    if sequence.routed_experts:
        columns["routed_experts"] = _as_array(sequence.routed_experts)
    details = {
        "calls": sequence.calls,
        "policy_versions": sequence.policy_versions,
        "logprobs_kind": sequence.logprobs_kind,
        "truncated": sequence.truncated,
        "images": sequence.images,
    }
    return Content(columns, details)


def _as_array(experts: RoutedExperts) -> NDArray[Any]:
    little_endian = np.dtype(experts.dtype).newbyteorder("<")
    return np.frombuffer(base64.b64decode(experts.data), little_endian).reshape(experts.shape)


def _pad_experts(rows: list[Row]) -> tuple[NDArray[Any], NDArray[np.bool_]] | tuple[None, None]:
    """The experts, and where there are any."""
    arrays = {index: row.columns["routed_experts"] for index, row in enumerate(rows) if "routed_experts" in row.columns}
    if not arrays:
        return None, None
    shapes = {array.shape[1:] for array in arrays.values()}
    if len(shapes) > 1:
        raise RollyardError(
            f"these rollouts' routed experts have the shapes {sorted(shapes)}, so they are from several models; "
            "make a batch for each model"
        )
    mask = np.zeros((len(rows), max(len(row.columns["token_ids"]) for row in rows)), np.bool_)
    padded = np.zeros((*mask.shape, *shapes.pop()), np.result_type(*{array.dtype for array in arrays.values()}))
    for index, array in arrays.items():
        padded[index, : len(array)] = array
        mask[index, : len(array)] = True
    return padded, mask
