"""Batches bounded by weight, since one rollout may be a thousand times the size of another."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
BATCH_BYTES = 16 << 20
# What an item takes in memory, however little it holds.
_OVERHEAD_BYTES = 8192


def batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item) + _OVERHEAD_BYTES
        if total >= BATCH_BYTES:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
