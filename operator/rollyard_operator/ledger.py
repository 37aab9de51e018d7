"""The unfinished jobs of the extra namespaces, listed in a ConfigMap of the release's own.

It stands in for their finalizers. Deleting a namespace takes the operator's Role with it, so a finalizer could never
be taken off, and the namespace would stay for ever.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container

import structlog

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.kube.api import PLURAL, Cluster, KubeError, route
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard_operator import metrics
from rollyard_operator.pod_parts import Owner
from rollyard_operator.settings import Settings

_SWEEP_SECONDS = 5

log = structlog.get_logger()


class Ledger:
    def __init__(self, cluster: Cluster, store: AsyncRolloutStore, settings: Settings) -> None:
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._path = route("configmaps", settings.release_namespace, settings.ledger)
        self._jobs: dict[str, Owner] = {}
        """By uid."""
        self._loaded = False
        self._loading = asyncio.Lock()
        self._denied_since: dict[str, float] = {}
        """By namespace."""

    def covers(self, namespace: str) -> bool:
        return bool(self._settings.ledger) and namespace != self._settings.release_namespace

    def __contains__(self, job: Owner) -> bool:
        return job.uid in self._jobs

    async def hold(self, job: Owner, held: bool) -> None:
        await self._load()
        if held == (job in self):
            return
        try:
            await self._cluster.patch(self._path, {"data": {job.uid: f"{job.namespace}/{job.name}" if held else None}})
        except KubeError as error:
            if error.code not in (ErrorCode.INVALID, ErrorCode.TOO_LARGE):
                raise
            # One team's thousands of jobs must not keep another's from starting.
            job.log.warning("ledger_full", error=str(error))
        if held:
            self._jobs[job.uid] = job
        else:
            self._jobs.pop(job.uid, None)

    async def _load(self) -> None:
        async with self._loading:
            if not self._loaded:
                for uid, entry in (await self._cluster.get(self._path)).get("data", {}).items():
                    namespace, _, name = entry.partition("/")
                    self._jobs[uid] = Owner(name, namespace, uid)
                self._loaded = True

    async def run(self, controlled: Container[str]) -> None:
        """`controlled` has the uids of the jobs whose controllers will notice a deletion themselves."""
        while self._settings.ledger:
            try:
                await self.sweep(controlled)
            except Exception as error:
                metrics.errors.inc()
                log.warning("ledger_failed", error=str(error), exc_info=not isinstance(error, RollyardError))
            await asyncio.sleep(_SWEEP_SECONDS)

    async def sweep(self, controlled: Container[str]) -> None:
        """End in the server the jobs that were deleted unseen, and those that the operator can no longer reach."""
        await self._load()
        by_namespace = defaultdict(list)
        for job in self._jobs.values():
            by_namespace[job.namespace].append(job)
        self._denied_since = {name: since for name, since in self._denied_since.items() if name in by_namespace}
        sweeps = (self._sweep_namespace(namespace, jobs, controlled) for namespace, jobs in by_namespace.items())
        for outcome in await asyncio.gather(*sweeps, return_exceptions=True):
            if outcome:
                raise outcome

    async def _sweep_namespace(self, namespace: str, jobs: list[Owner], controlled: Container[str]) -> None:
        try:
            await self._cluster.get(route(PLURAL, namespace), limit=1)
        except KubeError as error:
            if error.code != ErrorCode.FORBIDDEN:
                raise
            # Without rights, a namespace that has gone looks the same as a Role that is about to be put back.
            since = self._denied_since.setdefault(namespace, time.monotonic())
            if time.monotonic() - since >= self._settings.no_access_seconds:
                for job in jobs:
                    await self._end(job, f"namespace {namespace} was deleted, or the operator's Role in it was")
            return
        self._denied_since.pop(namespace, None)
        for job in jobs:
            if job.uid not in controlled and not await self._exists(job):
                await self._end(job)

    async def _exists(self, job: Owner) -> bool:
        try:
            found = await self._cluster.get(route(PLURAL, job.namespace, job.name))
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            return False
        return bool(found["metadata"]["uid"] == job.uid)

    async def _end(self, job: Owner, failure: str | None = None) -> None:
        try:
            if failure:
                await RunnerClient(self._store, job.uid).fail_job(failure)
            else:
                await self._store.cancel_job(job.uid)
        except RollyardError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
        job.log.warning("job_ended_unseen", cause=failure or "its RolloutJob was deleted")
        await self.hold(job, False)
