"""Summaries of jobs, kept up to date as their rollouts finish."""

from rollyard.schemas.summary import Summary
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.exclusions import Exclusions
from rollyard.store.summaries.failures import repeated_tries
from rollyard.store.summaries.fitness import CALL_FIELDS
from rollyard.store.summaries.follower import Follower
from rollyard.store.summaries.totals import Totals

# Other requests are served between these.
_EXCLUSIONS_AT_ONCE = 1000


class Summaries:
    def __init__(self, link: Link, reader: Reader) -> None:
        self._link = link
        self._reader = reader
        self._totals = Follower(reader, Totals, self._add)

    async def of(self, job: StoredJob) -> Summary:
        totals = await self._totals.catch_up(job)
        fields = await self._link.fields(job.id, "job", ["excluded", *CALL_FIELDS])
        if int(fields.get("excluded", 0)) > len(totals.exclusions):
            await self._add_exclusions(job, totals.exclusions)
        return totals.summary(list(totals.fitness.checks(job.id, fields, has_model=job.spec.model is not None)))

    async def _add(self, job: StoredJob, totals: Totals, rollouts: list[StoredRollout]) -> None:
        unnamed = {r.state["split"]: r for r in rollouts if r.state["split"] not in totals.split_names}
        await self._reader.fill(job.id, list(unnamed.values()), StoredRollout.label_fields)
        totals.split_names |= {split: rollout.labels["split"] for split, rollout in unnamed.items()}
        errors = await self._reader.errors(job.id, rollouts)
        repeated = [rollout for rollout in rollouts if repeated_tries(rollout)]
        await self._reader.fill(job.id, repeated, StoredRollout.ending_fields)
        for rollout in rollouts:
            totals.add(rollout)
        for number, error in errors.items():
            totals.failures.add(error, keys.rollout_id(job.id, number))
        for rollout in repeated:
            for index in repeated_tries(rollout):
                if retried := rollout.ending(index).get("error"):
                    totals.retries.add(retried, keys.rollout_id(job.id, rollout.number), index)

    async def _add_exclusions(self, job: StoredJob, exclusions: Exclusions) -> None:
        """A rollout can be excluded at any time, so these do not come in finishing order."""
        numbers = exclusions.uncounted(map(int, await self._link.call("HKEYS", keys.key(job.id, "exclusions"))))
        for start in range(0, len(numbers), _EXCLUSIONS_AT_ONCE):
            exclusions.add(job.id, await self._reader.exclusions(job.id, numbers[start : start + _EXCLUSIONS_AT_ONCE]))
