"""Reading Parquet rows back."""

from pydantic_core import to_jsonable_python

from rollyard.common import jsontext
from rollyard.schemas.columns import _JSON_TEXT, _ROLLOUT_FIELDS, _STEP_FIELDS


def to_record(row):
    """The inverse of `to_row`, with `finished_at` as text. A row read without its `steps` column has none."""
    record = _decoded(row, (name for name in _ROLLOUT_FIELDS if name != "steps"))
    record["finished_at"] = to_jsonable_python(record["finished_at"])
    record["steps"] = [_decoded(step, _STEP_FIELDS[step["kind"]]) for step in row.get("steps", ())]
    return record


def _decoded(source, names):
    return {name: jsontext.loads(source[name]) if name in _JSON_TEXT else source[name] for name in names}
