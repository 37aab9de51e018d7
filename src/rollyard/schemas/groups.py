"""Complete groups, as trainers take them."""

import re
import uuid
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rollyard.schemas.base import ModelName, Reply, Request
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import JOB_ID
from rollyard.schemas.records import Rollout
from rollyard.schemas.runner import Wait
from rollyard.schemas.spec import Text

MAX_BATCH_GROUPS = 4096
OnFailure = Literal["drop_group", "drop_rollouts", "keep"]
DropReason = Literal["failures", "excluded", "rolled_back", "stale", "equal_rewards"]
ConsumerName = ModelName
BatchId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
RewindId = Annotated[str, Field(pattern=r"^([0-9a-f]{32})?$")]
"""Of a consumer's latest rewind, or empty if it has had none. A request that names an earlier one is refused."""
_CHECKPOINT = re.compile(rf"({JOB_ID.pattern}):([A-Za-z0-9][-._A-Za-z0-9]{{0,62}}):([0-9a-f]{{32}})")


class RolloutGroup(Reply):
    """The finished samples of a task that were asked for together."""

    group_id: str
    task_id: str
    split: str
    rollouts: list[Rollout]
    rerun_of: str | None = None
    """If the task was run again, the `group_id` that it was added with."""


class GroupBatch(Reply):
    """Groups that one reader holds until it acknowledges them."""

    id: str
    job_id: str
    consumer: str
    groups: list[RolloutGroup]
    """Fewer than were asked for only at the end of a finished job, and after that none."""
    receipts: list[int]
    """What `acknowledge` sends back, one for each group."""
    rewind_id: str | None = None
    """Sent back too, so that a batch from before a rewind is refused."""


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
    rerun: list[DropReason] = []
    """Run a group's task again if it is dropped for one of these reasons."""
    rewind_id: RewindId | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.max_unconsumed and self.max_unconsumed < self.groups:
            raise ValueError(f"max_unconsumed={self.max_unconsumed} would never let {self.groups} groups be ready")
        return self


class TakenGroup(Reply):
    receipt: int
    rollout_ids: list[str]
    rerun_of: str | None = None


class Taken(Reply):
    groups: list[TakenGroup]
    """All that were asked for, or none; fewer only at the end of a finished job."""
    exhausted: bool
    """The job has finished, and no group is left for this caller."""
    missing: str | None
    """If there are no groups yet, what is being waited for."""
    renew_seconds: float
    """How often to renew the batch, to keep it."""
    rewind_id: str | None = None


class Receipts(Request):
    receipts: list[int] = Field(max_length=MAX_BATCH_GROUPS)
    rewind_id: RewindId | None = None


class NewCheckpoint(Request):
    rewind_id: RewindId | None = None


class Checkpoint(Reply):
    checkpoint: str
    """The job's id, the consumer's name and a digest, with colons between them."""
    rewind_id: str


class Rewind(Request):
    id: BatchId = Field(default_factory=lambda: uuid.uuid4().hex)
    """Picked at random by the caller, so that the request can be repeated. It becomes the consumer's `rewind_id`."""
    digest: str = Field(pattern=r"^[0-9a-f]{32}$")
    """The last part of the checkpoint."""


class CheckpointName(NamedTuple):
    job_id: str
    consumer: str
    digest: str

    @classmethod
    def parse(cls, text: object) -> Self:
        """White space around it is let pass, since it has usually been in a file."""
        if not isinstance(text, str) or not (match := _CHECKPOINT.fullmatch(text.strip())):
            raise RollyardError(f"{text!r:.200} is not a checkpoint: pass the text that `store.checkpoint` returned")
        return cls(*match.groups())

    def __str__(self) -> str:
        return ":".join(self)
