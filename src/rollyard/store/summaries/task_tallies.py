"""Jobs' tasks, kept up to date as their rollouts finish or are excluded."""

from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.follower import Follower
from rollyard.store.summaries.task_tally import GroupFacts, TaskTally

# Rows can be large.
_ROWS_AT_ONCE = 50


class TaskTallies:
    def __init__(self, link: Link, reader: Reader) -> None:
        self._link = link
        self._reader = reader
        self._tallies = Follower(reader, TaskTally, self._add)

    async def of(self, job: StoredJob) -> TaskTally:
        tally = await self._tallies.catch_up(job)
        exclusions = keys.key(job.id, "exclusions")
        if await self._link.call("HLEN", exclusions) > len(tally.excluded):
            tally.exclude({int(number) for number in await self._link.call("HKEYS", exclusions)})
        return tally

    async def _add(self, job: StoredJob, tally: TaskTally, rollouts: list[StoredRollout]) -> None:
        of_new_groups = list({r.state["group"]: r for r in rollouts if not tally.has_group_of(r)}.values())
        facts = []
        for start in range(0, len(of_new_groups), _ROWS_AT_ONCE):
            # Copies, so that the rows are let go of.
            some = [StoredRollout(r.number, r.state) for r in of_new_groups[start : start + _ROWS_AT_ONCE]]
            await self._reader.fill(job.id, some, StoredRollout.group_fields)
            facts += [GroupFacts.of(rollout) for rollout in some]
        for rollout, of_group in zip(of_new_groups, facts, strict=True):
            tally.add_group(rollout, of_group)
        for rollout in rollouts:
            tally.add(rollout)
