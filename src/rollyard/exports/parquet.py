"""One rollout a row, with nothing left out."""

from collections.abc import Iterable
from typing import IO

from rollyard.exports.batches import batches
from rollyard.exports.written import Written
from rollyard.schemas.records import Rollout


def write_parquet(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rollyard.schemas.columns import SCHEMA, to_batch, to_row

    rows = (to_batch([to_row(rollout.model_dump())]) for rollout in rollouts)
    count = 0
    with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        for batch in batches(rows, lambda row: row.nbytes):
            writer.write_table(pa.Table.from_batches(batch).combine_chunks())
            count += len(batch)
    return Written(count)
