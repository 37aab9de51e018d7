"""The fields of a task's row that a job gives a meaning to. Readers of task files and the server check them alike."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from rollyard.common import jsontext
from rollyard.common.limits import MAX_ROW_BYTES, MAX_ROW_DEPTH, over_limit
from rollyard.schemas.agent_lightning import mapped_variables
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import explain
from rollyard.schemas.field_paths import Field, Search
from rollyard.schemas.harbor import HarborRow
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
    if spec.tasks.harbor:
        return _harbor_fields(row, spec)
    for name in spec.tasks.hidden_fields:
        _check_hidden(row, name)
    if spec.agent_lightning:
        mapped_variables(agent_row(text, spec), spec.agent_lightning.env_map)
    return RowFields(_task_id(row, spec), _image(row, spec), _command(row, spec))


def agent_row(row: bytes, spec: JobSpec) -> bytes:
    """A stored row less all that the agent must not see."""
    if not spec.tasks.hidden_fields:
        return row
    fields = jsontext.loads(row)
    for field in hidden_fields(fields, spec.tasks.hidden_fields):
        # Two names can mean one field.
        field.parent.pop(field.key, None)
    return jsontext.dumps(fields)


def hidden_fields(row: JsonObject, names: list[str]) -> list[Field]:
    """The fields of this row that the agent must not see."""
    return [field for name in names for field in Search(row, name, in_lists=True).fields]


def _harbor_fields(row: JsonObject, spec: JobSpec) -> RowFields:
    try:
        task = HarborRow.model_validate(row)
    except ValidationError as error:
        raise ValueError(f"not a Harbor task's row: {explain(error.errors())}") from None
    if spec.tasks.oracle and task.harbor.solution is None:
        raise ValueError("the row has no harbor.solution for tasks.oracle to run")
    return RowFields(task.name, task.harbor.container.image, None)


def _check_hidden(row: JsonObject, name: str) -> None:
    search = _search(row, "hiddenFields", name, in_lists=True)
    if search.dead_end:
        path = search.dead_end.path
        raise ValueError(
            f"{name!r} in tasks.hiddenFields cannot be hidden, since {path!r} holds text or a number, not an object; "
            f"name {path!r} in its place, or store that as an object"
        )


def _search(row: JsonObject, setting: str, name: str, *, in_lists: bool = False) -> Search:
    search = Search(row, name, in_lists=in_lists)
    if search.ambiguous:
        candidates = " or ".join(repr(path) for path in search.ambiguous)
        raise ValueError(f"{name!r} in tasks.{setting} could mean {candidates}; spell it as the row does")
    return search


def _find_field(row: JsonObject, setting: str, name: str) -> Field | None:
    search = _search(row, setting, name)
    if search.fields:
        return search.fields[0]
    if search.dead_end:
        path = search.dead_end.path
        raise ValueError(f"{name!r} in tasks.{setting} cannot be read, since {path!r} is not an object")
    return None


def _task_id(row: JsonObject, spec: JobSpec) -> str | None:
    if not spec.tasks.id_field:
        return None
    field = _find_field(row, "idField", spec.tasks.id_field)
    if field is None:
        raise ValueError(f"field {spec.tasks.id_field!r}, which tasks.idField names, is missing")
    if type(field.value) not in (str, int) or not 0 < len(str(field.value)) <= 1024:
        raise _bad_field("idField", field.path, "a string of 1 to 1024 characters or an integer")
    return str(field.value)


def _image(row: JsonObject, spec: JobSpec) -> str | None:
    if not spec.tasks.image_field:
        return None
    field = _find_field(row, "imageField", spec.tasks.image_field)
    image = (field and field.value) or spec.image
    if not isinstance(image, str):
        raise _bad_field("imageField", field.path if field else spec.tasks.image_field, "an image's name")
    return image


def _command(row: JsonObject, spec: JobSpec) -> list[str] | None:
    if not spec.tasks.command_field:
        return None
    field = _find_field(row, "commandField", spec.tasks.command_field)
    command = (field and field.value) or spec.config.command
    if not isinstance(command, list) or not all(_is_argument(word) for word in command):
        raise _bad_field("commandField", field.path if field else spec.tasks.command_field, "a list of strings")
    return command


def _is_argument(word: Any) -> bool:
    return isinstance(word, str) and "\0" not in word


def _bad_field(setting: str, field: str, expected: str) -> ValueError:
    return ValueError(f"field {field!r}, which tasks.{setting} names, must be {expected}")
