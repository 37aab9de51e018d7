"""Keeping an earlier job's successes, for `keepSuccessesOf`.

The new job's tasks are added as any job's are. Its field `checked` counts the rollouts that have been looked for in the
jobs that its field `keeps_from` lists. A group is kept whole or not at all, so that its samples ran under one spec.
"""

import asyncio
from itertools import groupby
from typing import NamedTuple

import orjson

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import NewJob
from rollyard.store.jobs.bindings import Bindings
from rollyard.store.jobs.lifecycle import Jobs, StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rescoring.episodes import success_of
from rollyard.store.rescoring.payloads import Payloads
from rollyard.store.rollouts.stored import StoredRollout

_FIND = Script("rescoring/find_groups")
_KEEP = Script("rescoring/keep_successes")

_MOST_SOURCES = 8
# Nothing of a copy can be archived until all of it is in.
_COPY_BYTES = 4 << 20


class _Twin(NamedTuple):
    """An old job's group of the same task."""

    job_id: str
    rollouts: list[StoredRollout]


class Successes:
    def __init__(self, link: Link, jobs: Jobs, reader: Reader, bindings: Bindings, payloads: Payloads) -> None:
        self._link = link
        self._jobs = jobs
        self._reader = reader
        self._bindings = bindings
        self._payloads = payloads

    async def first_fields(self, new: NewJob, namespace: str | None) -> dict[str, str | int]:
        """What to store a new job with. Refuses one that can keep nothing of the job that it names."""
        name = str(new.spec.keep_successes_of)
        old = await self._jobs.find_within(name, namespace)
        if old is None or not await self._jobs.is_kept(old.id):
            where = f"in namespace {namespace}" if namespace else "that has no namespace"
            raise RollyardError(
                f"keepSuccessesOf: there is no earlier job {name} {where}. It never ran on this server, or was "
                "deleted, by hand or when its retention ended. Remove the field to start from nothing"
            )
        if obstacle := _obstacle(old, new) or await self._other_model(old):
            raise RollyardError(f"keepSuccessesOf: {obstacle}; remove the field to start from nothing")
        # The old job may itself have been replaced before it had copied from its own sources.
        sources = [old.id, *await self.sources(old.id)][:_MOST_SOURCES]
        return {"keeps_from": " ".join(sources), "checked": 0}

    async def _other_model(self, old: StoredJob) -> str | None:
        """An obstacle if the name of the old job's model has come to mean another, whose versions are not the same."""
        was = await self._bindings.policy(old)
        now = await self._bindings.meaning(old.spec.model.name, old.namespace) if old.spec.model else None
        if now in (None, was):
            return None
        return f"job {old.name}'s rollouts have the policy versions of model {was}, and model.name now means {now}"

    async def sources(self, job_id: str) -> list[str]:
        ids: bytes | None = await self._link.call("HGET", keys.key(job_id, "job"), "keeps_from")
        return ids.decode().split() if ids else []

    async def are_awaited(self, job: StoredJob) -> bool:
        """Whether the job has tasks to check, or may be given more."""
        found = await self._link.fields(job.id, "job", ["checked", "total", "closed", "stopped", "finished_at"])
        if not found or "stopped" in found or "finished_at" in found:
            return False
        return "closed" not in found or int(found["checked"]) < int(found.get("total", 0))

    async def keep_next(self, job: StoredJob) -> bool:
        """Checks some groups, if any are due, and says whether it did."""
        first, total = await self._jobs.counters(job.id, "checked", "total")
        if first == total:
            return False
        # With no complete group for the archive to move, only a further copy can lead to room.
        if await self._jobs.is_full(job.id) and await self._link.call("XLEN", keys.key(job.id, "complete")):
            return False
        rollouts = await self._payloads.next_groups(job.id, first, total)
        groups = [list(group) for _, group in groupby(rollouts, key=lambda rollout: rollout.state["group"])]
        twins = await self._successful_twins(job, [group[0] for group in groups])

        checked, size = first, 0
        arguments: list[Argument] = []
        for group in groups:
            if size >= _COPY_BYTES:
                break
            checked += len(group)
            if twin := twins.get(group[0].number):
                copies = [
                    (old, success_of(old, twin.job_id, new)) for old, new in zip(twin.rollouts, group, strict=True)
                ]
                if not await self._payloads.copy(twin.job_id, job.id, first, copies):
                    return False
                for new, (_, episode) in zip(group, copies, strict=True):
                    arguments += [new.number, orjson.dumps(episode.state)]
                    size += episode.size
        return bool(await self._link.run(_KEEP, job.id, first, checked, *arguments))

    async def _successful_twins(self, job: StoredJob, heads: list[StoredRollout]) -> dict[int, _Twin]:
        """By the new group's number. The first source that has a group's id decides."""
        await self._reader.fill(job.id, heads, StoredRollout.label_fields)
        wanted = {head.labels["group_id"]: head for head in heads}
        own = await self._find(job.id, list(wanted), only_checked=False)
        twins: dict[int, _Twin] = {}
        sources = await self.sources(job.id)
        for source in sources:
            found = await self._find(source, list(wanted), only_checked=True)
            same = {}
            for group_id, (first, digest) in found.items():
                head = wanted.pop(group_id)
                # It covers the row, the number of samples, the split and the sampling. The archive keeps its start.
                if own[group_id][1].startswith(digest) or digest.startswith(own[group_id][1]):
                    same[head.number] = range(first, first + head.state["size"])
            states = await asyncio.gather(*(self._payloads.states(source, numbers) for numbers in same.values()))
            excluded = await self._reader.exclusions(source, (n for numbers in same.values() for n in numbers))
            successful = {
                number: _Twin(source, old)
                for number, old in zip(same, states, strict=True)
                if all(each.state["state"] == "succeeded" and each.number not in excluded for each in old)
            }
            if successful and await self._shares_versions(job, source):
                twins |= successful
            # What a job that was deleted meanwhile no longer has would pass for what it never had.
            if (found or source == sources[0]) and not await self._jobs.is_kept(source):
                raise RollyardError("it has been deleted, by hand or when its retention ended", ErrorCode.NOT_FOUND)
        return twins

    async def _shares_versions(self, job: StoredJob, source: str) -> bool:
        """Kept rollouts have the versions of the model that sampled them, so the job must go on with that one."""
        return not job.spec.model or await self._bindings.adopt(job, source, job.spec.model.name)

    async def _find(self, job_id: str, group_ids: list[str], *, only_checked: bool) -> dict[str, tuple[int, bytes]]:
        """The first rollout number and the digest of those that the job has."""
        entries = await self._link.run(_FIND, job_id, int(only_checked), *group_ids)
        found = {group_id: entry.split() for group_id, entry in zip(group_ids, entries, strict=True) if entry}
        return {group_id: (int(first), digest) for group_id, (first, _, digest) in found.items()}


def _obstacle(old: StoredJob, new: NewJob) -> str | None:
    """Why the old job's rollouts could not pass for the new one's."""
    was, spec = old.spec, new.spec
    if was.rescore_of:
        return f"job {old.name} is a rescoring, whose tasks cannot be compared"
    if (was.model and was.model.name) != (spec.model and spec.model.name):
        return f"model.name is not job {old.name}'s, whose policy versions its rollouts have"
    if set(was.tasks.hidden_fields) != set(spec.tasks.hidden_fields):
        return f"tasks.hiddenFields is not job {old.name}'s, so its agents were given other tasks"
    if was.tasks.oracle != spec.tasks.oracle:
        return f"tasks.oracle is not job {old.name}'s, so the solutions' scores would be mixed with the agent's"
    if (was.verifier is None) != (spec.verifier is None):
        return f"only one of this job and job {old.name} has a verifier, so their rewards do not mean the same"
    return None
