"""Moving complete groups to the archive, and deleting jobs.

A move is planned, written, committed, and only then evicted from Redis. The plan fixes its groups and its file's name,
so after a crash at any point, any replica makes the same move again.
"""

import asyncio
import hashlib
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import structlog

from rollyard.schemas.errors import RollyardError
from rollyard.store.archive.segments import Archive, describe
from rollyard.store.jobs.lifecycle import Jobs, StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.reading.records import record
from rollyard.store.redis import keys
from rollyard.store.redis.apart import LastKnown, TasksByName
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.servers.replicas import Replicas
from rollyard.store.servers.shares import Shares

if TYPE_CHECKING:
    from rollyard.store.archive.files import Draft

_PLAN = Script("upkeep/plan_move")
_COMMIT = Script("upkeep/commit_move")
_EVICT = Script("upkeep/evict_groups")
_EVICT_FIELDS = Script("upkeep/evict_fields")
_MEASURE = Script("upkeep/measure_fields")
_MARK = Script("upkeep/mark_job")

_PAUSE_SECONDS = 2
_SEGMENT_ROLLOUTS = 2000
# Of stored steps. A long rollout is a row group by itself, and every read parses a description of each.
_SEGMENT_STEP_BYTES = 64 << 20
_AT_ONCE = 250
_BATCH_BYTES = 4 << 20
# Guesses at what stored steps grow to: uncompressed, and each with its whole prompt.
_COMPRESSION = 8
_ENTRY_BYTES = 64 << 10

log = structlog.get_logger()


class Keeping(NamedTuple):
    archive_url: str | None
    archive_after_seconds: float
    retention_seconds: float | None

    @property
    def needs_archiver(self) -> bool:
        return bool(self.archive_url) or self.retention_seconds is not None


