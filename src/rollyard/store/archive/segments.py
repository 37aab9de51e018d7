"""Finding rollouts in a job's segments, by the short description that Redis keeps of each."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

import orjson

from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.redis import keys
from rollyard.store.redis.keys import GroupLabel
from rollyard.store.redis.link import Link

if TYPE_CHECKING:
    from rollyard.store.archive.files import Files, Row

Numbering = Literal["numbers", "sequences", "receipts"]
_MAX_RUNS = 8
_CACHED_JOBS = 32
_PAGE = 1000


def describe(name: str, **numberings: Iterable[int]) -> bytes:
    return orjson.dumps({"name": name} | {kind: runs(values) for kind, values in numberings.items()})


def runs(values: Iterable[int]) -> list[tuple[int, int]]:
    """A few inclusive ranges that cover the values, and leave out the widest gaps."""
    ordered = sorted(set(values))
    gaps = [(before, after) for before, after in pairwise(ordered) if after > before + 1]
    gaps.sort(key=lambda gap: gap[1] - gap[0], reverse=True)
    bounds = sorted([ordered[0], ordered[-1], *(value for gap in gaps[: _MAX_RUNS - 1] for value in gap)])
    return list(zip(bounds[::2], bounds[1::2], strict=True))


class Archive:
    """Each lookup returns what the archive has of what was asked for."""

    def __init__(self, link: Link, url: str | None) -> None:
        self._link = link
        self.url = url
        self._known: Callable[[str], list[JsonObject]] = lru_cache(_CACHED_JOBS)(lambda job_id: [])

    @cached_property
    def files(self) -> "Files":
        """Blocks. Not made sooner, since pyarrow takes long to import and much memory."""
        from rollyard.store.archive.files import Files

        if not self.url:
            message = "some of this job's rollouts are in an archive, and this server has no ROLLYARD_ARCHIVE_URL"
            raise RollyardError(message, ErrorCode.INTERNAL)
        return Files(self.url)

    async def states(self, job_id: str, numbers: Collection[int]) -> dict[int, bytes]:
        segments = self._holding(job_id, "numbers", numbers)
        return {number: rows[number].state async for _, rows in segments for number in numbers if number in rows}

    async def finished(self, job_id: str, sequences: Collection[int]) -> dict[int, int]:
        """Rollout numbers, by sequence number."""
        segments = self._holding(job_id, "sequences", sequences)
        return {row.sequence: n async for _, rows in segments for n, row in rows.items() if row.sequence in sequences}

    async def complete(self, job_id: str, receipts: Collection[int]) -> dict[int, GroupLabel]:
        found = {}
        async for _, rows in self._holding(job_id, "receipts", receipts):
            one_state_of_each = {row.receipt: row.state for row in rows.values() if row.receipt in receipts}
            for receipt, text in one_state_of_each.items():
                state = orjson.loads(text)
                found[receipt] = GroupLabel(state["split"], state["group"], state["size"])
        return found

    async def fields(self, job_id: str, wanted: dict[int, list[str]]) -> dict[str, bytes]:
        """Given the names of the fields that each rollout needs."""

        def read(name: str, rows: dict[int, "Row"]) -> dict[str, bytes]:
            from rollyard.store.archive.files import part_of

            places = {}
            for number in wanted.keys() & rows.keys():
                for field in wanted[number]:
                    places[field] = (rows[number].row_group, part_of(field))
            found: dict[str, bytes] = {}
            for place in set(places.values()):
                held = self.files.fields(name, *place)
                found |= {field: held[field] for field in places if field in held}
            return found

        found: dict[str, bytes] = {}
        async for name, rows in self._holding(job_id, "numbers", wanted):
            found |= await asyncio.to_thread(read, name, rows)
        return found

    async def _holding(
        self, job_id: str, numbering: Numbering, values: Collection[int]
    ) -> AsyncIterator[tuple[str, dict[int, "Row"]]]:
        """The segments that may hold some of the values."""
        if not values:
            return
        ordered = sorted(values)
        for segment in await self._segments(job_id):
            if any(bisect_left(ordered, low) < bisect_right(ordered, high) for low, high in segment[numbering]):
                name = segment["name"]
                yield name, await asyncio.to_thread(self._rows, name)

    async def _segments(self, job_id: str) -> list[JsonObject]:
        """Reads on from the last that is known. If Redis no longer has that one, all the rest are suspect too."""
        cached: list[JsonObject] = self._known(job_id)
        known = cached[:]
        while True:
            start = max(0, len(known) - 1)
            texts = await self._link.call("ZRANGE", keys.key(job_id, "segments"), start, start + _PAGE - 1)
            page = [orjson.loads(text) for text in texts]
            if known and page[:1] != known[-1:]:
                known = []
                continue
            known[start:] = page
            if len(page) < _PAGE:
                cached[:] = known
                return known

    def _rows(self, name: str) -> dict[int, "Row"]:
        return self.files.rows(name)
