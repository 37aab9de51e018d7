"""Which registry entry each of a job's model names means: its namespace's, or else the release's.

A name is bound at the job's first call to it, and stays so. Two models number their versions apart, so a job that went
from one to the other would have staleness and rewinds that mean nothing. The job's field `models` has the full names.
A job that was created with no namespace, or by the first release, lacks that field and uses the release's models.
"""

import asyncio
import math
import time

import orjson
from cachetools import LRUCache

from rollyard.schemas.registry import full_name
from rollyard.store.jobs.lifecycle import Jobs, StoredJob, active_job_ids
from rollyard.store.models.registry import Registry
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script

_BIND = Script("jobs/bind_model")
_UNBOUND_SECONDS = 0.25
_JOBS_KEPT = 4096
# A rescoring's verifier may call a model of the same name as the policy whose versions its episodes have.
_COPIED_POLICY = ""


class Bindings:
    def __init__(self, link: Link, jobs: Jobs, registry: Registry) -> None:
        self._link = link
        self._jobs = jobs
        self._registry = registry
        # By secret, since a deleted job's id can be used again, even by another team.
        self._known: LRUCache[bytes, tuple[float, dict[str, str] | None]] = LRUCache(_JOBS_KEPT)

    async def bound(self, job: StoredJob, name: str, *, stale_seconds: float = 0) -> str | None:
        """The model's full name, if the job has settled on one. That is read from Redis only once."""
        read_at, bound = self._known.get(job.secret, (-math.inf, {}))
        if bound is not None and name not in bound and time.monotonic() >= read_at + stale_seconds:
            exists, text = await self._link.call("HMGET", keys.key(job.id, "job"), "name", "models")
            bound = self._remember(job, text) if exists else {}
        return name if bound is None else bound.get(name)

    async def bind(self, job: StoredJob, name: str) -> str | None:
        """For a call. None if there is no such model to bind it to."""
        if found := await self.bound(job, name):
            return found
        model = await self.meaning(name, job.namespace)
        return await self._bind_to(job, name, model) if model else None

    async def policy(self, job: StoredJob) -> str | None:
        """The full name of the model whose versions the job's episodes have."""
        if not job.spec.model:
            return None
        name = job.spec.model.name
        return await self._bound_policy(job, name) or await self.meaning(name, job.namespace)

    async def meaning(self, name: str, namespace: str | None) -> str | None:
        """The full name of the model that a new job of the namespace would be bound to."""
        model = await self._registry.find(name, namespace)
        return model.full_name if model else None

    async def adopt(self, job: StoredJob, old_id: str, name: str) -> bool:
        """Binds a job's name as a call would, or else as the old job's is. False if the two then differ."""
        old = await self._jobs.by_id(old_id)
        olds = await self.bound(old, name) if old else None
        if olds is None:
            return True
        return olds == (await self.bind(job, name) or await self._bind_to(job, name, olds))

    async def first_missing(self, job: StoredJob) -> str | None:
        """A model that the job could not call now, by its full name if it is bound."""
        for name in job.spec.model_names:
            if found := await self.bound(job, name, stale_seconds=_UNBOUND_SECONDS):
                if not await self._registry.get(found):
                    return found
            elif not await self._is_registered(name, job.namespace):
                return name
        return None

    async def job_on_releases(self, name: str, namespace: str) -> StoredJob | None:
        """An unfinished job of the namespace that is bound to the release's model of this name."""
        for job in await asyncio.gather(*map(self._jobs.by_id, await active_job_ids(self._link))):
            if job and job.namespace == namespace and name in job.spec.model_names:
                [finished_at] = await self._link.call("HMGET", keys.key(job.id, "job"), "finished_at")
                if not finished_at and await self.bound(job, name) == full_name(name, None):
                    return job
        return None

    async def _is_registered(self, name: str, namespace: str | None) -> bool:
        return await self._registry.was_registered(name, namespace) or bool(await self._registry.find(name, namespace))

    async def _bound_policy(self, job: StoredJob, name: str) -> str | None:
        if not job.spec.rescore_of:
            return await self.bound(job, name)
        found = await self.bound(job, _COPIED_POLICY)
        old = await self._jobs.by_id(job.spec.rescore_of) if found is None else None
        if old and (olds := await self._bound_policy(old, name)):
            found = await self._bind_to(job, _COPIED_POLICY, olds)
        return name if found == _COPIED_POLICY else found

    async def _bind_to(self, job: StoredJob, name: str, model: str) -> str:
        bound = self._remember(job, await self._link.run(_BIND, job.id, name, model))
        return name if bound is None else bound[name]

    def _remember(self, job: StoredJob, text: bytes | None) -> dict[str, str] | None:
        bound: dict[str, str] | None = orjson.loads(text) if text else None
        self._known[job.secret] = (time.monotonic(), bound)
        return bound
