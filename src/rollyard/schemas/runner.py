"""The protocol between the server and whatever runs attempts: lease, heartbeat, finish."""

import uuid
from typing import Annotated, Any, Literal

from pydantic import Field

from rollyard.common.limits import MAX_ATTEMPT_STEPS
from rollyard.schemas.base import JsonObject, Reply, Request, Stage
from rollyard.schemas.records import EnvStep, Event

MAX_BATCH = 256
MAX_WAIT_SECONDS = 30
Wait = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)]


class LeaseRequest(Request):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, max_length=64)
    """A repeat of the same id gets the leases that the first got, so a lost reply strands none."""
    limit: int = Field(1, ge=0, le=MAX_BATCH)
    """0 starts nothing, and never waits. A runner that hung up on a request repeats it so, to learn what it got."""
    stage: Stage | None = None
    """By default both, verifiers first. A key for one stage always gets that stage."""
    wait_seconds: Wait = 0
    expires: bool = True
    """False for a runner that tracks its attempts some other way than by heartbeat. Needs the admin key."""


class HarborFolders(Reply):
    """Those of a Harbor task's folders that this stage gets, each as a gzipped tar file in base64."""

    solution: str | None = None
    tests: str | None = None


class Lease(Reply):
    """The right to run one attempt."""

    id: str
    """Names the attempt, and ends in its random fencing token."""
    rollout_id: str
    task_id: str
    sample: int
    split: str
    stage: Stage
    attempt: int
    image: str | None
    command: list[str]
    setup: list[str] | None = None
    workspace: str | None = None
    """A folder to copy. The attempt runs in the copy, with a home of its own."""
    preload: list[str] | None = None
    """Python modules. The attempt is forked from an interpreter that has imported them."""
    artifacts: list[str] = []
    """For an agent, the files to upload when it ends. For a verifier, those to download before it starts."""
    transcript: bool = False
    """Whether to download /v1/attempt/transcript before it starts."""
    env: dict[str, str]
    """The job's variables for this stage. The runner adds those of the agent's contract."""
    env_urls: dict[str, str] = {}
    """More variables, each a path on the server. The runner puts the URL that the attempt reaches it by in front."""
    input: str
    """JSON text, to be handed over byte for byte."""
    timeout_seconds: int
    token: str
    """For /v1/attempt."""
    model: str | None
    model_key: str | None
    """For the gateway; null when the job has no model."""
    folder: str | None = None
    """Where the command starts, if not in the image's working directory."""
    user: str | None = None
    harbor: HarborFolders | None = None
    """Null unless its task is a Harbor task."""


class Leases(Reply):
    leases: list[Lease]
    heartbeat_seconds: float
    """How often to send heartbeats."""
    job_finished: bool


class ContainerRequest(Request):
    attempt: str
    """The id of its lease. The request is repeated until the container is ready."""
    wait_seconds: Wait = 0


class RolloutContainer(Reply):
    """The sandbox in which both of a rollout's stages run."""

    id: str
    key: str
    """For the sandbox's routes, while the attempt that asked is live."""
    ready: bool
    isolated: bool
    """False if it is a folder on the server's machine, and not a pod."""
    variables: list[str] = []
    """The names of those that the job's pod template sets in it."""


class Heartbeat(Request):
    ids: list[str] = Field(max_length=4 * MAX_BATCH)


class LiveAttempts(Reply):
    held_seconds: dict[str, float]
    """For each attempt that is still live, time to add to its timeout. One that is missing is over: stop it."""


class Report(Request):
    """How an attempt ended. The server judges what that means."""

    id: str
    ending: Literal["exited", "timeout", "lost", "released", "unrunnable"] = "exited"
    """`lost`: the platform failed it. `released`: it was given back unfinished, which costs it no retry.
    `unrunnable`: its task can never run, as when there is no such image, so its rollout fails at once."""
    exit_code: int | None = None
    result: str | None = None
    """The result file's text; null or blank when none was written."""
    message: str | None = None
    """What the runner knows of the cause, such as an eviction. With `exited`, it fails the attempt."""
    log: str = ""
    run_seconds: float | None = Field(None, ge=0, allow_inf_nan=False)
    """How long the program itself ran; null if it could not be started."""
    timeout_seconds: int | None = Field(None, ge=1)
    """Its lease's, which for a Harbor task is the task's own. By default, the job's."""
    blocked_seconds: float = Field(0, ge=0, allow_inf_nan=False)
    """Under Session, the most that other sessions kept it from running, at a stretch or within a few seconds."""


class Reports(Request):
    reports: list[Report] = Field(max_length=MAX_BATCH)


class Finished(Reply):
    refused: list[str]
    """Attempts that were over already. Their reports changed nothing."""


class Waiting(Request):
    """What waits for room in the cluster. It replaces what was said before."""

    attempts: dict[Stage, Annotated[int, Field(ge=0, le=2**31)]] = {}
    """How many live attempts have no pod, or one that has no node."""
    message: str | None = Field(None, max_length=4096)


class JobFailure(Request):
    message: str = Field(min_length=1)


Scope = Literal["tasks", "agent", "verifier", "runner"]


class KeyRequest(Request):
    scope: Scope
    """`tasks` adds tasks and closes; `agent` and `verifier` run that stage's attempts; `runner` runs both."""


class Key(Reply):
    key: str


class AttemptInfo(Reply):
    """What an attempt may know of itself."""

    rollout_id: str
    task_id: str
    sample: int
    split: str
    stage: Stage
    attempt: int
    artifacts: list[str]
    """As in the lease."""
    input: dict[str, Any]


class ConversationOutline(Reply):
    positions: list[int]
    """Where its messages are in the transcript's `messages`."""
    tools: list[JsonObject]


class VerifierTranscript(Reply):
    """What the last agent attempt and the policy said."""

    messages: list[JsonObject]
    """In chat format: each conversation in turn, less the history that it repeats from earlier ones."""
    conversations: list[ConversationOutline]
    """In the order in which they began."""
    left_out: list[str]
    """For each call that is in no conversation, such as one that was refused, the reason."""


class StepBatch(Request):
    steps: list[Annotated[EnvStep | Event, Field(discriminator="kind")]] = Field(
        min_length=1, max_length=MAX_ATTEMPT_STEPS
    )
    id: str = ""
    """A post with the same id and steps as an earlier one is taken as its retry. Vary it to record both."""


class Stored(Reply):
    stored: bool
    """False when this was a repeat."""
