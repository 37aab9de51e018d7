"""What one consumer has been given. Pure.

A checkpoint is a copy of a ledger, and a rewind puts it back, so the groups after its cursor are judged afresh.
A rerun is a group like any other, but only a ledger that has a claim on it lets it through. A task therefore has one
group at a time that can reach the consumer, whatever other consumers or abandoned histories have had run.
"""

from collections import Counter
from typing import NamedTuple, Self

from pydantic import BaseModel

from rollyard.schemas.groups import DropReason
from rollyard.schemas.jobs import Consumer
from rollyard.store.redis import keys

MAX_RERUNS = 3
_TASKS_NAMED = 10


class Entry(NamedTuple):
    """A complete group."""

    receipt: int
    first: int
    size: int
    left_out: dict[int, str] = {}
    """Why each rollout that the reader does not get was left out."""

    @property
    def numbers(self) -> list[int]:
        return [number for number in range(self.first, self.first + self.size) if number not in self.left_out]


class Batch(BaseModel):
    until_ms: int
    entries: list[Entry]


class Claim(NamedTuple):
    """On a rerun, from when it is asked for until it is acknowledged or dropped."""

    reruns: int = 0
    """How many the task has had, less those for rollbacks, which are no fault of the task."""
    owed: bool = False
    """A rewind took the task back, so it is not to be lost as stale either."""


class Ledger(BaseModel):
    """Each of the split's groups up to receipt `cursor` is ready, in a batch, acknowledged, dropped or skipped."""

    split: str = "train"
    split_is_fixed: bool = True
    """False until the first take, for a consumer that began with a checkpoint."""
    cap: int | None = None
    cursor: int = 0
    ready: list[Entry] = []
    batches: dict[str, Batch] = {}
    acknowledged: int = 0
    dropped: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    rerun: Counter[str] = Counter()
    given_up: Counter[str] = Counter()
    last_given_up: list[str] = []
    too_late: int = 0
    """How many were given up because the job had finished."""
    skipped: int = 0
    claims: dict[int, Claim] = {}
    """By the first rollout number of the rerun."""
    spares: dict[int, Entry] = {}
    """Skipped reruns that may yet be claimed, by the first rollout number of the group that each runs again."""
    rewind_id: str = ""
    rewound_from: int = 0
    """The furthest that the cursor had come before a rewind."""

    @classmethod
    def parse(cls, text: bytes) -> Self:
        return cls.model_validate_json(text.split(b" ", 2)[2])

    def encoded(self) -> bytes:
        """`swap_consumer.lua` reads the first two words."""
        allowed = self.settled + self.cap if self.cap else "-"
        return f"{keys.split_key(self.split)} {allowed} {self.model_dump_json()}".encode()

    @property
    def settled(self) -> int:
        return self.acknowledged + self.dropped.total() + self.skipped

    @property
    def held(self) -> int:
        return sum(len(batch.entries) for batch in self.batches.values())

    def status(self, started: int, complete: int, *, waiting: int = 0) -> Consumer:
        """Given how many groups of the split have started, are complete, and have not started."""
        return Consumer(
            split=self.split,
            pending=waiting + started - complete,
            ready=complete - self.settled - self.held,
            held=self.held,
            acknowledged=self.acknowledged,
            dropped=self.dropped,
            rerun=self.rerun,
            given_up=self.given_up,
            last_given_up=self.last_given_up,
            skipped=self.skipped,
            left_out=self.left_out,
            at_cap=self.cap is not None and started >= self.settled + self.cap,
        )

    def admit(self, entry: Entry, parent: int | None) -> None:
        """The split's next complete group, which is a rerun if it has a `parent`."""
        if parent is None or entry.first in self.claims:
            self.ready.append(entry)
        else:
            self.skipped += 1
            self.spares[parent] = entry

    def prune_spares(self) -> None:
        """For when no entry is being judged. A rerun completes after its parent, so one pass follows a chain."""
        if not self.spares:
            return
        unsettled = {entry.first for entry in self.ready}
        unsettled.update(entry.first for batch in self.batches.values() for entry in batch.entries)
        for parent, spare in sorted(self.spares.items()):
            if parent in unsettled:
                unsettled.add(spare.first)
            else:
                del self.spares[parent]

    def next_claim(self, entry: Entry, reason: DropReason, asked: list[DropReason]) -> Claim | None:
        """If the task of a group that is to be dropped should run again. It may be past `MAX_RERUNS`."""
        reruns, owed = self.claims.get(entry.first, Claim())
        if reason == "rolled_back" and self.rewind_id:
            return Claim(reruns, owed=True)
        owed = owed or entry.receipt <= self.rewound_from
        if reason in asked or (reason == "stale" and owed):
            return Claim(reruns if reason == "rolled_back" else reruns + 1, owed)
        return None

    def drop(self, entry: Entry, reason: DropReason) -> None:
        self.dropped[reason] += 1
        self.claims.pop(entry.first, None)

    def drop_for_rerun(self, entry: Entry, reason: DropReason, rerun: int, claim: Claim) -> None:
        self.drop(entry, reason)
        self.rerun[reason] += 1
        self.claims[rerun] = claim
        if spare := self.spares.pop(entry.first, None):
            self.skipped -= 1
            self.ready.append(spare)

    def give_up(self, entry: Entry, reason: DropReason, task_id: str, *, too_late: bool) -> None:
        self.drop(entry, reason)
        self.given_up[reason] += 1
        self.last_given_up = [*self.last_given_up, task_id][-_TASKS_NAMED:]
        if too_late:
            self.too_late += 1

    def rewound_to(self, saved: Self, rewind_id: str) -> Self:
        """The saved ledger, with no batch held. The cap is a setting and no part of the history, so it stays."""
        ledger = saved.model_copy(deep=True)
        for batch_id in list(ledger.batches):
            ledger.release(batch_id)
        if self.split_is_fixed:
            ledger.split = self.split
            ledger.split_is_fixed = True
            ledger.cap = self.cap
        ledger.rewind_id = rewind_id
        ledger.rewound_from = max(self.cursor, self.rewound_from, saved.cursor, saved.rewound_from)
        return ledger

    def release(self, batch_id: str) -> None:
        if batch := self.batches.pop(batch_id, None):
            self.ready = sorted(self.ready + batch.entries)

    def acknowledge(self, receipts: set[int]) -> None:
        """Wherever they are, since a batch that had lapsed was trained on all the same."""
        for entries in (self.ready, *(batch.entries for batch in self.batches.values())):
            for entry in entries:
                if entry.receipt in receipts:
                    self.acknowledged += 1
                    self.claims.pop(entry.first, None)
                    self.left_out.update(entry.left_out.values())
            entries[:] = [entry for entry in entries if entry.receipt not in receipts]
        self.batches = {name: batch for name, batch in self.batches.items() if batch.entries}
