"""Searching rollouts for a text: in the steps, outputs, errors and logs of all their attempts."""

import asyncio
import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from rollyard.schemas.records import SearchHit
from rollyard.store.reading.reader import Reader
from rollyard.store.reading.records import error_of
from rollyard.store.reading.texts import data_texts, step_texts
from rollyard.store.rollouts.stored import StoredRollout

_SECONDS_PER_PAGE = 1.0
_ROLLOUTS_AT_ONCE = 50
_STEP_BYTES_AT_ONCE = 2 << 20
_EXCERPT_MARGIN = 60
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Search:
    """That of one request. It always reads one rollout, so that the cursor moves, and begins none after its time."""

    def __init__(self, reader: Reader, job_id: str, text: str, limit: int) -> None:
        self.hits: dict[int, SearchHit] = {}
        """By the rollout's number."""
        self.is_over = False
        self._reader = reader
        self._job_id = job_id
        self._wanted = _folded(text)
        self._limit = limit
        self._deadline = time.monotonic() + _SECONDS_PER_PAGE

    async def read(self, rollouts: list[StoredRollout]) -> list[StoredRollout]:
        """Adds to `hits` until the search is over. Returns the rollouts that it has not read."""
        while rollouts and not self.is_over:
            batch = _first_batch(rollouts)
            stop_message = await self._reader.stop_message(self._job_id, batch)
            await self._reader.fill(self._job_id, batch, _searched_fields)
            # Heartbeats and model calls must not wait for this.
            searched = await asyncio.to_thread(self._search_batch, batch, stop_message)
            for rollout in batch:
                rollout.data = {}
            rollouts = rollouts[searched:]
        return rollouts

    def _search_batch(self, batch: list[StoredRollout], stop_message: str) -> int:
        """Returns how many it has searched."""
        for searched, rollout in enumerate(batch, 1):
            if hit := self._first_hit(rollout, stop_message):
                self.hits[rollout.number] = hit
            if len(self.hits) >= self._limit or time.monotonic() >= self._deadline:
                self.is_over = True
                return searched
        return len(batch)

    def _first_hit(self, rollout: StoredRollout, stop_message: str) -> SearchHit | None:
        for attempt, part, texts in _parts(rollout, stop_message, overlap=len(self._wanted)):
            for text in texts:
                if (start := _folded(text).find(self._wanted)) >= 0:
                    excerpt = _excerpt(text, start, start + len(self._wanted))
                    return SearchHit(attempt=attempt, part=part, excerpt=excerpt)
        return None


def _tries(rollout: StoredRollout) -> range:
    return range(1, len(rollout.tries) + 1)


def _first_batch(rollouts: list[StoredRollout]) -> list[StoredRollout]:
    sizes = (sum(map(rollout.step_bytes, _tries(rollout))) for rollout in rollouts[:_ROLLOUTS_AT_ONCE])
    fitting = len([total for total in accumulate(sizes) if total <= _STEP_BYTES_AT_ONCE])
    return rollouts[: max(fitting, 1)]


def _searched_fields(rollout: StoredRollout) -> list[str]:
    return rollout.ending_fields() + [name for index in _tries(rollout) for name in rollout.step_fields(index)]


def _parts(rollout: StoredRollout, stop_message: str, overlap: int) -> Iterator[tuple[int | None, str, Iterable[str]]]:
    """The attempt, name and texts of each part, from the last attempt back."""
    if "swept" in rollout.state and (error := error_of(rollout, stop_message)):
        yield None, "error", [error["message"]]
    for index in reversed(_tries(rollout)):
        ending = rollout.ending(index)
        if error := ending.get("error"):
            yield index, "error", [_COLOUR_CODE.sub("", error["message"])]
        yield index, "steps", step_texts(rollout.steps(index), overlap)
        yield index, "output", data_texts(ending.get("result", {}).get("output"))
        yield index, "log", [_COLOUR_CODE.sub("", ending.get("log", ""))]


def _folded(text: str) -> str:
    """A line break counts as a space, which is what it becomes when it is pasted into a search box."""
    return text.casefold().replace("\n", " ")


def _excerpt(text: str, folded_start: int, folded_end: int) -> tuple[str, str, str]:
    def unfolded(position: int) -> int:
        # Folding makes some characters longer, such as ß.
        if text.isascii():
            return position
        return bisect_left(range(position), position, key=lambda length: len(text[:length].casefold()))

    start, end = unfolded(folded_start), unfolded(folded_end)
    before = text[max(start - _EXCERPT_MARGIN, 0) : start]
    after = text[end : end + _EXCERPT_MARGIN]
    if start > _EXCERPT_MARGIN:
        before = f"…{before}"
    if end + _EXCERPT_MARGIN < len(text):
        after = f"{after}…"
    return before, text[start:end], after
