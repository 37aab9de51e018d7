"""Jobs and their tasks, as the API takes and shows them."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from rollyard.schemas.base import JobName, JsonObject, Namespace, Reply, Request, Sampling, Stage
from rollyard.schemas.records import Failure
from rollyard.schemas.spec import MAX_PARALLELISM, MAX_SAMPLES, JobSpec, Text

Phase = Literal["Pending", "Running", "Suspended", "Complete", "Failed", "Cancelled"]
MAX_PRIORITY = 1000
JOB_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ROLLOUT_ID = re.compile(rf"({JOB_ID.pattern})\.(0|[1-9][0-9]{{0,11}})")
JobId = Annotated[str, Field(pattern=f"^{JOB_ID.pattern}$")]


class NewJob(Request):
    job_id: JobId
    """A UUID that the caller picks, so that the request can be repeated."""
    name: JobName
    spec: JobSpec


class JobChange(Request):
    parallelism: int | None = Field(None, ge=1, le=MAX_PARALLELISM)
    suspend: bool | None = None


class JobNamespace(Request):
    namespace: Namespace


class Counts(Reply):
    """Rollouts by state. The five states add up to `total`."""

    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed + self.cancelled


class Usage(Reply):
    """Calls to the job's model in every attempt, retried ones included."""

    model_calls: int
    untrainable_calls: int
    prompt_tokens: int
    completion_tokens: int
    auxiliary_calls: int = 0
    """Calls to `auxiliaryModels` and `verifier.model`, which the other figures leave out."""


class StageLoad(Reply):
    queued: int
    running: int
    waiting: int = 0
    """The part of `queued` whose attempts are leased, and wait for a pod or for a node."""


class Consumer(Reply):
    """The complete groups of a split, by what one consumer has done with them."""

    split: str
    pending: int = 0
    """Groups that are not complete yet, whether or not they have started."""
    ready: int
    held: int
    """Taken, and not yet acknowledged."""
    acknowledged: int
    dropped: dict[str, int]
    """By reason: failures, excluded, rolled_back, stale or equal_rewards."""
    rerun: dict[str, int] = {}
    """The part of `dropped` whose tasks were run again."""
    given_up: dict[str, int] = {}
    """The part of `dropped` whose tasks should have been: they had had all their reruns, or the job had finished."""
    last_given_up: list[str] = []
    """The `task_id` of the last ten of those."""
    skipped: int = 0
    """Reruns that it had no need of, since they were asked for by another consumer or before a rewind."""
    left_out: dict[str, int]
    """Rollouts missing from the acknowledged groups, by reason: failed, excluded or straggler."""
    at_cap: bool
    """Its `max_unconsumed` keeps further groups from starting."""


class Job(Reply):
    job_id: str
    name: str
    namespace: str | None = None
    """Its RolloutJob's, or the one that it was created in. Null if it has none."""
    spec: JobSpec
    """With its current parallelism and suspend. Inline rows are left out: they are in the rollouts."""
    phase: Phase
    """Complete once closed with every rollout final; Failed if none succeeded, too many failed, or it could not run."""
    reason: str | None = None
    """`MaxFailedRolloutsExceeded` if that limit stopped the job."""
    message: str | None
    """Why the job failed, or what it is waiting for."""
    closed: bool
    counts: Counts
    kept: int = 0
    """How many of the rollouts that succeeded were copied from the job of `keepSuccessesOf`."""
    stages: dict[Stage, StageLoad]
    rewarded: int
    """How many rollouts have a reward."""
    mean_reward: float | None
    usage: Usage
    breaks: dict[str, int] = {}
    """Trainable calls that have a `break_cause`, by cause. As in `usage`, every attempt counts."""
    consumers: dict[str, Consumer] = {}
    last_error: Failure | None
    """Of the latest attempt that failed, whether or not it was then retried."""
    unattended_since: datetime | None = None
    """Set if nothing is running the unfinished job: no runner has been heard since then, 10 s ago or more."""
    created_at: datetime
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.finished_at is not None


class Task(Request):
    """A dataset's row, with names for it."""

    input: JsonObject
    task_id: Text | None = None
    """By default the row's `idField`, or else its position among the job's tasks."""
    group_id: Text | None = None
    """Adding a task again under the same `group_id` changes nothing. By default a new one is made."""


class TaskBatch(Request):
    tasks: list[Task]
    samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    """By default the job's `samplesPerTask`."""
    sampling: Sampling = {}
    """Overrides the job's `model.sampling`."""
    split: Text = "train"
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    """Higher runs first."""


class TaskSettings(Reply):
    """What a task was added with, as in `TaskBatch`."""

    samples: int
    sampling: JsonObject
    split: str
    priority: int


class AddedGroup(Reply):
    """The ids that `add_tasks` gave a task and its samples."""

    group_id: str
    task_id: str
    rollout_ids: list[str]
