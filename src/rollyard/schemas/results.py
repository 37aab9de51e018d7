"""Reading the result that a program reports."""

from typing import NamedTuple

from pydantic import ValidationError

from rollyard.common import jsontext
from rollyard.schemas.errors import explain
from rollyard.schemas.records import Result


class ReadResult(NamedTuple):
    result: Result | None = None
    problem: str | None = None
    """Why there is no result, if the program wrote one."""
    notes: tuple[str, ...] = ()
    """What was left out of a result that is kept."""


def read_result(text: str | bytes | None) -> ReadResult:
    if text is None:
        return ReadResult()
    try:
        return ReadResult(Result.model_validate(jsontext.loads_untrusted(text)))
    except ValidationError as error:
        allowed = 'it may hold "reward", "output" and "metrics"'
        return ReadResult(problem=f"the result is malformed ({explain(error.errors())}); {allowed}")
    except ValueError as error:
        return ReadResult(
            problem=f"the result is cut off or is not JSON that can be kept (no NaN or Infinity): {error}"
        )
