"""Asking for some of a job's rollouts."""

from typing import TypedDict

from pydantic import Field, FiniteFloat

from rollyard.schemas.base import Namespace, Reply, Request
from rollyard.schemas.records import Rollout, State
from rollyard.schemas.runner import Wait
from rollyard.schemas.spec import Text

MAX_PAGE = 1000
MAX_SEARCH_CHARACTERS = 500


class Filters(TypedDict, total=False):
    """`RolloutQuery`'s filters, as keyword arguments."""

    task_id: str | None
    state: State | None
    split: str | None
    min_policy_version: int | None
    max_policy_version: int | None
    min_reward: float | None
    max_reward: float | None
    cause: str | None
    search: str | None
    snapshot: str | None


class Paging(Request):
    namespace: Namespace | None = None
    cursor: str = Field("0", pattern=r"^[0-9]{1,12}$")
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    steps: bool = True


class RolloutQuery(Paging):
    """Bounds are inclusive, and leave out rollouts that have no such value."""

    task_id: Text | None = None
    state: State | None = None
    split: Text | None = None
    min_policy_version: int | None = None
    max_policy_version: int | None = None
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    cause: Text | None = None
    """Of a failure, as the job's summary words it."""
    search: str | None = Field(None, max_length=MAX_SEARCH_CHARACTERS)
    """A text in the steps, output, error or log of any attempt. Case is ignored, and a line break counts as a space."""
    snapshot: Text | None = None
    descending: bool = False
    """Start from the task that was added last."""


class ResultQuery(Paging):
    """The cursor is the `sequence` of the last rollout read."""

    wait_seconds: Wait = 0


class Snapshot(Reply):
    snapshot: str


class RolloutIds(Request):
    ids: list[str] = Field(max_length=MAX_PAGE)


class Lookup(RolloutIds):
    steps: bool = True
    wait_seconds: Wait = 0


class LookedUp(Reply):
    rollouts: list[Rollout]
    """None until all have finished; then in the order asked, as many as fit in a reply."""
    unfinished: dict[str, State]


class Exclusion(Request):
    reason: Text
