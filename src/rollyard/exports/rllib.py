"""RLlib's step table: one `env_step` a row, in Parquet."""

import math
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

from rollyard.exports.batches import batches
from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import EnvStep, Rollout

if TYPE_CHECKING:
    import pyarrow as pa

_Shape = tuple[int, ...]


def write_rllib(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tally = Tally()
    tables = (
        pa.concat_tables(batch, promote_options="permissive")
        for batch in batches(_tables(rollouts, tally), lambda table: table.nbytes)
    )
    table = next(tables, None) or _table("", [], (), ())
    # Whole numbers stay whole, for discrete spaces, unless the first batch has a fraction beside them.
    schema = table.schema
    rows = 0
    with pq.ParquetWriter(file, _as_tensors(table).schema, compression="zstd") as writer:
        while table:
            try:
                writer.write_table(_as_tensors(table.cast(schema)))
            except pa.ArrowInvalid as error:
                raise RollyardError(
                    f"the first {rows:,} steps hold whole numbers where a later one does not ({error}); "
                    "record them all as floats"
                ) from None
            rows += len(table)
            table = next(tables, None)
    return tally.written(rows)


def _tables(rollouts: Iterable[Rollout], tally: Tally) -> Iterator["pa.Table"]:
    first = None
    for rollout in tally.fit(rollouts):
        steps = [step for step in rollout.steps if isinstance(step, EnvStep)]
        observations = {_shape(value) for step in steps for value in (step.observation, step.next_observation)}
        actions = {_shape(step.action) for step in steps}
        if not steps:
            tally.leave_out("no_env_steps")
        elif None in observations | actions:
            tally.leave_out("not_numeric")
        elif any(step.reward is None for step in steps):
            tally.leave_out("step_without_reward")
        else:
            first = first or (_shape(steps[0].observation) or (), _shape(steps[0].action) or ())
            if (observations, actions) != ({first[0]}, {first[1]}):
                raise RollyardError(
                    f"rollout {rollout.id} has an observation or action whose shape is not that of the first step "
                    f"({first[0]} and {first[1]}), and a table holds one environment; choose with --task-id or --split"
                )
            tally.keep(rollout)
            yield _table(rollout.id, steps, *first)


def _shape(value: Any) -> _Shape | None:
    """None unless it is a number or a regular array of numbers."""
    if not isinstance(value, list):
        fits_a_float = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
        return () if fits_a_float else None
    item_shapes = set(map(_shape, value))
    if len(item_shapes) != 1:
        return None
    [item_shape] = item_shapes
    return None if item_shape is None else (len(value), *item_shape)


def _table(rollout_id: str, steps: list[EnvStep], observation: _Shape, action: _Shape) -> "pa.Table":
    import pyarrow as pa

    observations = _numbers([s.observation for s in steps] + [s.next_observation for s in steps], observation)
    episode_ids = []
    episode = 0
    for step in steps:
        episode_ids.append(f"{rollout_id}-{episode}")
        if step.terminated or step.truncated:
            episode += 1
    columns = {
        "eps_id": pa.array(episode_ids, pa.string()),
        "obs": observations[: len(steps)],
        "actions": _numbers([step.action for step in steps], action),
        "rewards": pa.array([step.reward for step in steps], pa.float64()),
        "new_obs": observations[len(steps) :],
        "terminateds": pa.array([step.terminated for step in steps], pa.bool_()),
        "truncateds": pa.array([step.truncated for step in steps], pa.bool_()),
    }
    return pa.table(columns)


def _numbers(values: list[Any], shape: _Shape) -> "pa.Array":
    import pyarrow as pa

    for _ in shape:
        values = [item for row in values for item in row]
    numbers = [int(value) if isinstance(value, bool) else value for value in values]
    array = pa.array(numbers) if numbers else pa.array([], pa.int64())
    for length in reversed(shape):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _as_tensors(table: "pa.Table") -> "pa.Table":
    """Ray reads a tensor column as one array of numbers, but nested lists as arrays of objects."""
    import pyarrow as pa

    for index, name in enumerate(table.column_names):
        array = table[name].combine_chunks()
        shape = []
        while pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
            array = array.flatten()
        if shape:
            storage = pa.FixedSizeListArray.from_arrays(array, math.prod(shape))
            tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(array.type, shape), storage)
            table = table.set_column(index, name, tensors)
    return table
