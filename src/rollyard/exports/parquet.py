"""One rollout a row, with nothing left out."""

from collections.abc import Callable, Iterable
from typing import IO

from rollyard.exports.batches import batches
from rollyard.exports.written import Written
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import packed
from rollyard.schemas.records import ModelCall, Rollout, Step
from rollyard.schemas.repeats import without_repeats


def write_parquet(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    return _write(rollouts, file, lambda step: step.model_dump())


def write_compact_parquet(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    """For rollouts as a store gave them, unchanged. Each model call holds what it adds to earlier ones."""
    return _write(rollouts, file, _as_delta)


def _as_delta(step: Step) -> JsonObject:
    if isinstance(step, ModelCall) and (stored := packed(step, "request")):
        return without_repeats(stored)
    return step.model_dump()


def _write(rollouts: Iterable[Rollout], file: IO[bytes], dump_step: Callable[[Step], JsonObject]) -> Written:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rollyard.schemas.columns import SCHEMA, to_batch, to_row

    records = (rollout.model_dump(exclude={"steps"}) | {"steps": map(dump_step, rollout.steps)} for rollout in rollouts)
    rows = (to_batch([to_row(record)]) for record in records)
    count = 0
    with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        # Joining and encoding a batch make several copies of it.
        for batch in batches(rows, lambda row: 4 * row.nbytes):
            writer.write_table(pa.Table.from_batches(batch).combine_chunks())
            count += len(batch)
    return Written(count)
