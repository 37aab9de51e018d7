"""One attempt at a rollout, arranged for reading."""

from typing import Annotated, Literal

from pydantic import Field

from rollyard.schemas.base import JsonObject, Namespace, Reply, Request
from rollyard.schemas.records import AttemptRecord, EnvStep, Event, Rollout, State


class TranscriptQuery(Request):
    namespace: Namespace | None = None
    attempt: int | None = Field(None, ge=1)
    """A place in `attempts`, from 1. By default the agent's last."""
    tokens: bool = False


class CallOutline(Reply):
    kind: Literal["model_call"] = "model_call"
    status: int
    prompt_tokens: int | None
    completion_tokens: int | None
    policy_version: int | None
    untrainable_reason: str | None
    seconds: float | None
    request: JsonObject | None
    response: JsonObject | None
    """These two only of a call that is in no conversation, such as one that failed."""


class Turn(Reply):
    message: JsonObject
    """In chat format, whichever dialect the agent used."""
    step: int | None
    """The index of the step that sampled it. Null for context."""


class Dialogue(Reply):
    tools: list[JsonObject]
    turns: list[Turn]
    auxiliary: str | None = None
    """The auxiliary model that replied in it. Null for the policy."""


class TokenRun(Reply):
    """Neighbouring tokens of a sequence: what one step sampled, with loss mask 1, or context, with mask 0."""

    step: int | None = None
    token_ids: list[int]
    texts: list[str] | None = None
    logprobs: list[float] | None = None


class Sample(Reply):
    id: str
    state: State
    reward: float | None


class Transcript(Reply):
    rollout: Rollout
    attempts: list[AttemptRecord]
    """These and the rollout come without their steps."""
    attempt: int | None
    """The place in `attempts` of the one that the rest is about."""
    steps: list[Annotated[CallOutline | EnvStep | Event, Field(discriminator="kind")]]
    conversations: list[Dialogue]
    sequences: list[list[TokenRun]]
    """Empty unless `tokens` was asked for."""
    group: list[Sample]
