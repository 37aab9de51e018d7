"""The fields of a task's row that a job gives a meaning to. Readers of task files and the server check them alike."""

from typing import Any, NamedTuple

from rollyard.common import jsontext
from rollyard.common.limits import MAX_ROW_BYTES, MAX_ROW_DEPTH, over_limit
from rollyard.schemas.base import JsonObject
from rollyard.schemas.spec import JobSpec


class RowFields(NamedTuple):
    task_id: str | None
    image: str | None
    command: list[str] | None


def row_fields(row: JsonObject, spec: JobSpec) -> RowFields:
    """A row's own id, image and command. Raises ValueError if it lacks one that the job needs, or is past a limit."""
    text = jsontext.dumps(row)
    if len(text) > MAX_ROW_BYTES:
        raise ValueError(over_limit("the row", MAX_ROW_BYTES))
    jsontext.check_depth(text, MAX_ROW_DEPTH)
    source = spec.tasks
    task_id = image = command = None
    if source.id_field:
        if source.id_field not in row:
            raise ValueError(f"field {source.id_field!r}, which tasks.idField names, is missing")
        task_id = row[source.id_field]
        if type(task_id) not in (str, int) or not 0 < len(str(task_id)) <= 1024:
            raise _bad_field("idField", source.id_field, "a string of 1 to 1024 characters or an integer")
        task_id = str(task_id)
    if source.image_field:
        image = row.get(source.image_field) or spec.image
        if not isinstance(image, str):
            raise _bad_field("imageField", source.image_field, "an image's name")
    if source.command_field:
        command = row.get(source.command_field) or spec.config.command
        if not isinstance(command, list) or not all(map(_is_argument, command)):
            raise _bad_field("commandField", source.command_field, "a list of strings")
    return RowFields(task_id, image, command)


def _is_argument(word: Any) -> bool:
    return isinstance(word, str) and "\0" not in word


def _bad_field(setting: str, field: str, expected: str) -> ValueError:
    return ValueError(f"field {field!r}, which tasks.{setting} names, must be {expected}")
