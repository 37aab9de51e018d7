"""What tokens and episodes share: filter, advantages, truncate, pad."""

import gc
import math
import statistics
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollyard.common.rewards import all_same
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.groups import RolloutGroup
from rollyard.schemas.records import Rollout
from rollyard.sequences import unfit
from rollyard.training.connectors import LearnerConnector, as_groups, build_connectors

Columns: TypeAlias = dict[str, NDArray[Any]]
"""One sequence or episode: arrays of one length."""

# Keeps rewards that differ only by rounding from being scaled up to a full signal.
_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    rollout_ids: list[str]
    """For each row. A rollout's rows are adjacent."""
    group_ids: list[str]
    rewards: NDArray[np.float32]
    """For each row, its whole rollout's."""
    advantages: NDArray[np.float32]
    """For each row, its whole rollout's."""
    loss_mask: NDArray[np.bool_]
    """(rows, length): true where the policy chose a token or an action."""
    dropped: dict[str, int]
    """The rollouts that have no row, by reason."""
    cut_rows: int
    """Rows that were longer than `max_length`, those left out for having no loss within it included."""
    cut_positions: int
    """The tokens or steps that those rows would have trained on, and now do not."""

    def __len__(self) -> int:
        return len(self.rollout_ids)


BatchT = TypeVar("BatchT", bound=Batch)


class Content(NamedTuple):
    """What one row holds."""

    columns: Columns
    details: Mapping[str, Any] = {}
    """What is not padded along with the columns."""


class _Scored(NamedTuple):
    rollout: Rollout
    reward: float
    rows: list[Content]


class Row(NamedTuple):
    rollout_id: str
    group_id: str
    reward: float
    advantage: float
    columns: Columns
    details: Mapping[str, Any]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Opening a long rollout makes many objects and no cycles. Collecting among them took a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pipeline(ABC, Generic[BatchT]):
    def __init__(
        self,
        *,
        learner_connector: LearnerConnector | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        max_length: int | None = None,
        scale_advantages: bool = True,
    ) -> None:
        if max_length is not None:
            check_whole("max_length", max_length, least=1)
        self._max_length = max_length
        self._scale_advantages = scale_advantages
        self._observation_space = observation_space
        self._action_space = action_space
        self._connectors = (
            [] if learner_connector is None else build_connectors(learner_connector, observation_space, action_space)
        )

    @abstractmethod
    def _rows_of(self, rollout: Rollout) -> list[Content]: ...

    @abstractmethod
    def _batch(self, rows: list[Row], **shared: Any) -> BatchT: ...

    def _cut(self, row: Content, length: int) -> Content:
        """Keeps the start, since what was sampled later means nothing without it."""
        return row._replace(columns={name: values[:length] for name, values in row.columns.items()})

    @_collector_paused()
    def __call__(self, groups: Iterable[RolloutGroup]) -> BatchT:
        """The groups as one batch, in their order. It has no rows if nothing is left to train on."""
        dropped: Counter[str] = Counter()
        rows: list[Row] = []
        cut_rows = 0
        cut_positions = 0
        for group in self._connect(as_groups(groups, "a pipeline's input"), dropped):
            usable = self._filter(group, dropped)
            advantages = _advantages([scored.reward for scored in usable], self._scale_advantages)
            for (rollout, reward, whole), advantage in zip(usable, advantages, strict=True):
                kept = []
                for row in whole:
                    if self._max_length is not None and len(row.columns["loss_mask"]) > self._max_length:
                        row = self._cut(row, self._max_length)
                        cut_rows += 1
                    if row.columns["loss_mask"].any():
                        kept.append(row)
                cut_positions += _trained(whole) - _trained(kept)
                if not kept:
                    dropped["too_long"] += 1
                rows += [Row(rollout.id, group.group_id, reward, advantage, row.columns, row.details) for row in kept]
        return self._batch(
            rows,
            rollout_ids=[row.rollout_id for row in rows],
            group_ids=[row.group_id for row in rows],
            rewards=np.array([row.reward for row in rows], np.float32),
            advantages=np.array([row.advantage for row in rows], np.float32),
            loss_mask=pad(rows, "loss_mask", np.bool_),
            dropped=dict(dropped),
            cut_rows=cut_rows,
            cut_positions=cut_positions,
        )

    def _connect(self, groups: list[RolloutGroup], dropped: Counter[str]) -> list[RolloutGroup]:
        before = _ids(groups)
        for connector in self._connectors:
            groups = as_groups(connector(groups), f"what the connector {connector!r} returns")
        if removed := before - _ids(groups):
            dropped["connector"] = removed.total()
        return groups

    def _filter(self, group: RolloutGroup, dropped: Counter[str]) -> list[_Scored]:
        usable = []
        for rollout in group.rollouts:
            if cause := unfit(rollout):
                dropped[cause] += 1
            elif rollout.reward is None:
                dropped["no_reward"] += 1
            elif not math.isfinite(rollout.reward):
                raise RollyardError(f"rollout {rollout.id} has the reward {rollout.reward}; set None to leave it out")
            elif rows := self._rows_of(rollout):
                usable.append(_Scored(rollout, float(rollout.reward), rows))
            else:
                dropped["nothing_trainable"] += 1
        return usable


def _ids(groups: list[RolloutGroup]) -> Counter[str]:
    return Counter(rollout.id for group in groups for rollout in group.rollouts)


def _advantages(rewards: list[float], scale: bool) -> list[float]:
    if all_same(rewards):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    spread = statistics.pstdev(rewards) + _EPSILON if scale else 1
    return [(reward - mean) / spread for reward in rewards]


def _trained(rows: list[Content]) -> int:
    return sum(int(np.count_nonzero(row.columns["loss_mask"])) for row in rows)


def pad(rows: list[Row], name: str, dtype: Any, shape: tuple[int, ...] = (), fill: int = 0) -> NDArray[Any]:
    """One column of every row, filled on the right to the longest."""
    length = max((len(row.columns[name]) for row in rows), default=0)
    padded = np.empty((len(rows), length, *shape), dtype)
    for line, row in zip(padded, rows, strict=True):
        values = row.columns[name]
        line[: len(values)] = values
        line[len(values) :] = fill
    return padded


def check_whole(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise RollyardError(f"{name} must be a whole number from {least}, not {value!r}")
