"""What a job's finished rollouts add up to."""

from rollyard.schemas.base import Reply
from rollyard.schemas.records import FailureKind


class FailureCause(Reply):
    kind: FailureKind
    cause: str
    """The first line of the error."""
    count: int
    example: str
    """The id of the first rollout that failed so."""
    last_log_line: str
    """The example's."""


class Summary(Reply):
    rollouts: int
    """How many finished rollouts it covers. One request adds only so many, so ask again for more."""
    failures: list[FailureCause]
    """Commonest first."""
    pass_at_k: dict[str, dict[int, float]]
    """By split, for those whose rewards are all 0 or 1: the chance that k samples of a task hold a 1."""
