"""Who may have which sandbox, and what its provider and the judge are told of it."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.sandboxes import Container, NewSandbox, SandboxState, WantedSandbox, WantedSandboxes
from rollyard.schemas.spec import Sandboxes
from rollyard.store.jobs.lifecycle import Jobs, StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.keys import AttemptId, rollout_id
from rollyard.store.redis.wakes import Wakes
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.sandboxes import keys
from rollyard.store.sandboxes.records import Records, check_usable, new_sandbox
from rollyard.store.sandboxes.state import TAG, Owner, SandboxFault, StoredSandbox
from rollyard.store.steps.model_calls import Calls

_MAX_CONTAINER_BYTES = 128 << 10
_JOBS_SETTING = "the job's spec.sandboxes"
_SERVERS_SETTING = "the server's ROLLYARD_SANDBOXES (the chart's `sandboxes`)"
_CONTAINER_GONE = "the container that its agent ran in has gone"


class Offer(NamedTuple):
    """What the server's settings say of sandboxes."""

    for_admin: Sandboxes
    isolated: bool
    namespace: str | None = None
    """Of its warm sandboxes, and of a client's that names none."""


class SandboxRequests:
    def __init__(self, records: Records, jobs: Jobs, reader: Reader, calls: Calls, wakes: Wakes, offer: Offer) -> None:
        self.records = records
        self._jobs = jobs
        self._reader = reader
        self._calls = calls
        self._wakes = wakes
        self._offer = offer

    async def start_for_client(self, asked: NewSandbox, namespace: str | None, team: str | None) -> SandboxState:
        allowed = self._offer.for_admin
        check_image(asked.container.image, allowed, _SERVERS_SETTING)
        owner = Owner.client(asked.id, team)
        return self._state(await self._start(owner, asked, team or namespace or self._offer.namespace, allowed))

    async def start_for_attempt(self, job: StoredJob, attempt: AttemptId, asked: NewSandbox) -> SandboxState:
        await self._reader.live_state(attempt)
        if job.spec.shares_container:
            message = "an attempt of a job with verifier.sameContainer runs in a sandbox, and cannot start another"
            raise RollyardError(message, ErrorCode.FORBIDDEN)
        allowed = job.spec.sandboxes or Sandboxes()
        check_image(asked.container.image, allowed, _JOBS_SETTING)
        return self._state(await self._start(Owner.attempt(attempt), asked, job.namespace, allowed))

    async def start_container(
        self,
        job: StoredJob,
        attempt: AttemptId,
        container: Container,
        wait_seconds: float,
        pod_template: JsonObject | None = None,
    ) -> SandboxState:
        """The sandbox of an agent's attempt under verifier.sameContainer. Every call gives the same one."""
        owner = Owner.container(attempt, (await self._reader.live_state(attempt)).last_agent_try)
        asked = NewSandbox(id="0" * 32, container=container, wait_seconds=wait_seconds)
        return self._state(await self._start(owner, asked, job.namespace, None, pod_template), attempt.fence)

    async def find_container(self, job: StoredJob, attempt: AttemptId) -> SandboxState:
        """The sandbox in which the agent of a verifier's attempt ran."""
        rollout = await self._reader.live_state(attempt)
        _, sandbox = await self.records.of_owner(Owner.container(attempt, rollout.last_agent_try))
        if sandbox is None:
            raise RollyardError(_CONTAINER_GONE, ErrorCode.SANDBOX_LOST)
        return self._state(check_usable(sandbox), attempt.fence)

    async def by_key(self, key: str) -> tuple[str, StoredSandbox | None]:
        """The id that a key names, and that sandbox unless it has ended."""
        sandbox_id, fence = keys.claims(key)
        if not (sandbox := await self.records.get(sandbox_id)):
            return sandbox_id, None
        keys.verify(sandbox, key)
        if fence:
            owner = Owner.parse(sandbox["owner"])
            await self._reader.live_state(AttemptId(owner.job_id, owner.number, fence))
        return sandbox_id, sandbox

    async def faults(
        self, job: StoredJob, live: dict[AttemptId, StoredRollout]
    ) -> dict[AttemptId, SandboxFault | None]:
        """For the judge."""
        if not job.spec.sandboxes and not job.spec.shares_container:
            return {}
        found = await asyncio.gather(*(self._fault(job, attempt, rollout) for attempt, rollout in live.items()))
        return dict(zip(live, found, strict=True))

    async def _fault(self, job: StoredJob, attempt: AttemptId, rollout: StoredRollout) -> SandboxFault | None:
        is_container = job.spec.shares_container
        owner = Owner.container(attempt, rollout.last_agent_try) if is_container else Owner.attempt(attempt)
        fault, sandbox = await self.records.of_owner(owner)
        if fault:
            kind, cause = fault
            return SandboxFault(cause, refused=kind == "refused")
        if is_container and attempt.stage == "verifier" and not sandbox:
            return SandboxFault(_CONTAINER_GONE)
        return None

    async def release(self, job: StoredJob, ended: list[AttemptId]) -> None:
        """Free the places of attempts that are over, sooner than the upkeep would."""
        if job.spec.sandboxes:
            with suppress(RollyardError):
                await self.records.end_owners(map(Owner.attempt, ended))

    async def wanted(self, version: str | None, wait_seconds: float, *, changes: bool = False) -> WantedSandboxes:
        """What should exist, once that is other than `version` or the time is up."""
        async for _ in self._wakes.on_change(TAG, "wanted", wait_seconds):
            if await self.records.version() != version:
                break
        version, starting, running, ended = await self.records.wanted(version if changes else None)
        found = await asyncio.gather(*map(self._to_start, starting))
        if ended is not None:
            ended += [sandbox["id"] for sandbox, wanted in zip(starting, found, strict=True) if wanted is None]
        return WantedSandboxes(version=version, to_start=[each for each in found if each], running=running, ended=ended)

    async def _to_start(self, sandbox: StoredSandbox) -> WantedSandbox | None:
        owner = Owner.parse(sandbox["owner"])
        template = jsontext.loads(sandbox["pod_template"]) if "pod_template" in sandbox else await self._template(owner)
        if template is None:
            return None
        return WantedSandbox(
            id=sandbox["id"],
            container=Container.model_validate_json(sandbox["container"]),
            secret=sandbox["secret"],
            namespace=sandbox.get("namespace"),
            job_id=owner.job_id or None,
            rollout_id=rollout_id(owner.job_id, owner.number) if owner.kind == "container" else None,
            pod_template=template,
        )

    async def _template(self, owner: Owner) -> JsonObject | None:
        """None if its job has been deleted."""
        if not owner.job_id:
            return self._offer.for_admin.pod_template
        if not (job := await self._jobs.by_id(owner.job_id)):
            return None
        if owner.kind == "container":
            return job.spec.pod_template
        return job.spec.sandboxes.pod_template if job.spec.sandboxes else {}

    async def _start(
        self,
        owner: Owner,
        asked: NewSandbox,
        namespace: str | None,
        allowed: Sandboxes | None,
        pod_template: JsonObject | None = None,
    ) -> StoredSandbox:
        new = new_sandbox(owner, asked.container, namespace)
        new["request"] = asked.id
        if pod_template is not None:
            new["pod_template"] = jsontext.dumps(pod_template).decode()
        if len(new["container"].encode()) > _MAX_CONTAINER_BYTES:
            message = f"a sandbox's image and variables are over the limit of {_MAX_CONTAINER_BYTES >> 10} KiB"
            raise RollyardError(message, ErrorCode.TOO_LARGE)
        image = asked.container.image
        pool = None
        if allowed and asked.container == Container(image=image):
            pool = Owner.warm(owner.job_id, namespace, image, allowed.pod_template)
        limit, per_owner = (allowed.limit, allowed.per_attempt) if allowed else (0, 1)

        sandbox = await self.records.take(new, pool, limit, per_owner)
        if sandbox is None:
            message = f"this attempt has {per_owner} sandboxes: close one, or raise perAttempt in {_JOBS_SETTING}"
            raise RollyardError(message, ErrorCode.LIMIT_REACHED)
        if sandbox["container"] != new["container"]:
            raise RollyardError(f"request {asked.id} was for another container: use a new id", ErrorCode.CONFLICT)
        if check_usable(sandbox)["state"] == "running" or not asked.wait_seconds:
            return sandbox

        async with self._clock_stopped(owner, asked.wait_seconds):
            async for _ in self._wakes.on_change(TAG, f"{owner}|{asked.id}", asked.wait_seconds):
                # With room for no new one, so that one which has been removed meanwhile is not started again.
                sandbox = check_usable(await self.records.take(new, pool, limit, per_owner=0))
                if sandbox["state"] == "running":
                    break
        return sandbox

    @asynccontextmanager
    async def _clock_stopped(self, owner: Owner, seconds: float) -> AsyncIterator[None]:
        """A wait for a node or a place is no part of an attempt's time. A container's attempt has yet to begin."""
        if owner.kind != "attempt":
            yield
            return
        await self._calls.stop_clock(owner.attempt_id(), math.ceil(seconds))
        try:
            yield
        finally:
            with suppress(RollyardError):
                # A sandbox that the attempt still waits for is a fault, so the last to be ready starts the clock.
                fault, _ = await self.records.of_owner(owner)
                if not fault:
                    await self._calls.stop_clock(owner.attempt_id(), 0)

    def _state(self, sandbox: StoredSandbox, fence: str = "") -> SandboxState:
        owner = Owner.parse(sandbox["owner"])
        waiting_for = None
        if sandbox["state"] == "queued":
            setting = _JOBS_SETTING if owner.job_id else _SERVERS_SETTING
            waiting_for = f"a place: as many sandboxes are in use as `limit` allows, in {setting}"
        elif sandbox["state"] == "starting":
            waiting_for = sandbox.get("message", "the operator to start it" if self._offer.isolated else "its daemon")
        return SandboxState(
            id=sandbox["id"],
            ready=sandbox["state"] == "running",
            key=keys.issue(sandbox, fence),
            isolated=self._offer.isolated,
            waiting_for=waiting_for,
            renew_seconds=self.records.renew_seconds if owner.kind == "client" else None,
        )


def check_image(image: str, allowed: Sandboxes, setting: str) -> None:
    if any(image == warm.image for warm in allowed.warm):
        return
    # Only `*` is a wildcard.
    patterns = (pattern.replace("[", "[[]").replace("?", "[?]") for pattern in allowed.images)
    if not any(fnmatchcase(image, pattern) for pattern in patterns):
        message = f"a sandbox of image {image[:300]!r} is not allowed: add it to `images` in {setting}"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
