"""Reading the result that a program reports."""

import math
from typing import NamedTuple

from pydantic import ValidationError

from rollyard.common import jsontext
from rollyard.schemas.errors import RollyardError, explain
from rollyard.schemas.records import Result

_METRICS_NAMED = 20


class ReadResult(NamedTuple):
    result: Result | None = None
    problem: str | None = None
    """Why there is no result, if the program wrote one."""
    notes: tuple[str, ...] = ()
    """What was left out of a result that is kept."""


def read_result(text: str | bytes | None) -> ReadResult:
    """The result as it is kept: without the metrics that are not finite."""
    if text is None:
        return ReadResult()
    try:
        result = parse_result(text)
    except RollyardError as error:
        return ReadResult(problem=str(error))
    if not result.metrics:
        return ReadResult(result)
    left_out = [name for name, value in result.metrics.items() if not math.isfinite(value)]
    for name in left_out:
        del result.metrics[name]
    notes = [f"metric {name!r:.200} was left out: it is NaN, infinite or null" for name in left_out[:_METRICS_NAMED]]
    if len(left_out) > _METRICS_NAMED:
        notes.append(f"{len(left_out) - _METRICS_NAMED:,} more such metrics were left out")
    return ReadResult(result, notes=tuple(notes))


def parse_result(text: str | bytes) -> Result:
    """The result as it was reported. Raises RollyardError if it cannot be kept."""
    try:
        given = jsontext.loads_lenient(text)
    except ValueError as error:
        raise RollyardError(f"the result is cut off or is not JSON that can be kept: {error}") from None
    if isinstance(given, dict):
        for field in ("reward", "output"):
            if field in given and not jsontext.is_finite(given[field]):
                problem = "holds NaN or Infinity, or a number too large for a float"
                raise RollyardError(f"the result cannot be kept: its {field} {problem}")
    try:
        return Result.model_validate(given)
    except ValidationError as error:
        allowed = 'it may hold "reward", "output" and "metrics"'
        raise RollyardError(f"the result is malformed ({explain(error.errors())}); {allowed}") from None
