"""Task files. The name's ending gives the format; gzip is known by its content."""

import gzip
import io
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.spec import JobSpec
from rollyard.tasks.jsonrows import json_lines_rows, json_rows
from rollyard.tasks.parquet import parquet_rows
from rollyard.tasks.rows import Row, SourceError, SourceWarning, Warn, checked_tasks
from rollyard.tasks.tables import table_rows

_READERS: dict[str, Callable[[IO[bytes]], Iterator[Row | SourceWarning]]] = {
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
    ".json": json_rows,
    ".csv": partial(table_rows, usual_delimiter=","),
    ".tsv": partial(table_rows, usual_delimiter="\t"),
    ".parquet": parquet_rows,
}
_GZIP_MAGIC = b"\x1f\x8b"


def read_tasks(path: Path, spec: JobSpec, warn: Warn = warnings.warn) -> Iterator[Task]:
    """The file's tasks, in bounded memory. The whole file is checked before the first is yielded."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise RollyardError(f"the task file {path} {problem}")
    return _tasks(str(path), lambda: path.open("rb"), spec, warn)


def tasks_from_bytes(name: str, content: bytes, spec: JobSpec, warn: Warn = warnings.warn) -> Iterator[Task]:
    """As `read_tasks`, for a file that is held in memory, such as a ConfigMap's key."""
    return _tasks(name, lambda: io.BytesIO(content), spec, warn)


def _tasks(name: str, open_file: Callable[[], IO[bytes]], spec: JobSpec, warn: Warn) -> Iterator[Task]:
    plain_name = name.lower().removesuffix(".gz").removesuffix(".gzip")
    reader = _READERS.get(Path(plain_name).suffix)
    if reader is None:
        raise RollyardError(f"{name}: a task file's name must end in one of {', '.join(_READERS)}, with or without .gz")

    def read() -> Iterator[Row | SourceWarning]:
        try:
            with open_file() as file:
                compressed = file.read(2) == _GZIP_MAGIC
                file.seek(0)
                yield from reader(cast(IO[bytes], gzip.GzipFile(fileobj=file)) if compressed else file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise SourceError(f"the gzip data is damaged or cut off ({error})") from None
        except OSError as error:
            raise SourceError(f"cannot be read: {error.strerror or error}") from None

    return checked_tasks(name, read, spec, warn)
