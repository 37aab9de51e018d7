"""Batches of Gymnasium episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import EnvStep, Rollout
from rollyard.training.pipeline import Batch, Content, Pipeline, Row, pad

_REMEDY = "record it so, or convert it in a learner_connector"


@dataclass(frozen=True, kw_only=True, eq=False)
class EpisodeBatch(Batch):
    """A row for each episode, padded on the right with zeros. These arrays begin with the axes (rows, length)."""

    observations: NDArray[Any]
    actions: NDArray[Any]
    next_observations: NDArray[Any]
    step_rewards: NDArray[np.float32]
    """NaN for a step that recorded none."""
    terminated: NDArray[np.bool_]
    """The step ended the episode for good: nothing follows to bootstrap from."""
    truncated: NDArray[np.bool_]
    """The episode was stopped here: by the environment, by the agent or by `max_length`."""


class EpisodePipeline(Pipeline[EpisodeBatch]):
    """Call it with groups to get their `env_step` records as an `EpisodeBatch`.

    A space's `shape` and `dtype`, where it has them, are those of its arrays.
    """

    def _rows_of(self, rollout: Rollout) -> list[Content]:
        episodes: list[list[EnvStep]] = [[]]
        for step in rollout.steps:
            if isinstance(step, EnvStep):
                episodes[-1].append(step)
                if step.terminated or step.truncated:
                    episodes.append([])
        return [
            Content(
                {
                    "observation": _numbers(rollout, steps, "observation"),
                    "action": _numbers(rollout, steps, "action"),
                    "next_observation": _numbers(rollout, steps, "next_observation"),
                    "reward": np.array([np.nan if step.reward is None else step.reward for step in steps]),
                    "terminated": np.array([step.terminated for step in steps]),
                    "truncated": np.array([step.truncated for step in steps]),
                    "loss_mask": np.ones(len(steps), np.bool_),
                }
            )
            for steps in episodes
            if steps
        ]

    def _batch(self, rows: list[Row], **shared: Any) -> EpisodeBatch:
        for row in rows:
            # Without a flag, a learner would read on into the padding.
            if not row.columns["terminated"][-1]:
                row.columns["truncated"][-1] = True
        return EpisodeBatch(
            observations=_pad_in_space(rows, "observation", self._observation_space),
            actions=_pad_in_space(rows, "action", self._action_space),
            next_observations=_pad_in_space(rows, "next_observation", self._observation_space),
            step_rewards=pad(rows, "reward", np.float32),
            terminated=pad(rows, "terminated", np.bool_),
            truncated=pad(rows, "truncated", np.bool_),
            **shared,
        )


def _numbers(rollout: Rollout, steps: list[EnvStep], name: str) -> NDArray[Any]:
    try:
        values = np.array([getattr(step, name) for step in steps])
    except ValueError:
        values = None
    if values is None or values.dtype.kind not in "biuf":
        raise RollyardError(
            f"rollout {rollout.id}: every step's {name} must be a number or an array of numbers, "
            f"all of one shape; {_REMEDY}"
        )
    return values


def _pad_in_space(rows: list[Row], name: str, space: Any) -> NDArray[Any]:
    shape = getattr(space, "shape", None)
    dtype = getattr(space, "dtype", None)
    if shape is None:
        shape = rows[0].columns[name].shape[1:] if rows else ()
    if dtype is None:
        recorded = {row.columns[name].dtype for row in rows}
        dtype = np.result_type(*recorded) if recorded else np.dtype(float)
    for row in rows:
        values = row.columns[name]
        where = f"rollout {row.rollout_id}: each {name}"
        if values.shape[1:] != tuple(shape):
            raise RollyardError(f"{where} must have the shape {shape}, not {values.shape[1:]}; {_REMEDY}")
        if np.dtype(dtype).kind != "f" and (values.astype(dtype) != values).any():
            raise RollyardError(f"{where} must fit its space's {np.dtype(dtype)}; {_REMEDY}")
    return pad(rows, name, dtype, shape)
