"""What one consumer has been given. Pure."""

from collections import Counter
from typing import NamedTuple, Self

from pydantic import BaseModel

from rollyard.schemas.jobs import Consumer
from rollyard.store.redis import keys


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


class Ledger(BaseModel):
    """Each of the split's groups up to receipt `cursor` is ready, in a batch, acknowledged or dropped."""

    split: str
    cap: int | None = None
    cursor: int = 0
    ready: list[Entry] = []
    batches: dict[str, Batch] = {}
    acknowledged: int = 0
    dropped: Counter[str] = Counter()
    left_out: Counter[str] = Counter()

    @classmethod
    def parse(cls, text: bytes) -> Self:
        return cls.model_validate_json(text.split(b" ", 2)[2])

    def encoded(self) -> bytes:
        """`swap_consumer.lua` reads the first two words."""
        allowed = self.settled + self.cap if self.cap else "-"
        return f"{keys.split_key(self.split)} {allowed} {self.model_dump_json()}".encode()

    @property
    def settled(self) -> int:
        return self.acknowledged + self.dropped.total()

    @property
    def held(self) -> int:
        return sum(len(batch.entries) for batch in self.batches.values())

    def status(self, started: int, complete: int) -> Consumer:
        """Given how many groups of the split have started, and are complete."""
        return Consumer(
            split=self.split,
            ready=complete - self.settled - self.held,
            held=self.held,
            acknowledged=self.acknowledged,
            dropped=self.dropped,
            left_out=self.left_out,
            at_cap=self.cap is not None and started >= self.settled + self.cap,
        )

    def release(self, batch_id: str) -> None:
        if batch := self.batches.pop(batch_id, None):
            self.ready = sorted(self.ready + batch.entries)

    def acknowledge(self, receipts: set[int]) -> None:
        """Wherever they are, since a batch that had lapsed was trained on all the same."""
        for entries in (self.ready, *(batch.entries for batch in self.batches.values())):
            for entry in entries:
                if entry.receipt in receipts:
                    self.acknowledged += 1
                    self.left_out.update(entry.left_out.values())
            entries[:] = [entry for entry in entries if entry.receipt not in receipts]
        self.batches = {name: batch for name, batch in self.batches.items() if batch.entries}
