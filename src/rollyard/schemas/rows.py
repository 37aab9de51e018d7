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
    for name in spec.tasks.hidden_fields:
        # Refuses a name that fits several fields.
        _find_field(row, "hiddenFields", name)
    return RowFields(_task_id(row, spec), _image(row, spec), _command(row, spec))


def hidden_fields(row: JsonObject, names: list[str]) -> set[str]:
    """The fields of this row that the agent must not see."""
    return {field for name in names for field in _fields_named(row, name)}


def fields_in_any_case(row: JsonObject, name: str) -> list[str]:
    return [field for field in row if field.casefold() == name.casefold()]


def _fields_named(row: JsonObject, name: str) -> list[str]:
    """The exact spelling wins, since a row may mean different things by `x` and `X`."""
    return [name] if name in row else fields_in_any_case(row, name)


def _find_field(row: JsonObject, setting: str, name: str) -> str:
    """The row's spelling of `name`, or `name` itself if the row has no such field."""
    fields = _fields_named(row, name)
    if len(fields) > 1:
        candidates = " or ".join(repr(field) for field in fields)
        raise ValueError(f"{name!r} in tasks.{setting} could mean {candidates}; spell it as the row does")
    return fields[0] if fields else name


def _task_id(row: JsonObject, spec: JobSpec) -> str | None:
    if not spec.tasks.id_field:
        return None
    field = _find_field(row, "idField", spec.tasks.id_field)
    if field not in row:
        raise ValueError(f"field {field!r}, which tasks.idField names, is missing")
    task_id = row[field]
    if type(task_id) not in (str, int) or not 0 < len(str(task_id)) <= 1024:
        raise _bad_field("idField", field, "a string of 1 to 1024 characters or an integer")
    return str(task_id)


def _image(row: JsonObject, spec: JobSpec) -> str | None:
    if not spec.tasks.image_field:
        return None
    field = _find_field(row, "imageField", spec.tasks.image_field)
    image = row.get(field) or spec.image
    if not isinstance(image, str):
        raise _bad_field("imageField", field, "an image's name")
    return image


def _command(row: JsonObject, spec: JobSpec) -> list[str] | None:
    if not spec.tasks.command_field:
        return None
    field = _find_field(row, "commandField", spec.tasks.command_field)
    command = row.get(field) or spec.config.command
    if not isinstance(command, list) or not all(_is_argument(word) for word in command):
        raise _bad_field("commandField", field, "a list of strings")
    return command


def _is_argument(word: Any) -> bool:
    return isinstance(word, str) and "\0" not in word


def _bad_field(setting: str, field: str, expected: str) -> ValueError:
    return ValueError(f"field {field!r}, which tasks.{setting} names, must be {expected}")
