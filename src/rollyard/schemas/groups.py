"""Complete groups, as trainers take them."""

import uuid
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollyard.schemas.base import ModelName, Reply, Request
from rollyard.schemas.records import Rollout
from rollyard.schemas.runner import Wait
from rollyard.schemas.spec import Text

MAX_BATCH_GROUPS = 4096
OnFailure = Literal["drop_group", "drop_rollouts", "keep"]
ConsumerName = ModelName
BatchId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class RolloutGroup(Reply):
    """The finished samples of a task that were asked for together."""

    group_id: str
    task_id: str
    split: str
    rollouts: list[Rollout]


class GroupBatch(Reply):
    """Groups that one reader holds until it acknowledges them."""

    id: str
    job_id: str
    consumer: str
    groups: list[RolloutGroup]
    """Fewer than were asked for only at the end of a finished job, and after that none."""
    receipts: list[int]
    """What `acknowledge` sends back, one for each group."""


class Take(Request):
    id: BatchId = Field(default_factory=lambda: uuid.uuid4().hex)
    """Picked at random by the caller. A repeat gets the groups that the first request got."""
    holding: list[BatchId] = []
    """The caller's other batches. At the end of a job, only a caller with none waits for other readers' to lapse."""
    groups: int = Field(ge=1, le=MAX_BATCH_GROUPS)
    wait_seconds: Wait = 0
    split: Text = "train"
    max_staleness: int | None = Field(None, ge=0)
    """Drop a group whose oldest call is more than this many versions behind the model."""
    drop_equal_rewards: bool = False
    on_failure: OnFailure = "drop_group"
    max_unconsumed: int | None = Field(None, ge=1, le=10**9)
    """Start no group of the split while this many have been started and not acknowledged or dropped."""
    straggler_seconds: float | None = Field(None, ge=0, le=10**9)
    """While waiting, cancel the rest of a group this long after half of it has succeeded."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.max_unconsumed and self.max_unconsumed < self.groups:
            raise ValueError(f"max_unconsumed={self.max_unconsumed} would never let {self.groups} groups be ready")
        return self


class TakenGroup(Reply):
    receipt: int
    rollout_ids: list[str]


class Taken(Reply):
    groups: list[TakenGroup]
    """All that were asked for, or none; fewer only at the end of a finished job."""
    exhausted: bool
    """The job has finished, and no group is left for this caller."""
    missing: str | None
    """If there are no groups yet, what is being waited for."""
    renew_seconds: float
    """How often to renew the batch, to keep it."""


class Receipts(Request):
    receipts: list[int] = Field(max_length=MAX_BATCH_GROUPS)
