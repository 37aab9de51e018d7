"""Rows to tasks: the checks and the ids that every source shares."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from rollyard.common import jsontext
from rollyard.common.limits import MAX_ROW_DEPTH
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.rows import row_fields
from rollyard.schemas.spec import JobSpec

Row = tuple[str, Any]
"""A place in the source, such as "line 7", and the value there."""

_ID_CACHE_KIB = 64 * 1024
_FIELDS_SHOWN = 10
_TASKS_PER_PART = 10_000


class SourceError(Exception):
    """What is wrong with a source of rows. `checked_tasks` adds the source's name."""


def inline_tasks(spec: JobSpec) -> Iterator[Task]:
    """The tasks of `tasks.inline`, all checked before the first is yielded."""
    rows = [(f"row {number}", row) for number, row in enumerate(spec.tasks.inline or [], 1)]
    return checked_tasks("tasks.inline", lambda: rows, spec)


def checked_tasks(source: str, read: Callable[[], Iterable[Row]], spec: JobSpec) -> Iterator[Task]:
    """Reads the source twice: once to check all of it, so that a bad one starts no rollout, and once to yield."""
    try:
        _check(read(), spec)
        for position, row in enumerate(islice(read(), spec.tasks.limit)):
            yield _task(position, row, spec)
    except SourceError as error:
        raise RollyardError(f"{source}: {error}") from None


def _check(rows: Iterable[Row], spec: JobSpec) -> None:
    unseen = set(spec.tasks.hidden_fields)
    first: Task | None = None
    # A nameless database moves to a temporary file when it outgrows its cache.
    with closing(sqlite3.connect("")) as ids:
        ids.executescript(f"PRAGMA cache_size = -{_ID_CACHE_KIB}; CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT)")
        for position, row in enumerate(rows):
            task = _task(position, row, spec)
            first = first or task
            unseen.difference_update(task.input)
            if spec.tasks.id_field:
                _note_id(ids, str(task.task_id), place=row[0])
    if first is None:
        raise SourceError("holds no tasks")
    if unseen:
        raise SourceError(f"no row has the field {min(unseen)!r}, which tasks.hiddenFields names{_fields(first.input)}")


def _note_id(ids: sqlite3.Connection, task_id: str, place: str) -> None:
    try:
        ids.execute("INSERT INTO ids VALUES (?, ?)", (task_id, place))
    except sqlite3.IntegrityError:
        (earlier,) = ids.execute("SELECT place FROM ids WHERE id = ?", (task_id,)).fetchone()
        raise SourceError(f"{place}: the id {task_id!r} was already used in {earlier}") from None


def _task(position: int, row: Row, spec: JobSpec) -> Task:
    place, fields = row
    if not isinstance(fields, dict):
        raise SourceError(f'{place}: a task must be an object such as {{"question": ...}}, not {fields!r:.40}')
    try:
        task = Task(input=fields)
        text = task.model_dump_json().encode()
        jsontext.loads(text)
    except ValueError:
        raise SourceError(f"{place}: JSON cannot carry this row: {_why_not_json(fields)}") from None
    try:
        task.task_id = row_fields(fields, spec).task_id or str(position)
    except ValueError as error:
        raise SourceError(f"{place}: {error}{_fields(fields)}") from None
    # The same row in the same place is the same group, so a repeated upload changes nothing.
    task.group_id = hashlib.blake2b(b"%d:%s" % (position, text), digest_size=16).hexdigest()
    return task


def _why_not_json(row: dict[str, Any]) -> str:
    for name, value in row.items():
        try:
            json.dumps({name: value}, allow_nan=False, ensure_ascii=False, default=str).encode()
        except UnicodeError:
            return f"field {name!r:.40} holds half a surrogate pair, as when text is cut inside an emoji"
        except ValueError:
            return f"field {name!r:.40} holds NaN or an infinity; write null, or quote it"
        except RecursionError:
            break
    return jsontext.too_deep(MAX_ROW_DEPTH)


def _fields(row: dict[str, Any]) -> str:
    names = [f"{name!r:.40}" for name in islice(row, _FIELDS_SHOWN)]
    if len(row) > _FIELDS_SHOWN:
        names.append("...")
    return f" (found {', '.join(names) or 'no fields'})"


def in_parts(tasks: Iterable[Task]) -> Iterator[Iterator[Task]]:
    """A call of `add_tasks` returns all its groups, so a large source is added in parts to bound memory."""
    rest = iter(tasks)
    for first in rest:
        yield chain([first], islice(rest, _TASKS_PER_PART - 1))
