"""Making the copies that jobs wait for. A rescoring's episodes keep the numbers that they had.

A copy's payloads are written first, and its groups are then added in one script, if no other replica has added them.
So after a crash at any point, any replica makes the same copy again.
"""

import asyncio
from contextlib import suppress

import orjson
import structlog
from pydantic import ValidationError

from rollyard.common import jsontext
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.spec import JobSpec
from rollyard.store.jobs.bindings import Bindings
from rollyard.store.jobs.lifecycle import Jobs, StoredJob, active_job_ids
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.apart import TasksByName
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rescoring.episodes import episode_of
from rollyard.store.rescoring.payloads import Payloads
from rollyard.store.rescoring.successes import Successes
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.servers.shares import Shares

_PLAN = Script("rescoring/plan_copy")
_ADD = Script("rescoring/add_copies", when_full=False)

# Unscored rollouts cannot be archived, so only this many, or twice the parallelism, are brought into Redis ahead.
_LEAST_AHEAD = 200
_PAUSE_SECONDS = 0.25

log = structlog.get_logger()


class Copier:
    def __init__(self, link: Link, jobs: Jobs, reader: Reader, bindings: Bindings, shares: Shares) -> None:
        self._link = link
        self._jobs = jobs
        self._reader = reader
        self._shares = shares
        self._payloads = Payloads(link, reader)
        self.successes = Successes(link, jobs, reader, bindings, self._payloads)
        self._candidates: set[str] = set()
        self._woken = asyncio.Event()

    async def check(self, spec: JobSpec, namespace: str | None) -> None:
        """Refuse a new job whose `rescoreOf` cannot be copied into it."""
        if not spec.rescore_of:
            return
        old = await self._jobs.by_id(spec.rescore_of)
        if old is None or old.namespace != namespace:
            where = f" in namespace {namespace}" if namespace else " that has no namespace"
            raise RollyardError(f"rescoreOf: there is no job {spec.rescore_of}{where}")
        policy = old.spec.model and old.spec.model.name
        if policy != (spec.model and spec.model.name):
            advice = f"set model.name to {policy}" if policy else "remove model"
            raise RollyardError(f"rescoreOf: the episodes keep job {old.name}'s policy versions, so {advice}")
        if spec.tasks.image_field not in (None, old.spec.tasks.image_field):
            raise RollyardError(f"rescoreOf: tasks.imageField is not job {old.name}'s, so remove it")

    async def check_unneeded(self, old: StoredJob) -> None:
        """Refuse to delete a job that another has yet to finish copying."""
        active = await active_job_ids(self._link)
        for job in await asyncio.gather(*(self._unfilled(job_id) for job_id in active)):
            if job and (job.spec.rescore_of == old.id or old.id in await self.successes.sources(job.id)):
                advice = f"let that go on, or first run `rollyard cancel {job.id}`"
                message = f"job {job.name} is still copying the episodes of job {old.name}; {advice}"
                raise RollyardError(message, ErrorCode.CONFLICT)

    def consider(self, job_ids: set[str]) -> None:
        """Fill those of these jobs that copy from another. Any other is read once, and then costs nothing."""
        self._candidates |= job_ids
        self._woken.set()

    async def run_forever(self) -> None:
        fills = TasksByName(self._fill)
        try:
            while True:
                await self._woken.wait()
                self._woken.clear()
                fills.start(self._candidates)
        finally:
            fills.cancel()

    async def _fill(self, job_id: str) -> None:
        while job_id in self._candidates:
            if not await self._tend(job_id) and job_id in self._candidates:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _unfilled(self, job_id: str) -> StoredJob | None:
        job = await self._jobs.by_id(job_id)
        return job if job and await self._awaits_copies(job) else None

    async def _awaits_copies(self, job: StoredJob) -> bool:
        if job.spec.keep_successes_of:
            return await self.successes.are_awaited(job)
        return bool(job.spec.rescore_of) and not await self._link.call("HEXISTS", keys.key(job.id, "job"), "closed")

    async def _tend(self, job_id: str) -> bool:
        """Makes one copy, if one is due, and says whether it did."""
        try:
            job = await self._unfilled(job_id)
        except RollyardError:
            return False
        except ValidationError:
            # A newer server stored it, and so will fill it.
            job = None
        if job is None:
            self._candidates.remove(job_id)
            return False
        if not self._shares.has("upkeep", job_id):
            return False
        try:
            return await (self._copy_next(job) if job.spec.rescore_of else self.successes.keep_next(job))
        except Exception as error:
            expected = isinstance(error, RollyardError)
            if isinstance(error, RollyardError) and error.code == ErrorCode.UNAVAILABLE:
                return False
            log.warning("copy_failed", job=job.name, job_id=job.id, error=str(error), exc_info=not expected)
            with suppress(RollyardError):
                # Another replica may have made the last copy, after which the old job is free to go.
                if await self._awaits_copies(job):
                    old = job.spec.rescore_of or job.spec.keep_successes_of
                    await self._jobs.stop(job, "failed", f"job {old} cannot be copied: {error}")
            return False

    async def _copy_next(self, job: StoredJob) -> bool:
        old_id = str(job.spec.rescore_of)
        [total] = await self._jobs.counters(old_id, "total")
        if not (plan := await self._link.run(_PLAN, job.id, total)):
            return False
        first, to_copy, unfinished, parallelism = plan
        if unfinished >= max(_LEAST_AHEAD, 2 * parallelism) or await self._jobs.is_full(job.id):
            return False

        rollouts = await self._payloads.next_groups(old_id, first, to_copy)
        stop_message = await self._reader.stop_message(old_id, rollouts)
        episodes = {rollout.number: episode_of(rollout, stop_message) for rollout in rollouts}
        group_ids: dict[int, str] = {}

        def group_fields(rollout: StoredRollout) -> dict[str, bytes]:
            group_ids[rollout.number] = rollout.labels["group_id"]
            if rollout.sample > 0:
                return {}
            labels_field, row_field = rollout.group_fields()
            return {labels_field: _labels(rollout, job.spec), row_field: rollout.row}

        copies = [(rollout, episodes[rollout.number]) for rollout in rollouts]
        if not await self._payloads.copy(old_id, job.id, first, copies, group_fields):
            return False

        excluded = await self._reader.exclusions(old_id, episodes)
        # What a job that was deleted meanwhile no longer has would pass for what it never had.
        await self._jobs.counters(old_id)
        arguments: list[Argument] = []
        for number, episode in episodes.items():
            exclusion = f"+{excluded[number]}" if number in excluded else ""
            arguments += [orjson.dumps(episode.state), group_ids[number], exclusion]
        return bool(await self._link.run(_ADD, job.id, first, *arguments))


def _labels(rollout: StoredRollout, spec: JobSpec) -> bytes:
    labels = dict(rollout.labels)
    if not spec.tasks.image_field:
        # Or the verifier would run in the task's own image, and not in the job's.
        labels.pop("image", None)
    return jsontext.dumps(labels)
