"""A sandbox's stored state, which the scripts load, change and save. Times are milliseconds, by Redis's clock."""

import hashlib
from typing import Literal, NamedTuple, NotRequired, Self, TypedDict, cast

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.store.redis.keys import AttemptId

TAG = "sandboxes"

OwnerKind = Literal["attempt", "container", "client", "warm"]


class Owner(NamedTuple):
    """What a sandbox ends with."""

    kind: OwnerKind
    job_id: str = ""
    """Empty for a client, and for the server's warm pools."""
    number: int = 0
    """The rollout of an attempt or a container."""
    name: str = ""

    @classmethod
    def attempt(cls, attempt: AttemptId) -> Self:
        return cls("attempt", attempt.job_id, attempt.number, attempt.fence)

    @classmethod
    def container(cls, attempt: AttemptId, agent_try: int | None) -> Self:
        """One run of a rollout's agent, together with the verifiers of that run."""
        return cls("container", attempt.job_id, attempt.number, str(agent_try))

    @classmethod
    def client(cls, request_id: str, team: str | None) -> Self:
        """`team` is the namespace of a team's caller. With it, no team can repeat another's request and get its key."""
        return cls("client", name=f"{team}/{request_id}" if team else request_id)

    @classmethod
    def warm(cls, job_id: str, namespace: str | None, image: str, pod_template: JsonObject) -> Self:
        digest = hashlib.sha256(jsontext.dumps([namespace, image, pod_template])).hexdigest()
        return cls("warm", job_id, name=digest[:16])

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, job_id, number, name = text.split(":")
        return cls(cast(OwnerKind, kind), job_id, int(number), name)

    def attempt_id(self) -> AttemptId:
        return AttemptId(self.job_id, self.number, self.name)

    def __str__(self) -> str:
        return f"{self.kind}:{self.job_id}:{self.number}:{self.name}"


class SandboxFault(NamedTuple):
    cause: str
    refused: bool = False
    """It can never start, so another attempt would fare no better."""


class StoredSandbox(TypedDict):
    id: str
    state: Literal["queued", "starting", "running", "refused", "lost"]
    """`queued`: it waits for a place. One that is refused or lost stays until its owner closes it or ends."""
    owner: str
    request: NotRequired[str]
    """The id under which its owner asked for it. A warm one has none."""
    container: str
    """A `Container`, as JSON text, which Lua would change."""
    namespace: NotRequired[str]
    pod_template: NotRequired[str]
    """As JSON text, where it is not the one that its job or the server gives."""
    signer: str
    """Signs its owner's key."""
    secret: str
    """What its daemon asks of the server."""
    address: NotRequired[str]
    message: NotRequired[str]
    """What it waits for, or why it was refused or lost."""
    turn: NotRequired[int]
    """Its place in the queue."""
    delivered: NotRequired[bool]
    """Its owner has been told that it is ready."""
    failures: NotRequired[int]
    """How many warm ones failed in a row before this one."""
    retry_at: NotRequired[int]
    """When a warm one that has failed is replaced."""
