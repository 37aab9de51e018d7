"""What a job's finished rollouts add up to."""

from rollyard.schemas.base import Reply
from rollyard.schemas.records import FailureKind


class FailureCause(Reply):
    kind: FailureKind
    cause: str
    """The first line of the error, less what differs between alike failures. It is also a filter for rollouts."""
    count: int
    example: str
    """The id of the first rollout that failed so."""
    log_line: str
    """Of the example's log: its last exception, or else its last line."""


class Bin(Reply):
    """The rollouts whose value is in one multiple of the histogram's width."""

    low: float
    high: float
    """The least and the greatest value among them."""
    count: int
    mean: float


class Histogram(Reply):
    width: float
    """A power of two, which grows with the range of the values."""
    bins: list[Bin]
    """Lowest first. Empty ones are left out."""


class TimeSpent(Reply):
    """Mean seconds for a rollout that had an attempt, retries included."""

    queue: float = 0
    start: float = 0
    """What the agent's attempts took beyond the program's own run: scheduling a pod, setup, reporting."""
    model: float = 0
    """With a model call pending. Calls at once count once."""
    environment: float = 0
    """The rest of the agent's run."""
    verifier: float = 0
    """The whole of the verifier's attempts, their start included."""


class Summary(Reply):
    rollouts: int
    """How many finished rollouts it covers. One request adds only so many, so ask again for more."""
    failures: list[FailureCause]
    """Commonest first."""
    pass_at_k: dict[str, dict[int, float]]
    """By split, for those whose rewards are all 0 or 1: the chance that k samples of a task hold a 1."""
    splits: list[str]
    rewards: Histogram
    reward_by_version: dict[str, Histogram]
    """By split: policy versions, with the mean reward of each bin."""
    throughput: Histogram
    """Times at which rollouts succeeded or failed, in Unix seconds. A bin's mean is the share that failed."""
    time_spent: TimeSpent
