"""Creating, finding, changing and ending jobs."""

import asyncio
import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import JOB_ID, JobChange, NewJob
from rollyard.schemas.spec import MUTABLE_FIELDS, JobSpec
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, RedisFullError
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.shared_reads import SharedReads
from rollyard.store.rollouts import metrics

_CREATE = Script("jobs/create_job", when_full=False)
_SET_NAMESPACE = Script("jobs/set_namespace")
_CHANGE = Script("jobs/change_job")
_STOP = Script("jobs/stop_job")
_SWEEP = Script("jobs/sweep")
_CANCEL = Script("jobs/cancel_rollouts")
_EXCLUDE = Script("jobs/exclude_rollout")
_PROBE_ROOM = Script("jobs/probe_room", when_full=False)

_SWEEP_SIZE = 50
_CACHE_SECONDS = 2
_CACHE_SIZE = 1024
_CANDIDATES_SHOWN = 10


@dataclass(frozen=True)
class StoredJob:
    """What never changes about a job, except that one with no namespace can be given one."""

    id: str
    name: str
    namespace: str | None
    spec: JobSpec
    secret: bytes
    """Signs the job's keys and tokens, which therefore end with it."""
    by_team: bool
    """A team created it over HTTP, so neither Kubernetes nor the admin has checked what it runs."""

    def check_namespace(self, namespace: str | None) -> None:
        """For a job that was asked for by id. An id cannot be mistaken, so a job with no namespace always passes."""
        if namespace and self.namespace and namespace != self.namespace:
            message = f"job {self.id} is in namespace {self.namespace}, not {namespace}"
            raise RollyardError(message, ErrorCode.NOT_FOUND)


async def active_job_ids(link: Link) -> list[str]:
    return [job_id.decode() for job_id in await link.call("SMEMBERS", keys.ACTIVE_JOBS)]


def missing_job(job: str) -> RollyardError:
    return RollyardError(f"there is no job {job!r}; `rollyard list` shows those there are", ErrorCode.NOT_FOUND)


def _candidates(jobs: list[StoredJob]) -> str:
    listed = []
    for job in jobs[:_CANDIDATES_SHOWN]:
        where = f"in namespace {job.namespace}" if job.namespace else "with no namespace"
        listed.append(f"{job.id} {where}")
    if len(jobs) > _CANDIDATES_SHOWN:
        listed.append(f"and {len(jobs) - _CANDIDATES_SHOWN} more")
    return ", ".join(listed)


