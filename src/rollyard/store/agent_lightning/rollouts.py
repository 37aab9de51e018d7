"""The trainer's own ids for a job's rollouts, and the events that it adds to them."""

import uuid
from itertools import groupby
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.common.limits import over_limit
from rollyard.schemas.agent_lightning import NewRollout
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import ROLLOUT_ID, Task, TaskBatch
from rollyard.schemas.spec import JobSpec
from rollyard.store.jobs.add_tasks import add_groups
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script

_NAME = Script("agent_lightning/name_rollouts")
_FORGET = Script("agent_lightning/forget_rollout")
_APPEND = Script("agent_lightning/append_event")
_HASH = "agent_lightning"
_NAMED_AT_ONCE = 250
_MAX_EVENT_BYTES = 1 << 20
# Those that its own proxy applies by default.
_TRAIN_TEMPERATURE, _VALIDATION_TEMPERATURE = 1.0, 0.7


class Named(NamedTuple):
    id: str
    """As the caller knows the rollout."""
    number: int
    metadata: JsonObject


class TrainerRollouts:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def create(self, job: StoredJob, asked: list[NewRollout]) -> list[Named]:
        """Each is a group of one under the trainer's id, so a repeat adds nothing wherever the first was cut off."""
        ids = [each.rollout_id or uuid.uuid4().hex for each in asked]
        known = await self._known(job, ids)
        new: dict[str, NewRollout] = {}
        for id_, each in zip(ids, asked, strict=True):
            if id_ not in known:
                new.setdefault(id_, each)
        for is_train, run in groupby(new, key=lambda id_: new[id_].is_train):
            tasks = [Task(input=new[id_].input, group_id=id_) for id_ in run]
            split = "train" if is_train else "validation"
            batch = TaskBatch(tasks=tasks, samples=1, split=split, sampling=_sampling(job.spec, is_train=is_train))
            for group in await add_groups(self._link, job, batch):
                _, number = keys.parse_rollout_id(group.rollout_ids[0])
                known[group.group_id] = Named(group.group_id, number, new[group.group_id].metadata or {})
        added = [known[id_] for id_ in new]
        for start in range(0, len(added), _NAMED_AT_ONCE):
            entries = [(f"id.{each.id}", jsontext.dumps(list(each))) for each in added[start : start + _NAMED_AT_ONCE]]
            await self._link.run(_NAME, job.id, *(part for entry in entries for part in entry))
        return [known[id_] for id_ in ids]

    async def find(self, job: StoredJob, id_: str) -> Named | None:
        """By the trainer's id, or by ours, which outlasts the trainer's delete."""
        if named := (await self._known(job, [id_])).get(id_):
            return named
        ours = ROLLOUT_ID.fullmatch(id_)
        return Named(id_, int(ours[2]), {}) if ours and ours[1] == job.id else None

    async def forget(self, job: StoredJob, id_: str) -> None:
        await self._link.run(_FORGET, job.id, f"id.{id_}")

    async def add_event(self, job: StoredJob, number: int, event: JsonObject) -> None:
        if not await self._link.run(_APPEND, job.id, f"events.{number}", jsontext.dumps(event), _MAX_EVENT_BYTES):
            message = over_limit("what the trainer has posted for this rollout", _MAX_EVENT_BYTES)
            raise RollyardError(message, ErrorCode.TOO_LARGE)

    async def events(self, job: StoredJob, number: int) -> list[JsonObject]:
        lines = await self._link.call("HGET", keys.key(job.id, _HASH), f"events.{number}") or b""
        return [jsontext.loads(line) for line in lines.splitlines()]

    async def _known(self, job: StoredJob, ids: list[str]) -> dict[str, Named]:
        entries = await self._link.fields(job.id, _HASH, [f"id.{id_}" for id_ in ids])
        found = [Named(*jsontext.loads(entry)) for entry in entries.values()]
        return {named.id: named for named in found}


def _sampling(spec: JobSpec, *, is_train: bool) -> JsonObject:
    assert spec.model
    assert spec.agent_lightning
    if is_train:
        return {"temperature": spec.model.sampling.get("temperature", _TRAIN_TEMPERATURE)}
    return {"temperature": _VALIDATION_TEMPERATURE} | spec.agent_lightning.validation_sampling
