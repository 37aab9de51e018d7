"""Handing complete groups to trainers. Every change reads a consumer's ledger and swaps it, or tries again."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import structlog

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.groups import Checkpoint, DropReason, Receipts, Rewind, Take, Taken, TakenGroup
from rollyard.store.consumers import checkpoints
from rollyard.store.consumers.filters import filter_group
from rollyard.store.consumers.ledger import MAX_RERUNS, Batch, Entry, Ledger
from rollyard.store.consumers.reruns import Reruns
from rollyard.store.jobs.bindings import Bindings
from rollyard.store.jobs.lifecycle import Jobs, StoredJob, missing_job
from rollyard.store.models.weights import Updates, View
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.keys import GroupLabel
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.servers.replicas import Replicas

_READ = Script("consumers/read_consumer")
_SWAP = Script("consumers/swap_consumer")

_SCAN_AT_ONCE = 256
_SCAN_PER_SWAP = 4096
# Each takes a write, and a swap that is too long in coming loses to the renewals of batches every time.
_RERUNS_PER_SWAP = 128
_RENEWALS_PER_TERM = 6

log = structlog.get_logger()


class _Seen(NamedTuple):
    now_ms: int
    text: bytes
    over: bool
    last_receipt: int
    started: int
    complete: int
    """Like `started`, of the split alone."""

    def ledger(self) -> Ledger:
        return Ledger.parse(self.text) if self.text else Ledger(split_is_fixed=False)


class Consumers:
    def __init__(
        self,
        link: Link,
        jobs: Jobs,
        reader: Reader,
        bindings: Bindings,
        updates: Updates,
        replicas: Replicas,
        lease_seconds: float,
    ) -> None:
        self._link = link
        self._jobs = jobs
        self._reader = reader
        self._reruns = Reruns(link, reader)
        self._bindings = bindings
        self._updates = updates
        self._replicas = replicas
        self._term_ms = int(lease_seconds * 1000)

    async def take(self, job: StoredJob, name: str, asked: Take, *, set_cap: bool) -> Taken:
        """All the groups that were asked for or none, so that readers cannot starve each other with parts."""
        while True:
            seen = await self._read(job, name, asked.split)
            ledger = seen.ledger()
            _check_not_rewound(name, ledger, asked.rewind_id)
            if not ledger.split_is_fixed:
                ledger.split = asked.split
                ledger.split_is_fixed = True
            if ledger.split != asked.split:
                message = f"consumer {name} reads the split {ledger.split!r}; use another name for {asked.split!r}"
                raise RollyardError(message, ErrorCode.CONFLICT)
            if set_cap:
                ledger.cap = asked.max_unconsumed
            self._reclaim(ledger, seen.now_ms, asked.id)
            if asked.id not in ledger.batches and _can_fill(ledger, seen, asked):
                await self._choose(job, ledger, seen, asked)
            if not await self._swap(job, name, seen.text, ledger):
                continue
            if asked.id in ledger.batches or not _can_fill(ledger, seen, asked):
                break
        if asked.id not in ledger.batches and asked.straggler_seconds is not None:
            await self._cancel_stragglers(job, asked.split, seen.now_ms - 1000 * asked.straggler_seconds)
        taken = await self._reply(job, ledger, seen, asked)
        if taken.exhausted and not taken.groups:
            await self._check_not_given_up(job)
            if ledger.too_late:
                raise _too_late(job, ledger)
        return taken

    async def _check_not_given_up(self, job: StoredJob) -> None:
        """A trainer must not take a job that was stopped for its failures for the end of its data."""
        stop = await self._link.fields(job.id, "job", ["stop_reason", "stop_message"])
        if "stop_reason" in stop:
            message = f"job {job.name} has no more groups: {stop['stop_message'].decode()}"
            raise RollyardError(f"{message}; `rollyard show {job.id}` has the causes", ErrorCode.CONFLICT)

    async def renew(self, job: StoredJob, name: str, batch_id: str) -> None:
        def change(ledger: Ledger, now_ms: int) -> None:
            if batch := ledger.batches.get(batch_id):
                batch.until_ms = now_ms + self._term_ms

        await self._change(job, name, change)

    async def release(self, job: StoredJob, name: str, batch_id: str) -> None:
        await self._change(job, name, lambda ledger, _: ledger.release(batch_id))

    async def acknowledge(self, job: StoredJob, name: str, given: Receipts) -> None:
        def change(ledger: Ledger, _: int) -> None:
            _check_not_rewound(name, ledger, given.rewind_id)
            ledger.acknowledge(set(given.receipts))

        await self._change(job, name, change)

    async def checkpoint(self, job: StoredJob, name: str, rewind_id: str | None) -> Checkpoint:
        ledger = (await self._read(job, name)).ledger()
        _check_not_rewound(name, ledger, rewind_id)
        saved = await checkpoints.save(self._link, job, name, ledger)
        return Checkpoint(checkpoint=str(saved), rewind_id=ledger.rewind_id)

    async def rewind(self, job: StoredJob, name: str, asked: Rewind) -> None:
        """One swap. Nothing is run again until a take finds that it must be, so the weights may go back later."""
        saved = await checkpoints.load(self._link, job, name, asked.digest)
        while True:
            seen = await self._read(job, name)
            ledger = seen.ledger()
            if ledger.rewind_id == asked.id:
                return
            if ledger.split_is_fixed and saved.split_is_fixed and ledger.split != saved.split:
                message = f"consumer {name} now reads the split {ledger.split!r}, and its checkpoint {saved.split!r}"
                raise RollyardError(f"{message}; call `remove_consumer` first", ErrorCode.CONFLICT)
            if await self._swap(job, name, seen.text, ledger.rewound_to(saved, asked.id)):
                return

    async def remove(self, job: StoredJob, name: str) -> None:
        while text := (await self._read(job, name)).text:
            await self._link.run(_SWAP, job.id, name, text, "", keys.split_key(Ledger.parse(text).split))

    def _reclaim(self, ledger: Ledger, now_ms: int, own_id: str) -> None:
        # After an outage, readers get a whole term to be heard from.
        if now_ms > self._replicas.steady_since_ms + self._term_ms:
            for batch_id, batch in list(ledger.batches.items()):
                if batch.until_ms < now_ms and batch_id != own_id:
                    ledger.release(batch_id)
        if own_id in ledger.batches:
            ledger.batches[own_id].until_ms = now_ms + self._term_ms

    async def _choose(self, job: StoredJob, ledger: Ledger, seen: _Seen, asked: Take) -> None:
        policy = await self._bindings.policy(job)
        weights = await self._updates.current(policy) if policy else View()
        chosen: list[Entry] = []
        stop = min(seen.last_receipt, ledger.cursor + _SCAN_PER_SWAP)
        most_reruns = ledger.rerun.total() + _RERUNS_PER_SWAP
        while len(chosen) < asked.groups and (ledger.ready or ledger.cursor < stop):
            if ledger.rerun.total() >= most_reruns:
                ledger.ready = chosen + ledger.ready
                return
            wanted = min(asked.groups - len(chosen), _SCAN_AT_ONCE)
            if not ledger.ready:
                await self._scan(job, ledger, wanted, stop)
            entries = ledger.ready[:wanted]
            ledger.ready = ledger.ready[wanted:]
            groups = [range(entry.first, entry.first + entry.size) for entry in entries]
            numbers = [number for group in groups for number in group]
            rollouts = {rollout.number: rollout for rollout in await self._reader.exactly(job, numbers)}
            excluded = await self._reader.exclusions(job.id, numbers)
            drops = []
            for entry, group in zip(entries, groups, strict=True):
                members = [rollouts[number] for number in group]
                verdict = filter_group(members, excluded, asked, weights, resumed=bool(ledger.rewind_id))
                if isinstance(verdict, str):
                    drops.append((entry, verdict))
                else:
                    chosen.append(entry._replace(left_out=verdict))
            await asyncio.gather(
                *(self._drop(job, ledger, asked, entry, reason, rollouts[entry.first]) for entry, reason in drops)
            )
        if len(chosen) == asked.groups or (chosen and seen.over and ledger.cursor == seen.last_receipt):
            ledger.batches[asked.id] = Batch(until_ms=seen.now_ms + self._term_ms, entries=chosen)
        else:
            ledger.ready = chosen

    async def _drop(
        self, job: StoredJob, ledger: Ledger, asked: Take, entry: Entry, reason: DropReason, first: StoredRollout
    ) -> None:
        """A rerun is added before the swap that claims it. If that swap fails, the next try finds the same one."""
        claim = ledger.next_claim(entry, reason, asked.rerun)
        if claim is None:
            ledger.drop(entry, reason)
            return
        allowed = claim.reruns <= MAX_RERUNS
        rerun = await self._reruns.add(job, first) if allowed else None
        if rerun is not None:
            ledger.drop_for_rerun(entry, reason, rerun, claim)
            return
        await self._reader.fill(job.id, [first], StoredRollout.label_fields)
        ledger.give_up(entry, reason, first.labels["task_id"], too_late=allowed)
        log.warning("task_given_up", job=job.name, job_id=job.id, task_id=first.labels["task_id"], reason=reason)

    async def _scan(self, job: StoredJob, ledger: Ledger, wanted: int, stop: int) -> None:
        split = keys.split_key(ledger.split)
        labels = await self._reader.complete(job.id, ledger.cursor, min(_SCAN_AT_ONCE, stop - ledger.cursor))
        if not labels:
            raise missing_job(job.id)
        origins = await self._reruns.origins(job.id, (label.first for label in labels if label.split_key == split))
        for label in labels:
            ledger.cursor += 1
            if label.split_key == split:
                origin = origins.get(label.first)
                ledger.admit(Entry(ledger.cursor, label.first, label.size), origin.parent if origin else None)
            if len(ledger.ready) == wanted:
                return

    async def _cancel_stragglers(self, job: StoredJob, split: str, half_done_by_ms: float) -> None:
        labels = await self._link.call("ZRANGEBYSCORE", keys.key(job.id, "stragglers"), 0, half_done_by_ms)
        groups = [label for label in map(GroupLabel.parse, labels) if label.split_key == keys.split_key(split)]
        await self._jobs.cancel_rollouts(job, [n for group in groups for n in group.numbers], stragglers=True)

    async def _reply(self, job: StoredJob, ledger: Ledger, seen: _Seen, asked: Take) -> Taken:
        entries = ledger.batches[asked.id].entries if asked.id in ledger.batches else []
        origins = await self._reruns.origins(job.id, (entry.first for entry in entries if entry.first in ledger.claims))
        groups = [
            TakenGroup(
                receipt=entry.receipt,
                rollout_ids=[keys.rollout_id(job.id, n) for n in entry.numbers],
                rerun_of=origins[entry.first].group_id if entry.first in origins else None,
            )
            for entry in entries
        ]
        status = ledger.status(seen.started, seen.complete)
        facts = [f"{status.ready} of {asked.groups} groups of the split {asked.split!r} are ready"]
        facts.append(f"{seen.started - seen.complete} have started and are not complete")
        if status.held:
            facts.append(f"{status.held} are held and not acknowledged")
        facts += [f"{count} were dropped ({reason})" for reason, count in status.dropped.items()]
        # Readers that each hold a batch would wait for each other for ever.
        awaits_others = ledger.batches and ledger.batches.keys().isdisjoint(asked.holding)
        return Taken(
            groups=groups,
            exhausted=seen.over and not status.ready and not awaits_others,
            missing=None if groups else "; ".join(facts),
            renew_seconds=self._term_ms / 1000 / _RENEWALS_PER_TERM,
            rewind_id=ledger.rewind_id,
        )

    async def _read(self, job: StoredJob, name: str, split: str = "") -> _Seen:
        of_split = [f"{counter}.{keys.split_key(split)}" for counter in ("started", "complete")]
        reply = await self._link.run(_READ, job.id, name, "name", "finished_at", "complete", *of_split)
        now_ms, text, (exists, over, *counts) = reply
        if not exists:
            raise missing_job(job.id)
        return _Seen(now_ms, text or b"", bool(over), *(int(count or 0) for count in counts))

    async def _swap(self, job: StoredJob, name: str, old: bytes, ledger: Ledger) -> bool:
        ledger.prune_spares()
        new = ledger.encoded()
        return new == old or bool(await self._link.run(_SWAP, job.id, name, old, new, keys.split_key(ledger.split)))

    async def _change(self, job: StoredJob, name: str, change: Callable[[Ledger, int], None]) -> None:
        while True:
            seen = await self._read(job, name)
            if not seen.text:
                raise RollyardError(f"job {job.name} has no consumer {name}", ErrorCode.NOT_FOUND)
            ledger = Ledger.parse(seen.text)
            change(ledger, seen.now_ms)
            if await self._swap(job, name, seen.text, ledger):
                return


def _check_not_rewound(name: str, ledger: Ledger, known_id: str | None) -> None:
    """A trainer that was taken for dead must not use up the groups of the one that has replaced it."""
    if ledger.rewind_id and known_id is not None and known_id != ledger.rewind_id:
        message = f"consumer {name} has been rewound, so what was begun before that no longer counts"
        advice = "Stop if another trainer has taken over. Otherwise take a new batch, with a new store if another"
        raise RollyardError(f"{message}. {advice} did the rewind", ErrorCode.CONFLICT)


def _too_late(job: StoredJob, ledger: Ledger) -> RollyardError:
    problem = f"job {job.name} had finished before {ledger.too_late} of its tasks could be run again"
    advice = "Add them to a new job, and close a job only once training has ended"
    return RollyardError(f"{problem}. The last to be given up: {ledger.last_given_up}. {advice}", ErrorCode.CONFLICT)


def _can_fill(ledger: Ledger, seen: _Seen, asked: Take) -> bool:
    return seen.complete - ledger.settled - ledger.held >= (1 if seen.over else asked.groups)