class Jobs:
    def __init__(self, link: Link, default_namespace: str | None) -> None:
        self._link = link
        self._default_namespace = default_namespace
        self._cache: dict[str, tuple[float, StoredJob]] = {}
        self._reads = SharedReads(self._read)

    async def create(
        self, new: NewJob, namespace: str | None, first_fields: dict[str, str | int], *, by_team: bool
    ) -> None:
        """`first_fields` are stored with a job that is new."""
        spec = new.spec.model_copy(deep=True)
        if spec.tasks.inline is not None:
            spec.tasks.inline = []
        # Defaults are left out, so that a field added in a later version leaves the digest as it was.
        fixed = spec.model_dump_json(exclude=MUTABLE_FIELDS, exclude_defaults=True)
        digest = hashlib.sha256(f"{new.name} {fixed}".encode()).hexdigest().encode()
        text = spec.model_dump_json().encode()
        fields: dict[str, str | bytes | int] = {
            "name": new.name,
            "spec": text,
            "bytes": len(text),
            "digest": digest,
            "secret": secrets.token_hex(32),
            "parallelism": spec.parallelism,
            "suspend": int(spec.suspend),
            "budget_agent": spec.config.max_attempts,
            "budget_verifier": spec.verifier.max_attempts if spec.verifier else 0,
            "budget_lost": spec.config.max_lost_attempts,
            **first_fields,
        }
        if namespace:
            fields["namespace"] = namespace
        if by_team:
            fields["by_team"] = 1
        if namespace or self._default_namespace:
            fields.setdefault("models", "{}")  # See jobs/bindings.py.
        if spec.max_failed_rollouts is not None:
            fields["max_failed"] = spec.max_failed_rollouts
        pairs = [part for pair in fields.items() for part in pair]
        stored_digest, stored_namespace, created_us = await self._link.run(_CREATE, new.job_id, *pairs)
        if namespace and stored_namespace and stored_namespace.decode() != namespace:
            raise RollyardError(f"job {new.job_id} exists in another namespace", ErrorCode.CONFLICT)
        if stored_digest != digest:
            raise RollyardError(f"job {new.job_id} exists with another name or spec", ErrorCode.CONFLICT)
        await self._link.call("SADD", keys.ACTIVE_JOBS, new.job_id)
        await self._link.call("ZADD", keys.JOB_INDEX, 0, f"{new.name} {created_us.decode()} {new.job_id}")

    async def set_namespace(self, job_id: str, namespace: str) -> None:
        stored = await self._link.run(_SET_NAMESPACE, job_id, namespace)
        self._cache.pop(job_id, None)
        self._reads.forget(job_id)
        if stored and stored.decode() != namespace:
            raise RollyardError(f"job {job_id} is in namespace {stored.decode()}, and cannot move", ErrorCode.CONFLICT)

    async def by_id(self, job_id: str) -> StoredJob | None:
        expires, job = self._cache.get(job_id, (0.0, None))
        if time.monotonic() < expires:
            return job
        return await self._reads.get(job_id, since=0)

    async def _read(self, job_id: str) -> StoredJob | None:
        found = await self._link.fields(job_id, "job", ["name", "namespace", "spec", "secret", "by_team"])
        if not found:
            return None
        job = StoredJob(
            id=job_id,
            name=found["name"].decode(),
            namespace=found["namespace"].decode() if "namespace" in found else self._default_namespace,
            spec=JobSpec.model_validate_json(found["spec"]),
            secret=found["secret"],
            by_team="by_team" in found,
        )
        if len(self._cache) >= _CACHE_SIZE:
            self._cache.clear()
        self._cache[job_id] = (time.monotonic() + _CACHE_SECONDS, job)
        return job

    async def find(self, name_or_id: str, namespace: str | None) -> StoredJob:
        """A name means the newest job of that name in the namespace. With no namespace, only one may have the name."""
        if JOB_ID.fullmatch(name_or_id) and (job := await self.by_id(name_or_id)):
            job.check_namespace(namespace)
            return job
        newest: dict[str | None, StoredJob] = {}
        for job in await self._load_newest_first(await self._named(name_or_id)):
            newest.setdefault(job.namespace, job)
        candidates = list(newest.values())
        if not candidates:
            raise missing_job(name_or_id)
        if namespace is None:
            if len(candidates) == 1:
                return candidates[0]
            message = f"several namespaces have a job {name_or_id!r}; give a namespace, or an id"
            raise RollyardError(f"{message}: {_candidates(candidates)}", ErrorCode.CONFLICT)
        if namespace not in newest:
            message = f"there is no job {name_or_id!r} in namespace {namespace}; jobs of that name elsewhere"
            raise RollyardError(f"{message}: {_candidates(candidates)}", ErrorCode.NOT_FOUND)
        return newest[namespace]

    async def find_within(self, name_or_id: str, namespace: str | None) -> StoredJob | None:
        """Unlike in `find`, None means the jobs that have no namespace, and nothing is told of the others."""
        if JOB_ID.fullmatch(name_or_id) and (job := await self.by_id(name_or_id)):
            candidates = [job]
        else:
            candidates = await self._load_newest_first(await self._named(name_or_id))
        return next((job for job in candidates if job.namespace == namespace), None)

    async def newest_first(self, namespace: str | None) -> list[StoredJob]:
        """The jobs of one namespace, or else all."""
        jobs = await self._load_newest_first(await self._link.call("ZRANGE", keys.JOB_INDEX, 0, -1))
        return [job for job in jobs if namespace is None or job.namespace == namespace]

    async def _load_newest_first(self, entries: list[bytes]) -> list[StoredJob]:
        # An entry of the index is a job's name, its time of creation and its id.
        ordered = sorted(entries, key=lambda entry: entry.split()[1], reverse=True)
        return [job for job in await asyncio.gather(*map(self.indexed, ordered)) if job]

    async def counters(self, job_id: str, *names: str) -> list[int]:
        exists, *values = await self._link.call("HMGET", keys.key(job_id, "job"), "name", *names)
        if not exists:
            raise missing_job(job_id)
        return [int(value or 0) for value in values]

    async def is_full(self, job_id: str) -> bool:
        """Whether the Redis that holds this job is, or its namespace's quota."""
        try:
            return bool(await self._link.run(_PROBE_ROOM, job_id))
        except RedisFullError:
            return True

    async def is_kept(self, job_id: str) -> bool:
        exists, deleting = await self._link.call("HMGET", keys.key(job_id, "job"), "name", "deleting")
        return bool(exists and not deleting)

    async def change(self, job: StoredJob, change: JobChange) -> None:
        pairs: list[str | int] = []
        if change.parallelism is not None:
            pairs += ["parallelism", change.parallelism]
        if change.suspend is not None:
            pairs += ["suspend", int(change.suspend)]
        if pairs:
            await self._link.run(_CHANGE, job.id, *pairs)

    async def set_waiting(self, job: StoredJob, attempts: dict[Stage, int], message: str) -> None:
        counts = ("no_room.agent", attempts.get("agent", 0), "no_room.verifier", attempts.get("verifier", 0))
        await self._link.run(_CHANGE, job.id, "no_room", message, *counts)

    async def close(self, job: StoredJob) -> None:
        await self._link.run(_CHANGE, job.id, "closed", 1)

    async def stop(self, job: StoredJob, state: Literal["cancelled", "failed"], message: str = "") -> None:
        await self._link.run(_STOP, job.id, state, message)
        await self.sweep(job.id)

    async def sweep(self, job_id: str) -> None:
        swept = _SWEEP_SIZE
        while swept == _SWEEP_SIZE:
            swept, state = await self._link.run(_SWEEP, job_id, _SWEEP_SIZE)
            metrics.rollouts_cut_short(state.decode(), swept)

    async def cancel_rollouts(self, job: StoredJob, numbers: list[int], *, stragglers: bool = False) -> None:
        for start in range(0, len(numbers), _SWEEP_SIZE):
            cancelled = await self._link.run(_CANCEL, job.id, int(stragglers), *numbers[start : start + _SWEEP_SIZE])
            metrics.rollouts_cut_short("cancelled", cancelled)

    async def exclude_rollout(self, job: StoredJob, number: int, reason: str) -> None:
        await self._link.run(_EXCLUDE, job.id, number, reason)

    async def delete(self, job: StoredJob) -> None:
        await self._link.call("UNLINK", *(keys.key(job.id, name) for name in keys.JOB_KEYS))
        self._cache.pop(job.id, None)
        self._reads.forget(job.id)
        await self._link.call("SREM", keys.ACTIVE_JOBS, job.id)
        for entry in await self._named(job.name):
            await self.indexed(entry)

    async def _named(self, name: str) -> list[bytes]:
        entries: list[bytes] = await self._link.call("ZRANGEBYLEX", keys.JOB_INDEX, f"[{name} ", f"({name}!")
        return entries

    async def indexed(self, entry: bytes) -> StoredJob | None:
        """The index is only a hint, so an entry that has outlived its job is dropped."""
        job_id = entry.split()[2].decode()
        if await self._link.call("EXISTS", keys.key(job_id, "job")):
            return await self.by_id(job_id)
        await self._link.call("ZREM", keys.JOB_INDEX, entry)
        return None
