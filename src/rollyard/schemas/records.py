"""What is recorded of a rollout."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollyard.schemas.base import JsonObject, Metric, Number, Reply, Request, Stage
from rollyard.schemas.deferred import Deferring, source_of

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
FailureKind = Literal["agent", "timeout", "verifier", "model", "infrastructure"]
LogprobsKind = Literal["raw", "processed"]
BreakCause = Literal[
    "history_edited", "reasoning_dropped", "retokenized", "tools_changed", "new_conversation", "resampled"
]


class Result(Request):
    """What an agent or a verifier reports."""

    reward: Number | None = None
    output: Any = None
    # A plain default would be deep-copied for each result.
    metrics: dict[str, Metric] = Field(default_factory=dict, json_schema_extra={"default": {}})
    """One that is NaN, infinite or null is left out of the record, with a note on the attempt."""


class Failure(Reply):
    kind: FailureKind
    message: str
    """The cause on the first line, then any advice, then the end of the log."""


class PolicySpan(Reply):
    """The tokens from `start` to `end` were sampled by one call, from the weights of `version`."""

    start: int
    end: int
    version: int | None


class RoutedExperts(Reply):
    """The experts that a mixture-of-experts model chose, for each token from position `start` on."""

    start: int
    shape: tuple[int, int, int]
    """Tokens, layers, and experts for each token."""
    dtype: Literal["uint8", "uint16"]
    data: str
    """The array's bytes, little-endian and row by row, in base64."""


class ModelCall(Deferring):
    """One call through the gateway."""

    kind: Literal["model_call"] = "model_call"
    dialect: str = "chat"
    """The API that the agent used: chat, completions, responses, messages or gemini."""
    request: JsonObject
    """As the agent sent it."""
    response: JsonObject
    """As the agent received it."""
    dropped_fields: list[str] = []
    """What the request asked for that the engine was not told of, such as a hosted tool."""
    auxiliary: str | None = None
    """The entry of the job's `auxiliaryModels` that it was for. Null for a call to the policy."""
    status: int = 200
    choice: int = 0
    """A call with several choices is one step for each."""
    prompt_token_ids: list[int] | None = None
    image_digests: list[str] | None = None
    """A hash for each image of the prompt, in order. Null if they were not recorded."""
    completion_token_ids: list[int] | None = None
    completion_token_texts: list[str] | None = None
    """How the engine spelled each sampled token. For reading only: part of a character has no true spelling."""
    logprobs: list[float | None] | None = None
    logprobs_kind: LogprobsKind | None = None
    """`raw` are from before temperature and the other sampling settings, and `processed` from after."""
    routed_experts: RoutedExperts | None = None
    """Positions count from the start of the prompt. Those that an earlier call covers are left out."""
    policy_version: int | None = None
    """The oldest that sampled any of its tokens."""
    policy_versions: list[PolicySpan] = []
    """Within `completion_token_ids`, if the weights changed during the call. Otherwise empty."""
    truncated: bool = False
    """A length limit cut the reply."""
    break_cause: BreakCause | None = None
    """Why its prompt does not continue the tokens of an earlier call. Null if it does, and for the first call."""
    trainable: bool
    untrainable_reason: str | None = None
    engine: str | None = None
    model: str | None = None
    """The engine's name for the model that answered, and after a colon the adapter's."""
    sampling: JsonObject = {}
    """Every sampling setting that the engine was given."""
    seconds: float | None = None

    @model_validator(mode="after")
    def _derive_truncated(self) -> Self:
        if "truncated" not in self.model_fields_set:
            self.truncated = was_truncated(self.response, self.choice)
        return self


def was_truncated(response: JsonObject, choice: int) -> bool:
    """Whether a reply, in any dialect, says that a length limit cut it. For steps stored without `truncated`."""
    match response:
        case {"choices": list(choices)} if 0 <= choice < len(choices):
            return isinstance(choices[choice], dict) and choices[choice].get("finish_reason") == "length"
        case {"candidates": list(choices)} if 0 <= choice < len(choices):
            return isinstance(choices[choice], dict) and choices[choice].get("finishReason") == "MAX_TOKENS"
        case {"stop_reason": "max_tokens"} | {"incomplete_details": {"reason": "max_output_tokens"}}:
            return True
    return False


class EnvStep(Request):
    """One transition: `action`, taken on `observation`, led to `next_observation` and `reward`."""

    kind: Literal["env_step"] = "env_step"
    observation: Any = None
    action: Any = None
    reward: Number | None = None
    next_observation: Any = None
    terminated: bool = False
    truncated: bool = False
    info: JsonObject = {}


class Event(Request):
    """Anything else that an agent wants on record."""

    kind: Literal["event"] = "event"
    name: str
    data: Any = None


Step = Annotated[ModelCall | EnvStep | Event, Field(discriminator="kind")]


def any_truncated(steps: list[Step]) -> bool:
    return any(isinstance(step, ModelCall) and step.truncated and not step.auxiliary for step in steps)


class Rollout(Deferring):
    """One sample of one task."""

    id: str
    job: str
    job_id: str
    namespace: str | None = None
    """Its job's."""
    task_id: str
    group_id: str
    sample: int
    split: str
    state: State
    attempt: int
    """The number of the last agent attempt, from 1; 0 before the first."""
    stop_reason: str | None
    """Why the last agent attempt ended: completed, crashed, timeout, or limit when a cap refused a model call."""
    truncated: bool = False
    """A length limit cut one of the last agent attempt's replies."""
    error: Failure | None
    input: JsonObject
    """The task's whole row, hidden fields included."""
    output: Any
    verifier_output: Any = None
    """The `output` that the verifier reported, such as a judge's reasons. Null unless the rollout succeeded."""
    reward: float | None
    metrics: dict[str, float]
    artifacts: dict[str, int] = {}
    """The size of each file kept from the last attempt of either stage. `get_artifact` has their content."""
    policy_version: int | None = None
    """The oldest version that answered one of the last agent attempt's model calls."""
    sequence: int | None = None
    """Its place in the order in which the job's rollouts finished, from 1."""
    finished_at: datetime | None = None
    excluded: str | None = None
    """Why it must not be trained on, if `exclude_rollout` was called for it."""
    kept_from: str | None = None
    """The id of the earlier job's rollout that really ran, if `keepSuccessesOf` copied this one."""
    steps: list[Step]
    """The last agent attempt's steps; empty when they were not asked for."""

    @model_validator(mode="after")
    def _derive_truncated(self) -> Self:
        """For an attempt that was stored without the flag."""
        if not source_of(self, "steps") and any_truncated(self.steps):
            self.truncated = True
        return self


class AttemptRecord(Deferring):
    """One try at one stage of a rollout."""

    stage: Stage
    attempt: int
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None = None
    error: Failure | None = None
    result: Result | None = None
    notes: list[str] = []
    """What was left out of its result, and why."""
    log: str = ""
    """The end of what it printed."""
    steps: list[Step]


class SearchHit(Reply):
    """The first place in a rollout that has the text that was searched for, from the last attempt back."""

    attempt: int | None
    """Its place among the attempts of both stages, from 1. Null for the error of a job that was stopped."""
    part: str
    """One of steps, output, error and log."""
    excerpt: tuple[str, str, str]
    """What comes just before the text, the text as it is written there, and what follows."""


class RolloutPage(Reply):
    rollouts: list[Rollout]
    cursor: str | None
    """Pass it back for the next page; null on the last."""
    hits: dict[str, SearchHit] = {}
    """By rollout id, if the filter `search` was given."""
