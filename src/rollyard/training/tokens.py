"""Batches of token sequences."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollyard.schemas.records import Rollout
from rollyard.sequences import to_sequences
from rollyard.training.connectors import LearnerConnector
from rollyard.training.pipeline import Batch, Columns, Pipeline, Row, check_whole, pad


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenBatch(Batch):
    """A row for each sequence, padded on the right. These arrays are (rows, length), and none is shifted."""

    token_ids: NDArray[np.int64]
    attention_mask: NDArray[np.bool_]
    """False on padding."""
    logprobs: NDArray[np.float32]
    """The engine's logprob of the token at the same position where `loss_mask` is true, and 0 elsewhere."""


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

    def _rows_of(self, rollout: Rollout) -> list[Columns]:
        return [
            {
                "token_ids": np.array(sequence.token_ids),
                "attention_mask": np.ones(len(sequence.token_ids), np.bool_),
                "loss_mask": np.array(sequence.loss_mask, np.bool_),
                "logprobs": np.array(sequence.logprobs),
            }
            for sequence in to_sequences(rollout)
        ]

    def _batch(self, rows: list[Row], **shared: Any) -> TokenBatch:
        return TokenBatch(
            token_ids=pad(rows, "token_ids", np.int64, fill=self._pad_token_id),
            attention_mask=pad(rows, "attention_mask", np.bool_),
            logprobs=pad(rows, "logprobs", np.float32),
            **shared,
        )