class Archiver:
    def __init__(
        self,
        link: Link,
        jobs: Jobs,
        reader: Reader,
        archive: Archive,
        shares: Shares,
        replicas: Replicas,
        keeping: Keeping,
        lease_seconds: float,
    ) -> None:
        self._link = link
        self._jobs = jobs
        self._reader = reader
        self._archive = archive
        self._shares = shares
        self._replicas = replicas
        self._keeping = keeping
        self._term_ms = int(lease_seconds * 1000)
        self._own_id = secrets.token_hex(6)
        self._index = LastKnown(link, "ZRANGE", keys.JOB_INDEX, 0, -1)
        self._due: dict[str, float] = {}
        """When to look next at each entry of the index of jobs."""
        self._entries_by_node: dict[str, list[str]] = {}

    async def run_forever(self) -> None:
        """One move at a time for each Redis node, which bounds the memory that moves take."""
        rounds = TasksByName(self._tend_jobs_of)
        try:
            while self._keeping.needs_archiver:
                self._due = {entry: self._due.get(entry, 0) for entry in await self._index.members()}
                self._entries_by_node = defaultdict(list)
                for entry, due in self._due.items():
                    if due < math.inf:
                        self._entries_by_node[self._link.node_of(entry.split()[2])].append(entry)
                # A server of the first release could not read our files, and does the archiving itself.
                if not self._replicas.include_first_release:
                    rounds.start(self._entries_by_node)
                await asyncio.sleep(min(_PAUSE_SECONDS, 0.1 + self._keeping.archive_after_seconds / 2))
        finally:
            rounds.cancel()

    async def _tend_jobs_of(self, node: str) -> None:
        """Until none of them has more to do."""
        busy = True
        while busy:
            busy = False
            for entry in self._entries_by_node.get(node, []):
                is_due = self._due.get(entry, math.inf) <= time.monotonic()
                if is_due and self._shares.has("archive", entry) and await self._tend(entry):
                    busy = True

    async def delete(self, job: StoredJob) -> None:
        """Files first, so that a crash leaves a marked job and never files without one."""
        await self._link.run(_MARK, job.id, "deleting", 1)
        archived, planned = await self._link.call("HMGET", keys.key(job.id, "job"), "archived", "plan")
        if self._archive.url and (archived or planned):
            await asyncio.to_thread(lambda: self._archive.files.delete_job(job.id))
        await self._jobs.delete(job)

    async def _tend(self, entry: str) -> bool:
        """One piece of work for one job, if it has any."""
        job = None
        try:
            if not (job := await self._jobs.indexed(entry.encode())):
                return False
            need, *plan = await self._plan(job)
            if need == b"rest":
                self._due[entry] = math.inf
            elif need == b"delete":
                await self.delete(job)
            elif need == b"evict":
                await self._evict(job, int(plan[0]))
            elif need == b"move":
                await self._move(job, int(plan[0]), *plan[1].decode().split())
        except Exception as error:
            expected = isinstance(error, RollyardError)
            names = {"job": job.name, "job_id": job.id} if job else {}
            log.warning("archive_failed", **names, error=str(error), exc_info=not expected)
            self._due[entry] = time.monotonic() + 2 * _PAUSE_SECONDS
            if job:
                with suppress(RollyardError):
                    await self._link.run(_MARK, job.id, "archive_error", str(error), "mover_until", 0)
            return False
        return need in (b"evict", b"move")

    async def _plan(self, job: StoredJob) -> list[bytes]:
        """Also renews this replica's claim on the plan."""
        url, after, retention = self._keeping
        after_ms: float | str = ""
        if url:
            after_ms = 0 if await self._jobs.is_full(job.id) else after * 1000
        retention_ms = "" if retention is None else retention * 1000
        reply: list[bytes] = await self._link.run(
            _PLAN, job.id, after_ms, retention_ms, _SEGMENT_ROLLOUTS, self._own_id, self._term_ms, secrets.token_hex(4)
        )
        return reply

    async def _move(self, job: StoredJob, after: int, last: str, token: str) -> None:
        labels = await self._reader.complete(job.id, after, int(last) - after)
        receipts = {number: receipt for receipt, label in enumerate(labels, after + 1) for number in label.numbers}
        rollouts = _one_segment(await self._reader.exactly(job, list(receipts)))
        receipts = {rollout.number: receipts[rollout.number] for rollout in rollouts}
        moved = max(receipts.values())
        name = f"{job.id}/{after + 1:012}-{moved:012}-{token}.parquet"
        try:
            await self._write(job, name, rollouts, receipts)
            sequences = (rollout.state["sequence"] for rollout in rollouts)
            segment = describe(name, numbers=receipts, sequences=sequences, receipts=receipts.values())
            await self._link.run(_COMMIT, job.id, f"{last} {token}", moved, segment)
        finally:
            if not await self._jobs.is_kept(job.id):
                await asyncio.to_thread(lambda: self._archive.files.delete_job(job.id))

    async def _write(self, job: StoredJob, name: str, rollouts: list[StoredRollout], receipts: dict[int, int]) -> None:
        def begin() -> "Draft":
            from rollyard.store.archive.files import Draft

            return Draft(self._archive.files, name)

        excluded = await self._reader.exclusions(job.id, receipts)
        stop_message = await self._reader.stop_message(job.id, rollouts)
        draft = await asyncio.to_thread(begin)
        try:
            for batch in _batches(rollouts, await self._sizes(job, rollouts)):
                await self._reader.fill(job.id, batch, StoredRollout.all_fields)
                records = (record(job, r, stop_message, excluded.get(r.number)) for r in batch)
                await asyncio.to_thread(draft.add, batch, receipts, records)
                for rollout in batch:
                    rollout.data = {}
                await self._plan(job)
            await asyncio.to_thread(draft.publish)
        except Exception:
            await asyncio.to_thread(draft.discard)
            raise

    async def _sizes(self, job: StoredJob, rollouts: list[StoredRollout]) -> list[int]:
        """About how much memory each takes as a record."""
        sizes = []
        for start in range(0, len(rollouts), _AT_ONCE):
            batch = rollouts[start : start + _AT_ONCE]
            names = list({name for rollout in batch for name in rollout.summary_fields()})
            lengths = dict(zip(names, await self._link.run(_MEASURE, job.id, *names), strict=True))
            for rollout in batch:
                size = sum(lengths[name] for name in rollout.summary_fields())
                for attempt in rollout.tries:
                    size += _COMPRESSION * attempt.get("bytes", 0) + _ENTRY_BYTES * attempt.get("entries", 0)
                    size += sum(attempt.get("artifacts", {}).values())
                sizes.append(size)
        return sizes

    async def _evict(self, job: StoredJob, archived: int) -> None:
        entries = await self._link.call("XRANGE", keys.key(job.id, "complete"), "-", archived, "COUNT", _AT_ONCE)
        groups: dict[bytes, keys.GroupLabel] = {}
        numbers: list[int] = []
        for receipt, fields in entries:
            if len(numbers) < _AT_ONCE:
                groups[receipt] = keys.GroupLabel.parse(fields[b"g"])
                numbers += groups[receipt].numbers
        rollouts = {rollout.number: rollout for rollout in await self._reader.exactly(job, numbers)}
        firsts = [rollouts[label.first] for label in groups.values()]
        await self._reader.fill(job.id, firsts, StoredRollout.label_fields)
        names = [name for rollout in rollouts.values() for name in rollout.own_fields()]
        # This replica may have stalled while the job was deleted, and its id used again.
        same_job = hashlib.sha1(job.secret, usedforsecurity=False).hexdigest()
        for start in range(0, len(names), 1000):
            await self._link.run(_EVICT_FIELDS, job.id, same_job, *names[start : start + 1000])
        arguments: list[Argument] = []
        for receipt, first in zip(groups, firsts, strict=True):
            arguments += [receipt, first.number, first.labels["group_id"]]
        await self._link.run(_EVICT, job.id, same_job, *arguments)


def _one_segment(rollouts: list[StoredRollout]) -> list[StoredRollout]:
    """The first groups of a plan. The same every time, since a move may be made again."""
    size = 0
    for position, rollout in enumerate(rollouts):
        if size >= _SEGMENT_STEP_BYTES and rollout.sample == 0:
            return rollouts[:position]
        size += sum(attempt.get("bytes", 0) for attempt in rollout.tries)
    return rollouts


def _batches(rollouts: list[StoredRollout], sizes: list[int]) -> Iterator[list[StoredRollout]]:
    """As many as are safe to hold in memory at once."""
    batch: list[StoredRollout] = []
    held = 0
    for rollout, size in zip(rollouts, sizes, strict=True):
        batch.append(rollout)
        held += size
        if len(batch) == _AT_ONCE or held >= _BATCH_BYTES:
            yield batch
            batch = []
            held = 0
    if batch:
        yield batch
