"""Segments on a volume or in S3. Every call blocks.

A segment has the Parquet export's columns, for other programs to read, and `stored`: each rollout exactly as it was in
Redis. We read only that, so one piece of code makes records wherever a rollout is.
"""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.columns import SCHEMA, to_batch, to_row
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.repeats import repeat_more_than, without_repeats
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout

Part = Literal["summary", "steps", "artifacts"]

_PARTS = {part: pa.map_(pa.string(), pa.binary()) for part in ("summary", "steps", "artifacts")}
_STORED = pa.field("stored", pa.struct({"number": pa.int64(), "receipt": pa.int64(), "state": pa.binary(), **_PARTS}))
_SCHEMA = SCHEMA.append(_STORED).with_metadata({keys.FORMAT_KEY: str(keys.FORMAT)})
_STEP_FIELD = re.compile(r"\d+\.\d+\.\d+")
# pyarrow raises a plain OSError for these.
_DAMAGE = re.compile("page integrity|deserializ|decompression|corrupt", re.IGNORECASE)
_ROW_GROUP_ROWS = 500
_ROW_GROUP_BYTES = 4 << 20
_CACHED = 16
_CACHED_STEPS = 4
# A rollout whose calls repeat more than this has them in `delta`, and not whole.
_REPEATED_BYTES = 4 << 20
# Readers of a folder of Parquet files skip names that begin so.
_DRAFTS = "_drafts"


class Row(NamedTuple):
    row_group: int
    receipt: int
    sequence: int
    state: bytes


def part_of(field: str) -> Part:
    if ".artifact." in field:
        return "artifacts"
    return "steps" if _STEP_FIELD.fullmatch(field) else "summary"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if isinstance(error, FileNotFoundError | pa.ArrowInvalid) or _DAMAGE.search(str(error)):
            raise RollyardError(f"the archive's {name} is missing or damaged: {error}", ErrorCode.INTERNAL) from None
        raise RollyardError(f"the archive's {name} is not available: {error}", ErrorCode.UNAVAILABLE) from None


class Files:
    """Names are `<job id>/<file>`. What a name holds never changes, so reads are cached."""

    def __init__(self, url: str) -> None:
        with _explained("address"):
            self.system, self.root = pyarrow.fs.FileSystem.from_uri(url)
        self.rows = lru_cache(_CACHED)(self._rows)
        self._cached_fields = lru_cache(_CACHED)(self._fields)
        self._cached_steps = lru_cache(_CACHED_STEPS)(self._fields)

    def fields(self, name: str, row_group: int, part: Part) -> dict[str, bytes]:
        if part == "artifacts":  # Too large to cache.
            return self._fields(name, row_group, part)
        if part == "steps":
            return self._cached_steps(name, row_group, part)
        return self._cached_fields(name, row_group, part)

    def delete(self, folder: str) -> None:
        with _explained(folder), suppress(FileNotFoundError):
            self.system.delete_dir(f"{self.root}/{folder}")

    def delete_job(self, job_id: str) -> None:
        """Looks afterwards, since a deletion in S3 can return with a file left, and nothing would come back for it."""
        self.delete(job_id)
        everything = pyarrow.fs.FileSelector(f"{self.root}/{job_id}", recursive=True, allow_not_found=True)
        with _explained(job_id), suppress(FileNotFoundError):
            if any(found.is_file for found in self.system.get_file_info(everything)):
                raise OSError("some of its files have not been deleted yet")

    def _rows(self, name: str) -> dict[int, Row]:
        """By rollout number."""
        columns = ["sequence", "stored.number", "stored.receipt", "stored.state"]
        with self._open(name) as file:
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
            rows = file.read(columns, use_threads=False).to_pylist()
        row_groups = (index for index, size in enumerate(sizes) for _ in range(size))
        return {
            row["stored"]["number"]: Row(index, row["stored"]["receipt"], row["sequence"], row["stored"]["state"])
            for index, row in zip(row_groups, rows, strict=True)
        }

    def _fields(self, name: str, row_group: int, part: Part) -> dict[str, bytes]:
        with self._open(name) as file:
            rows = file.read_row_group(row_group, [f"stored.{part}"], use_threads=False).to_pylist()
        return {field: value for row in rows for field, value in row["stored"][part]}

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        with _explained(name), self.system.open_input_file(f"{self.root}/{name}") as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            keys.check_format(file.metadata.metadata[keys.FORMAT_KEY.encode()])
            yield file


class Draft:
    """A segment that is being written. It gets its name only once it is whole and on disk."""

    def __init__(self, files: Files, name: str) -> None:
        self._files = files
        self._name = name
        self._drafts = f"{PurePosixPath(name).parent}/{_DRAFTS}"
        self._path = f"{files.root}/{self._drafts}/{uuid.uuid4().hex}"
        self._local = files.system.type_name == "local"
        self._batches: list[Any] = []
        with _explained(name):
            if self._local:
                files.system.create_dir(f"{files.root}/{self._drafts}")
            self._stream = files.system.open_output_stream(self._path)
            self._writer = pq.ParquetWriter(self._stream, _SCHEMA, compression="zstd", write_page_checksum=True)

    def add(self, rollouts: list[StoredRollout], receipts: dict[int, int], records: Iterator[JsonObject]) -> None:
        rows = [
            to_row(record | {"steps": _steps(rollout)}) | {"stored": _stored(rollout, receipts[rollout.number])}
            for rollout, record in zip(rollouts, records, strict=True)
        ]
        self._batches.append(to_batch(rows, _SCHEMA))
        if sum(map(len, self._batches)) >= _ROW_GROUP_ROWS or sum(b.nbytes for b in self._batches) >= _ROW_GROUP_BYTES:
            self._flush()

    def publish(self) -> None:
        self._flush()
        final = PurePosixPath(self._files.root, self._name)
        with _explained(self._name):
            self._writer.close()
            self._stream.close()
            self._sync(self._path)
            self._files.system.move(self._path, str(final))
            for folder in final.parents[:2]:
                self._sync(str(folder))
        # With those that crashes have left.
        self._files.delete(self._drafts)

    def discard(self) -> None:
        for step in (self._writer.close, self._stream.close, lambda: self._files.system.delete_file(self._path)):
            with suppress(OSError):
                step()

    def _flush(self) -> None:
        if self._batches:
            with _explained(self._name):
                self._writer.write_table(pa.Table.from_batches(self._batches))
            self._batches = []

    def _sync(self, path: str) -> None:
        if self._local:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _steps(rollout: StoredRollout) -> Iterator[JsonObject]:
    steps = list(rollout.steps(rollout.last_agent_try).unpack())
    if repeat_more_than(steps, _REPEATED_BYTES):
        return map(without_repeats, steps)
    return (step.expand() for step in steps)


def _stored(rollout: StoredRollout, receipt: int) -> JsonObject:
    parts: dict[str, list[tuple[str, bytes]]] = {part: [] for part in _PARTS}
    for field in rollout.all_fields():
        if field in rollout.data:
            parts[part_of(field)].append((field, rollout.data[field]))
    return {"number": rollout.number, "receipt": receipt, "state": jsontext.dumps(rollout.state), **parts}
