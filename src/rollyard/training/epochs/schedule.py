"""Which row comes next, and which rows are skipped. Pure."""

import base64
import zlib
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rollyard.common.rewards import same_reward
from rollyard.schemas.base import Number, Request, Sampling
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.spec import MAX_SAMPLES

# A streak is kept in one signed byte.
_MAX_STREAK = 100
_StreakLimit = Annotated[int, Field(strict=True, ge=1, le=_MAX_STREAK)]


class Plan(Request):
    """The settings that decide which groups are added. A resume must have the same."""

    rows: int
    seed: int = Field(strict=True, ge=0, lt=2**32)
    samples: int = Field(strict=True, ge=1, le=MAX_SAMPLES)
    sampling: Sampling
    skip_solved_after: _StreakLimit | None
    skip_unsolved_after: _StreakLimit | None
    solved_reward: Number


class Progress(Request):
    epoch: int = Field(ge=0)
    rows_left: int = Field(ge=0)
    """Of this epoch, the rows whose turn is still to come."""
    streaks: str
    """A byte for each row, compressed, in base64."""


class Schedule:
    """A row's streak counts the epochs in a row in which it was always solved, or, below zero, never solved."""

    def __init__(self, plan: Plan, epochs: int, progress: Progress | None) -> None:
        self._plan = plan
        self._epochs = epochs
        self._streaks = _unpack(progress.streaks, plan.rows) if progress else np.zeros(plan.rows, np.int8)
        self.epoch = progress.epoch if progress else 0
        self._queue = self._order()
        if progress:
            if progress.rows_left > len(self._queue):
                raise RollyardError("the checkpoint is damaged: it has more rows left than an epoch holds")
            # A row is only ever skipped at its own turn, so the end of the order is as it was.
            self._queue = self._queue[len(self._queue) - progress.rows_left :]

    def progress(self) -> Progress:
        streaks = base64.b64encode(zlib.compress(self._streaks.tobytes(), 1)).decode()
        return Progress(epoch=self.epoch, rows_left=len(self._queue), streaks=streaks)

    def upcoming(self, count: int) -> list[int]:
        """Up to `count` of the next rows, all of `self.epoch`. There are none only when the last epoch has ended."""
        if len(self._queue) == 0 and self.epoch + 1 < self._epochs and not self._skipped().all():
            self.epoch += 1
            self._queue = self._order()
        if self.epoch >= self._epochs:
            return []
        return [int(row) for row in self._queue[:count]]

    @property
    def needs_rewards(self) -> bool:
        """Whether a row's turn depends on its group of the epoch before."""
        skips = self._plan.skip_solved_after or self._plan.skip_unsolved_after
        return bool(skips) and self.epoch > 0

    def next_streak(self, row: int, rewards: list[float | None]) -> int:
        """The row's streak after a group with these rewards. A rollout without one shows nothing, and ends a streak."""
        known = [reward for reward in rewards if reward is not None]
        if len(known) < len(rewards):
            return 0
        threshold = self._plan.solved_reward
        solved = [reward > threshold or same_reward(reward, threshold) for reward in known]
        streak = int(self._streaks[row])
        if all(solved) and self._plan.skip_solved_after:
            return max(streak, 0) + 1
        if not any(solved) and self._plan.skip_unsolved_after:
            return min(streak, 0) - 1
        return 0

    def skips(self, streak: int) -> bool:
        return streak in self._limits()

    def advance(self, streaks: dict[int, int]) -> None:
        """Move past the first of the upcoming rows, which now have these streaks."""
        self._streaks[list(streaks)] = list(streaks.values())
        self._queue = self._queue[len(streaks) :]

    def skipped_rows(self) -> list[int]:
        return [int(row) for row in np.flatnonzero(self._skipped())]

    def _limits(self) -> list[int]:
        limits = []
        if self._plan.skip_solved_after:
            limits.append(self._plan.skip_solved_after)
        if self._plan.skip_unsolved_after:
            limits.append(-self._plan.skip_unsolved_after)
        return limits

    def _skipped(self) -> NDArray[np.bool_]:
        return np.isin(self._streaks, self._limits())

    def _order(self) -> NDArray[np.int64]:
        # Unlike NumPy's newer generators, this one is promised to give the same numbers in every release.
        order = np.random.RandomState([self._plan.seed, self.epoch]).permutation(self._plan.rows)
        return order[~self._skipped()[order]]


def _unpack(text: str, rows: int) -> NDArray[np.int8]:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), rows + 1)
    except (ValueError, zlib.error):
        data = b""
    if len(data) != rows:
        raise RollyardError("the checkpoint is damaged: its record of solved rows cannot be read")
    return np.frombuffer(data, np.int8).copy()
