"""A rollout's stored state: the JSON that the scripts load, change and save. Times are milliseconds, by Redis's clock.

A field that is not required is absent until it has a value, since that is how Lua writes `nil`.
"""

from typing import Literal, NotRequired, Required, TypedDict

from rollyard.schemas.base import Stage
from rollyard.schemas.records import State


class AttemptState(TypedDict, total=False):
    stage: Required[Stage]
    started: Required[int]
    ended: int
    ran: int
    """How long the program itself ran, as its runner reported."""
    model: int
    """How long it had a model call pending. Calls at once count once."""

    entries: int
    """How many entries of steps it has stored. An entry is one post, or one model call."""
    steps: int
    bytes: int
    marks: dict[str, Literal["unreceived", "doubted"]]
    """By entry: the model calls whose replies the agent may not have received."""
    posted: bool
    """It has posted a result."""
    artifacts: dict[str, int]
    """The size of each."""

    calls: int
    """Model calls that were answered, those of auxiliary models aside."""
    tokens: int
    """What those sampled."""
    truncated: bool
    """A length limit has cut one of them."""
    capped: bool
    """A cap or a limit has refused a model call."""
    note_bytes: int
    """While it is live: what its notes add to its job's `bytes`."""
    over_quota: bool
    """Its namespace's quota has refused a model call or a post."""
    weights: dict[str, int]
    """The versions that answered, each under the model's count of loads at the time."""
    held: int
    """Time spent waiting for weight updates or for sandboxes, which is added to its timeout."""

    # The rest are removed when the attempt ends.
    fence: str
    """The stage and a token. Every write must name it."""
    outage: int
    """The job's total time of outage when the attempt started."""
    pending: int
    """Model calls that have no outcome yet."""
    pending_auxiliary: int
    """Those of them that are for auxiliary models."""
    asked: int
    """When `pending` last changed, while it is above 0."""
    held_until: int
    """The end of the wait that `held` already includes."""
    endpoints: dict[str, str]
    """The id of the endpoint that it uses: under "" for its own model, and under its name for an auxiliary one."""


class RolloutState(TypedDict):
    state: State
    stage: Stage
    group: int
    """The number of its group's first rollout."""
    size: int
    """How many rollouts the group has."""
    position: int
    """The group's place among the job's."""
    split: str
    """As `keys.split_key` gives it."""
    priority: int
    added: int
    tries: NotRequired[list[AttemptState]]
    """The attempts of both stages, oldest first."""
    spent_agent: NotRequired[int]
    spent_verifier: NotRequired[int]
    spent_lost: NotRequired[int]
    """How many attempts have counted against each budget."""

    # The rest are set when it finishes.
    finished: NotRequired[int]
    sequence: NotRequired[int]
    """Its place in the job's finishing order."""
    reward: NotRequired[str]
    """As text, since Lua would round it."""
    swept: NotRequired[bool]
    """It was cut short, so its last attempt has no ending."""
    stop_message: NotRequired[str]
    """Why, if that was in the job that it was copied from. Otherwise its own job has the message."""
    straggler: NotRequired[bool]
    kept_from: NotRequired[str]
    """The id of the rollout that really ran, if this one is a copy of its success."""
