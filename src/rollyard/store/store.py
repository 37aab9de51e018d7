"""The store's parts on one connection, and the work that it does in the background."""

import asyncio

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import Model
from rollyard.store import keys
from rollyard.store.archive.mover import Keeping, Mover
from rollyard.store.archive.segments import Archive
from rollyard.store.attempts import Attempts
from rollyard.store.calls import Calls
from rollyard.store.consumers import Consumers
from rollyard.store.jobs import Jobs
from rollyard.store.link import Link
from rollyard.store.queries import Queries
from rollyard.store.reader import Reader
from rollyard.store.recorder import Recorder
from rollyard.store.registry import Registry
from rollyard.store.replicas import Replicas
from rollyard.store.summaries import Summaries
from rollyard.store.wakes import Wakes
from rollyard.store.weights import Updates

log = structlog.get_logger()


class Store:
    def __init__(self, url: str, password: str | None, lease_seconds: float, keeping: Keeping) -> None:
        self.link = Link(url, password)
        self.wakes = Wakes(self.link)
        self.registry = Registry(self.link)
        self.jobs = Jobs(self.link, self.registry)
        archive = Archive(self.link, keeping.archive_url)
        self.reader = Reader(self.link, archive)
        self.mover = Mover(self.link, self.jobs, self.reader, archive, keeping, lease_seconds)
        self.replicas = Replicas(self.link, self.wakes)
        self.updates = Updates(self.link, self.wakes, lease_seconds)
        self.calls = Calls(self.link, self.reader, self.replicas)
        self.attempts = Attempts(
            self.link, self.reader, self.calls, self.replicas, lease_seconds, archiving=bool(archive.url)
        )
        self.queries = Queries(self.jobs, self.reader, self.wakes)
        self.consumers = Consumers(self.link, self.jobs, self.reader, self.updates, self.replicas, lease_seconds)
        self.summaries = Summaries(self.reader)
        self.recorder = Recorder(self.link)
        self._sweeps: dict[str, asyncio.Task[None]] = {}

    async def prepare(self, models: list[Model]) -> None:
        """Check that this Redis and its data are ones that we can use, and apply the configured models."""
        version = str((await self.link.call("INFO", "server"))["redis_version"])
        if int(version.partition(".")[0]) < 7:
            raise RollyardError(f"Redis {version} is too old: Rollyard needs Redis 7.0 or Valkey 8")
        if (found := await self.link.call("GET", keys.FORMAT_KEY)) is None:
            await self.link.call("SETNX", keys.FORMAT_KEY, keys.FORMAT)
        else:
            keys.check_format(found)
        await self.registry.seed(models)
        await self.replicas.sync()

    async def maintain(self) -> None:
        await asyncio.gather(
            self.wakes.listen(), self.replicas.sync_forever(), self._reap_forever(), self.mover.run_forever()
        )

    async def _reap_forever(self) -> None:
        while True:
            try:
                active = await self.link.call("SMEMBERS", keys.ACTIVE_JOBS)
                await asyncio.gather(*(self._tick(job_id.decode()) for job_id in active))
            except Exception as error:
                passing = isinstance(error, RollyardError) and error.code == ErrorCode.UNAVAILABLE
                log.warning("reaper_tick_failed", error=str(error), exc_info=not passing)
            await asyncio.sleep(self.attempts.beat_seconds / 2)

    async def _tick(self, job_id: str) -> None:
        need = await self.attempts.reap(job_id)
        if need == "nothing":
            await self.link.call("SREM", keys.ACTIVE_JOBS, job_id)
        elif need == "sweep" and job_id not in self._sweeps:
            # Apart from the ticks, since a long sweep would look like an outage to every other job.
            self._sweeps[job_id] = asyncio.create_task(self.jobs.sweep(job_id))
            self._sweeps[job_id].add_done_callback(lambda _: self._sweeps.pop(job_id))
