"""The protocols of sandboxes: between an owner and the server, and between the server and whatever starts them."""

import uuid
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollyard.schemas.base import JsonObject, Reply, Request
from rollyard.schemas.runner import Wait
from rollyard.schemas.spec import Command, EnvName, Text, Word

SandboxId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Folder = Annotated[Word, Field(min_length=1, max_length=4096)]


class Container(Request):
    """What a sandbox runs in. A warm sandbox serves only a request that sets nothing but the image."""

    image: Text
    cpus: float | None = Field(None, gt=0, allow_inf_nan=False)
    memory_mb: int | None = Field(None, ge=1)
    storage_mb: int | None = Field(None, ge=1)
    entrypoint: bool = False
    """Also run the image's own command, in a second container on the same network."""
    entrypoint_env: dict[EnvName, Word] = {}


class NewSandbox(Request):
    id: SandboxId = Field(default_factory=lambda: uuid.uuid4().hex)
    """The request is repeated with the same id until the sandbox is ready."""
    container: Container
    wait_seconds: Wait = 0


class SandboxState(Reply):
    id: str
    """Names it in the routes. It need not be the request's, since a warm sandbox has one already."""
    ready: bool
    key: str
    """For this sandbox's own routes, and for nothing else."""
    isolated: bool = True
    """False on one machine, where it is a folder and its commands run as the server's user."""
    waiting_for: str | None = None
    renew_seconds: float | None = None
    """How often its owner must renew it. Null for an attempt's, which lasts as long as the attempt."""


class Exec(Request):
    id: SandboxId = Field(default_factory=lambda: uuid.uuid4().hex)
    """A repeat of the same id waits for the same run, so a command is never run twice."""
    command: Command
    folder: Folder | None = None
    """By default the image's working directory, which a relative folder is also under."""
    user: Text | None = None
    """A name or a number, and optionally a colon and a group."""
    env: dict[EnvName, Word] = {}
    merge_output: bool = False
    """Give stderr as a part of stdout, in the order in which the two were written."""
    timeout_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    wait_seconds: Wait = 0


class ExecResult(Reply):
    """How a command ended."""

    exit_code: int
    """As a shell gives it: 128 and the number of a signal that killed it, or 127 if there is no such program."""
    stdout: str
    stderr: str
    started: bool = True
    """False if the program could not be run. `stderr` says why."""
    timed_out: bool = False
    truncated: bool = False
    """One of the two outputs was over the limit, and its middle is left out."""


class WantedSandbox(Reply):
    id: str
    container: Container
    secret: str
    """What its daemon asks of every request."""
    namespace: str | None
    job_id: str | None
    rollout_id: str | None = None
    """Set for the container that a rollout's agent and verifier share."""
    pod_template: JsonObject


class WantedSandboxes(Reply):
    """All that should exist. Any other is to be removed."""

    version: str
    """Changes whenever the rest does."""
    to_start: list[WantedSandbox]
    """Those that have yet to be reported as running."""
    running: list[str]
    ended: list[str] | None = None
    """Unless this is null, the reply has only those that have changed, and these are the ones to remove."""


class SandboxReport(Request):
    id: SandboxId
    state: Literal["waiting", "running", "refused", "lost"]
    """`refused`: it can never start, as when there is no such image."""
    address: str | None = Field(None, pattern=r"^([-.0-9A-Za-z]+|\[[:.0-9A-Fa-f]+\]):[0-9]{1,5}$")
    """The host and port of a running one's daemon."""
    message: str | None = None

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.state == "running" and not self.address:
            raise ValueError("a running sandbox needs an address")
        return self


class SandboxReports(Request):
    reports: list[SandboxReport]
