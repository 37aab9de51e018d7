"""A RolloutJob's status. It has one size for any number of rollouts."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict

from rollyard.schemas.base import Manifest
from rollyard.schemas.jobs import Phase

ConditionType = Literal["Complete", "Failed", "Suspended", "Stalled", "TasksLoaded"]


class _Observed(Manifest):
    """Unknown fields are ignored, so that an operator can read what a newer one wrote."""

    model_config = ConfigDict(extra="ignore")


class Condition(_Observed):
    """A standard condition, for `kubectl wait`."""

    type: str
    """Complete, Failed, Suspended, Stalled (something keeps attempts from starting) or TasksLoaded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str = ""
    """The cause, for a person."""
    last_transition_time: datetime
    """When the status last changed."""


class RolloutCounts(_Observed):
    """Rollouts by state. The five states add up to total."""

    total: int
    """Every rollout added so far."""
    queued: int
    """Waiting for an attempt, or for room in the cluster for its pod."""
    running: int
    """With a live attempt, whose pod may still be starting."""
    succeeded: int
    """Finished with a result."""
    failed: int
    """Out of attempts, or unfinished when the job failed."""
    cancelled: int
    """Cancelled before finishing: with the job, by id, or as a straggler."""


class JobStatus(_Observed):
    """What the operator last saw of the job."""

    job_id: str | None = None
    """The job's id on the server, which is this resource's UID. Set once the server has the job."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    phase: Phase | None = None
    """Complete once every rollout is final; Failed if none succeeded, too many failed, or the job could not run."""
    reason: str | None = None
    """Why the job failed or what it is waiting for, as one word."""
    message: str | None = None
    """Why the job failed or what it is waiting for."""
    progress: str | None = None
    """Finished rollouts over all rollouts, such as 12/120."""
    counts: RolloutCounts | None = None
    """Rollouts by state."""
    kept: int | None = None
    """How many of the rollouts that succeeded were copied from the job of keepSuccessesOf."""
    mean_reward: float | None = None
    """The mean over the rollouts that have a reward."""
    last_error: str | None = None
    """The cause and the end of the log of the latest attempt that failed, whether or not it was then retried."""
    completion_time: datetime | None = None
    """When the job ended, in whatever phase. ttlSecondsAfterFinished counts from here."""
    conditions: list[Condition] | None = None
    """Complete, Failed, Suspended, Stalled and TasksLoaded."""

    def holds(self, condition: ConditionType) -> bool:
        return any(found.type == condition and found.status == "True" for found in self.conditions or [])
