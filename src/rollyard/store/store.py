"""The store's parts on one connection, and the work that it does in the background."""

import asyncio
from contextlib import suppress

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import NewJob
from rollyard.schemas.quotas import Quotas
from rollyard.schemas.registry import Model
from rollyard.store.agent_lightning.models import TrainerModels
from rollyard.store.agent_lightning.rollouts import TrainerRollouts
from rollyard.store.archive.segments import Archive
from rollyard.store.attempts.leases import Attempts
from rollyard.store.attempts.polls import Polls
from rollyard.store.consumers.batches import Consumers
from rollyard.store.jobs.bindings import Bindings
from rollyard.store.jobs.lifecycle import Jobs
from rollyard.store.models.registry import Registry
from rollyard.store.models.weights import Updates
from rollyard.store.quotas.meter import Meter
from rollyard.store.reading.queries import Queries
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.data_format import claim_format
from rollyard.store.redis.link import Link
from rollyard.store.redis.wakes import Wakes
from rollyard.store.rescoring.copier import Copier
from rollyard.store.routing.placements import Placements
from rollyard.store.sandboxes.records import Records
from rollyard.store.sandboxes.requests import Offer, SandboxRequests
from rollyard.store.sandboxes.upkeep import SandboxUpkeep
from rollyard.store.servers.replicas import Replicas
from rollyard.store.servers.roles import Identity
from rollyard.store.servers.shares import Duty, Shares
from rollyard.store.steps.model_calls import Calls
from rollyard.store.steps.posts import Recorder
from rollyard.store.summaries.cache import Summaries
from rollyard.store.summaries.job_status import Statuses
from rollyard.store.summaries.task_tallies import TaskTallies
from rollyard.store.team_keys.records import TeamKeys
from rollyard.store.upkeep.archiver import Archiver, Keeping
from rollyard.store.upkeep.reaper import Reaper


class Store:
    def __init__(
        self,
        link: Link,
        lease_seconds: float,
        keeping: Keeping,
        default_namespace: str | None,
        offer: Offer,
        identity: Identity,
        quotas: Quotas,
    ) -> None:
        self.link = link
        self._default_namespace = default_namespace
        self.wakes = Wakes(self.link)
        self._roles = identity.roles
        duties = _duties(identity, keeping)
        pause_seconds = min(1, lease_seconds / 12)
        self._shares = Shares(self.link, self.wakes, identity.replica_id, duties, pause_seconds, identity.replaces)
        self.registry = Registry(self.link)
        self.jobs = Jobs(self.link, default_namespace)
        self.bindings = Bindings(self.link, self.jobs, self.registry)
        self.statuses = Statuses(self.link, self.jobs, self.bindings)
        self.meter = Meter(self.link, self._shares, quotas, default_namespace)
        archive = Archive(self.link, keeping.archive_url)
        self.reader = Reader(self.link, archive)
        self.replicas = Replicas(self.link, self.wakes, identity)
        self.archiver = Archiver(
            self.link, self.jobs, self.reader, archive, self._shares, self.replicas, keeping, lease_seconds
        )
        self.updates = Updates(self.link, self.wakes, lease_seconds)
        self.calls = Calls(self.link, self.reader, self.replicas)
        self.placements = Placements(self.link)
        records = Records(self.link, lease_seconds)
        self.sandboxes = SandboxRequests(records, self.jobs, self.reader, self.calls, self.wakes, offer)
        self._sandbox_upkeep = SandboxUpkeep(
            self.link, records, self.jobs, self.reader, self.wakes, self._shares, offer.for_admin, offer.namespace
        )
        self.attempts = Attempts(
            self.link,
            self.reader,
            self.calls,
            self.replicas,
            self.sandboxes,
            lease_seconds,
            archiving=bool(archive.url),
        )
        self.polls = Polls(self.wakes)
        self.queries = Queries(self.jobs, self.reader, self.wakes)
        self.consumers = Consumers(
            self.link, self.jobs, self.reader, self.bindings, self.updates, self.replicas, lease_seconds
        )
        self.summaries = Summaries(self.link, self.reader)
        self.task_tallies = TaskTallies(self.link, self.reader)
        self.team_keys = TeamKeys(self.link)
        self.recorder = Recorder(self.link, self.replicas)
        self.copier = Copier(self.link, self.jobs, self.reader, self.bindings, self._shares)
        self.trainer_rollouts = TrainerRollouts(self.link)
        self.trainer_models = TrainerModels(self.link, self.wakes, self.registry, self.updates)
        self._reaper = Reaper(self.link, self.jobs, self.attempts, self._shares, self.copier.consider)

    async def prepare(self, models: list[Model]) -> None:
        """Check that this Redis and its data are ones that we can use, and apply the configured models."""
        version = str((await self.link.call("INFO", "server"))["redis_version"])
        if int(version.partition(".")[0]) < 7:
            raise RollyardError(f"Redis {version} is too old: Rollyard needs Redis 7.0 or Valkey 8")
        await claim_format(self.link)
        await self.registry.seed(models)
        await self._shares.check_in()
        # Last, since from then on this process counts as serving, and so must listen.
        await self.replicas.sync()

    async def create_job(self, new: NewJob, namespace: str | None, *, by_team: bool) -> None:
        """A repeat is only compared with the job, since its quota or its source may have changed since."""
        home = namespace or self._default_namespace
        if await self.jobs.is_kept(new.job_id):
            await self.jobs.create(new, namespace, {}, by_team=by_team)
            return
        if self.replicas.include_first_release:
            # It could not read the job's spec, and so could not list any job.
            message = "a server of an older release is still running: create the job once the upgrade has ended"
            raise RollyardError(message, ErrorCode.UNAVAILABLE)
        await self.copier.check(new.spec, home)
        keeping = await self.copier.successes.first_fields(new, home) if new.spec.keep_successes_of else {}
        async with self.meter.admitting(home) as quota:
            await self.jobs.create(new, namespace, keeping | quota, by_team=by_team)
        if new.spec.rescore_of or new.spec.keep_successes_of:
            self.copier.consider({new.job_id})

    async def maintain(self) -> None:
        work = [
            self.wakes.listen(),
            self.replicas.sync_forever(),
            self.replicas.arrivals.keep_catching_up(),
            self._shares.run_forever(),
        ]
        if "upkeep" in self._roles:
            work += [each.run_forever() for each in (self._reaper, self.archiver, self.copier, self._sandbox_upkeep)]
            work.append(self.meter.run_forever())
        await asyncio.gather(*work)

    def stop(self) -> None:
        """End the long polls, and hand the upkeep over. Model calls that have begun go on."""
        self.wakes.stop()
        self.replicas.stop_serving()
        self._shares.give_up()

    async def leave(self) -> None:
        """So that nobody waits out this process's terms."""
        self.stop()
        with suppress(RollyardError, TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(self.replicas.leave(), self._shares.check_in())


def _duties(identity: Identity, keeping: Keeping) -> list[Duty]:
    duties: list[Duty] = []
    if "api" in identity.roles:
        duties.append("api")
    if "upkeep" in identity.roles:
        duties.append("upkeep")
        if keeping.needs_archiver:
            duties.append("archive")
    return duties
