"""Summaries of jobs, kept up to date as their rollouts finish."""

from rollyard.schemas.summary import Summary
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.follower import Follower
from rollyard.store.summaries.totals import Totals


class Summaries:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._totals = Follower(reader, Totals, self._add)

    async def of(self, job: StoredJob) -> Summary:
        totals = await self._totals.catch_up(job)
        return totals.summary()

    async def _add(self, job: StoredJob, totals: Totals, rollouts: list[StoredRollout]) -> None:
        unnamed = {r.state["split"]: r for r in rollouts if r.state["split"] not in totals.split_names}
        await self._reader.fill(job.id, list(unnamed.values()), StoredRollout.label_fields)
        totals.split_names |= {split: rollout.labels["split"] for split, rollout in unnamed.items()}
        errors = await self._reader.errors(job.id, rollouts)
        for rollout in rollouts:
            totals.add(rollout)
        for number, error in errors.items():
            totals.add_failure(keys.rollout_id(job.id, number), error)
