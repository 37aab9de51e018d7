"""A caller's rows as tasks. They are read where they are, and never copied."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from pydantic import ValidationError

from rollyard.schemas.errors import RollyardError, explain
from rollyard.schemas.jobs import Task
from rollyard.schemas.rows import row_fields
from rollyard.schemas.spec import JobSpec


class Rows(Protocol):
    """A list, or a Hugging Face `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Task | Mapping[str, Any]: ...

    def __iter__(self) -> Iterator[Task | Mapping[str, Any]]: ...


class Dataset:
    def __init__(self, rows: Rows, spec: JobSpec) -> None:
        """Checks every row now: mending one later would make it another data set, which cannot resume."""
        if isinstance(rows, Mapping) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
            raise RollyardError(f"rows must be a list or one split of a Dataset, not a {type(rows).__name__}")
        if len(rows) == 0:
            raise RollyardError("rows is empty, so there is nothing to train on")
        self._rows = rows
        self._spec = spec
        digest = hashlib.blake2b(digest_size=16)
        for index, row in enumerate(rows):
            task = self._named_task(index, row)
            digest.update(json.dumps([task.task_id, task.input], sort_keys=True).encode())
        self.digest = digest.hexdigest()

    def task(self, epoch: int, index: int) -> Task:
        """Its `group_id` is the same in every run, so adding it again after a resume changes nothing."""
        task = self._named_task(index, self._rows[index])
        return task.model_copy(update={"group_id": f"epoch-{epoch}-row-{index}"})

    def _named_task(self, index: int, row: Task | Mapping[str, Any]) -> Task:
        try:
            task = row if isinstance(row, Task) else Task.model_validate({"input": row})
            fields = task.model_dump(mode="json")["input"]
            own = row_fields(fields, self._spec)
        except ValidationError as error:
            raise RollyardError(f"row {index}: {explain(error.errors())}") from None
        except ValueError as error:
            raise RollyardError(f"row {index}: {error}") from None
        if task.group_id is not None:
            raise RollyardError(f"row {index} has a group_id; leave it out, since each epoch needs a new one")
        return Task(input=fields, task_id=task.task_id or own.task_id or str(index))
