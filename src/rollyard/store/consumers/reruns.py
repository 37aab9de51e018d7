"""Running a complete group's task again, as a new group of the same job.

A group has at most one rerun, whoever asks for it and however often. Groups are named by their first rollout's number.
"""

import secrets
import uuid
from collections.abc import Iterable
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.schemas.jobs import MAX_PRIORITY
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts.stored import StoredRollout

_ADD = Script("consumers/add_rerun", when_full=False)


class Origin(NamedTuple):
    parent: int
    """The group that this one runs again, which may be a rerun itself."""
    group_id: str
    """Of the task's first group."""


class Reruns:
    def __init__(self, link: Link, reader: Reader) -> None:
        self._link = link
        self._reader = reader

    async def origins(self, job_id: str, groups: Iterable[int]) -> dict[int, Origin]:
        """Of those of the groups that are reruns."""
        found = await self._link.fields(job_id, "reruns", [str(group) for group in groups])
        return {int(group): Origin(*jsontext.loads(origin)) for group, origin in found.items()}

    async def add(self, job: StoredJob, first: StoredRollout) -> int | None:
        """The rerun of the group that begins with this rollout, or None if the job can run no more agents."""
        if job.spec.rescore_of:
            return None
        await self._reader.fill(job.id, [first], StoredRollout.group_fields)
        earlier = (await self.origins(job.id, [first.number])).get(first.number)
        origin = jsontext.dumps([first.number, earlier.group_id if earlier else first.labels["group_id"]])
        group_id = uuid.uuid4().hex
        labels = jsontext.dumps(first.labels | {"group_id": group_id})
        # Behind a whole data set it might never run, and ledgers would grow with the claims on such reruns.
        priority = first.state["priority"] if earlier else min(first.state["priority"] + 1, MAX_PRIORITY)
        # It keeps its task's position, so that tasks which are added later get the ids that they would have had.
        settings = first.state["split"], first.state["position"], first.state["size"], priority
        # No task that a user adds can be this one, so no digest is to match.
        task = group_id, secrets.token_hex(8), labels, first.row
        rerun: int | None = await self._link.run(_ADD, job.id, first.number, origin, *settings, *task)
        return rerun
