"""Reading Parquet rows back."""

from pydantic_core import to_jsonable_python

from rollyard.common import jsontext
from rollyard.schemas.columns import _JSON_TEXT, _ROLLOUT_FIELDS, _STEP_FIELDS
from tests.support.manual import ROOT, blocks


def to_record(row):
    """The inverse of `to_row`, with `finished_at` as text. A row read without its `steps` column has none."""
    record = _decoded(row, (name for name in _ROLLOUT_FIELDS if name != "steps"))
    record["finished_at"] = to_jsonable_python(record["finished_at"])
    record["steps"] = [_decoded(step, _STEP_FIELDS[step["kind"]]) for step in row.get("steps", ())]
    return record


def with_repeats(row):
    """A row with its `delta`s made whole, by the manual's own function."""
    [recipe] = [block.text for block in blocks(ROOT / "docs/exports.md") if "def restore(" in block.text]
    exec(recipe, defined := {})
    for index, call in defined["restore"](row["steps"]).items():
        row["steps"][index] |= {name: jsontext.dumps(v) if name in _JSON_TEXT else v for name, v in call.items()}
    return row


def _decoded(source, names):
    return {name: jsontext.loads(source[name]) if name in _JSON_TEXT else source[name] for name in names}
