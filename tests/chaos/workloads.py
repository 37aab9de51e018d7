"""The jobs of a run: how they get their tasks, and who takes their groups."""

import asyncio
import itertools
import time

from tests.chaos import checker

STUCK_SECONDS = 120
_CONSUMER = "trainer"
_TASKS_A_TURN = 4


class Workload:
    """A job that gets its tasks in portions, and the consumer of its groups."""

    def __init__(self, store, job_id, rows, portions):
        self.store, self.job_id = store, job_id
        edges = [len(rows) * n // portions for n in range(portions + 1)]
        self._portions = (rows[start:end] for start, end in itertools.pairwise(edges))
        self.groups, self.acknowledged = [], []

    async def feed(self):
        added = await self.store.add_tasks(self.job_id, next(self._portions))
        self.groups += added

    async def consume(self, size):
        while (batch := await self.store.take_groups(self.job_id, _CONSUMER, size, on_failure="keep")).groups:
            await self.store.acknowledge(batch)
            self.acknowledged += [group.group_id for group in batch.groups]

    async def reach(self, condition):
        """The job's counts, once they meet the condition."""
        finished, moved_at = 0, time.monotonic()
        while not condition(counts := (await self.store.get_job(self.job_id)).counts):
            if counts.finished != finished:
                finished, moved_at = counts.finished, time.monotonic()
            assert time.monotonic() - moved_at < STUCK_SECONDS, f"the job is stuck at {counts}"
            await asyncio.sleep(0.15)
        return counts

    async def finish(self):
        await self.store.close_job(self.job_id)
        await self.reach(lambda counts: counts.finished == counts.total)

    async def evidence(self, store, journal):
        known = {"groups": self.groups, "consumer": _CONSUMER, "acknowledged": self.acknowledged}
        return await checker.gather(store, self.job_id, journal, **known)


class Witness(Workload):
    """A job whose agents all call the model, and which gets tasks only when a fault wants to see work go on."""

    patience_seconds = 90

    def __init__(self, store, job_id):
        super().__init__(store, job_id, [], 1)
        self._tasks, self._at_work = 0, []

    async def work_until(self, condition=lambda: True):
        """Runs a few new tasks to their end, and more until the condition holds. False if that takes too long."""
        work = asyncio.create_task(self._work_until(condition))
        # Not cancelled, since tasks that are on their way in must still be accounted for.
        self._at_work.append(work)
        await asyncio.wait([work], timeout=self.patience_seconds)
        return work.done() and work.result()

    async def _work_until(self, condition):
        give_up_at = time.monotonic() + self.patience_seconds
        while time.monotonic() < give_up_at:
            rows = checker.tasks(_TASKS_A_TURN, self._tasks, calling=1, crashing=0)
            rows = [row | {"n": self._tasks + row["n"]} for row in rows]
            self._tasks += len(rows)
            added = await self.store.add_tasks(self.job_id, rows)
            self.groups += added
            await self.reach(lambda counts: counts.finished == counts.total)
            if condition():
                return True
        return False

    async def finish(self):
        await asyncio.gather(*self._at_work)
        await super().finish()
