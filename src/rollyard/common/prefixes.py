"""Finding what a long prompt has in common with an earlier one."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

from xxhash import xxh3_128_intdigest

_SEED = secrets.randbits(64)


class Fingerprint(NamedTuple):
    """Recognises some bytes at the start of others, without keeping them. It is good only in this process."""

    size: int
    digest: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> Self:
        return cls(len(data), xxh3_128_intdigest(data, _SEED))

    @classmethod
    def of_items(cls, json_list: bytes) -> Self:
        return cls.of(memoryview(json_list)[:-1])

    def starts(self, data: bytes) -> bool:
        return self == self.of(memoryview(data)[: self.size])

    def starts_items(self, json_list: bytes) -> bool:
        """The last of the items must end there too, or `[1` would start `[12]`."""
        return json_list[self.size : self.size + 1] in (b",", b"]") and self.starts(json_list)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Of the prefix that two sequences of one type have in common. By halves, since slices are compared in C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
