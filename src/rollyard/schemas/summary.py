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
    message: str = ""
    """The first line of the example's error, with what `cause` leaves out."""
    attempt: int | None = None
    """Of a retry: the example's place among the attempts of both of its rollout's stages, from 1."""


class ExclusionReason(Reply):
    reason: str
    """Less what differs between alike reasons, such as numbers and ids."""
    count: int
    example: str
    """The id of a rollout that was excluded so."""
    message: str
    """The example's reason, as it was given."""


class FitnessCheck(Reply):
    """One thing that makes a job less fit to train on, and how much of it there is."""

    name: str
    title: str
    count: int
    total: int
    unit: str
    """What `count` and `total` are of: rollout, group or call."""
    warning: bool
    """There is enough of it to harm training."""
    meaning: str
    advice: str
    example: str | None
    """The id of a rollout that shows it, or whose group does."""
    attempt: int | None
    """For a call: its attempt's place among those of the example, from 1."""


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
    """The 100 commonest, in that order, and then the rest of each kind as `other causes`."""
    pass_at_k: dict[str, dict[int, float]]
    """By split, for those whose rewards are all 0 or 1: the chance that k samples of a task hold a 1."""
    splits: list[str]
    rewards: Histogram
    reward_by_version: dict[str, Histogram]
    """By split: policy versions, with the mean reward of each bin."""
    throughput: Histogram
    """Times at which rollouts succeeded or failed, in Unix seconds. A bin's mean is the share that failed."""
    time_spent: TimeSpent
    retries: list[FailureCause] = []
    """As `failures`, of the attempts that failed or were lost and were then made again."""
    exclusions: list[ExclusionReason] = []
    """Ordered as `failures`. It also covers the rollouts that have not finished."""
    fitness: list[FitnessCheck] = []
    """Those that have had something to look at. Calls are counted as in the job's `usage`."""
