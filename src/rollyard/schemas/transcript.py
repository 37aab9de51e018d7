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
    first_sequence: int | None = Field(None, ge=0)
    """With `tokens`, asks for a page of the sequences that starts at this one, from 0. By default, all of them."""


class CallOutline(Reply):
    kind: Literal["model_call"] = "model_call"
    status: int
    prompt_tokens: int | None
    completion_tokens: int | None
    policy_version: int | None
    untrainable_reason: str | None
    truncated: bool = False
    """A length limit cut the reply."""
    seconds: float | None
    request: JsonObject | None
    response: JsonObject | None
    """These two only of a call that is in no conversation, such as one that failed."""


class ToolCallPlace(Reply):
    """The tool call at `turns[turn].message.tool_calls[call]`."""

    turn: int
    call: int


class Turn(Reply):
    message: JsonObject
    """In chat format, whichever dialect the agent used."""
    step: int | None
    """The index of the step that sampled it. Null for context."""
    answers: ToolCallPlace | None = None
    """The call that a tool's result belongs to."""
    dropped: list[int] = []
    """The earlier turns that the agent took out of the context before it asked for this reply."""
    inserted: bool = False
    """The agent put it among the earlier turns, as it would a summary of those that it dropped."""


class Dialogue(Reply):
    tools: list[JsonObject]
    turns: list[Turn]
    auxiliary: str | None = None
    """The auxiliary model that replied in it. Null for the policy."""


class AddedTurns(Reply):
    """Places in `conversations[conversation].turns`."""

    conversation: int
    turns: list[int]


class TokenRun(Reply):
    """Neighbouring tokens of a sequence: what one step sampled, with loss mask 1, or context, with mask 0."""

    step: int | None = None
    token_ids: list[int]
    texts: list[str] | None = None
    logprobs: list[float] | None = None
    added: AddedTurns | None = None
    """Of context: the messages that it was rendered from, if they are known."""
    text: str | None = None
    """Of context: its ids as the model's tokenizer decodes them, if the server has that tokenizer."""


class SequenceOutline(Reply):
    tokens: int
    sampled: int
    break_cause: str | None
    """Why it continues no earlier sequence. Null for the first."""
    why: str | None
    advice: str | None
    """These two put the cause, and how to avoid it, in words."""


class Sample(Reply):
    id: str
    state: State
    reward: float | None
    excluded: str | None = None


class Transcript(Reply):
    rollout: Rollout
    attempts: list[AttemptRecord]
    """These and the rollout come without their steps."""
    attempt: int | None
    """The place in `attempts` of the one that the rest is about."""
    not_trained: str | None = None
    """Why no trainer is given this attempt's tokens."""
    steps: list[Annotated[CallOutline | EnvStep | Event, Field(discriminator="kind")]]
    conversations: list[Dialogue]
    sequences: list[list[TokenRun]]
    """Empty unless `tokens` was asked for."""
    sequence_outlines: list[SequenceOutline] = []
    """Of every sequence, even if only a page of them was asked for."""
    sequences_per_page: int | None = None
    """Null unless `first_sequence` was given."""
    group: list[Sample]
