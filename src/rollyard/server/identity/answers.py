"""Remembering what the API server said, and bounding how often it is asked."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache, TTLCache

from rollyard.schemas.errors import ErrorCode, RollyardError

T = TypeVar("T")

KEPT_SECONDS = 10
FAILURE_SECONDS = 1
BURST = 100
PER_SECOND = 10
_SIZE = 4096


class Answers(Generic[T]):
    """None is a refusal.

    New questions draw on an allowance, and get their share back unless they are refused. So a flood of wrong keys costs
    `PER_SECOND` reviews. A question that was granted the last time draws on nothing, so the flood cannot shut it out.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._answers: TTLCache[Hashable, asyncio.Task[T | None]] = TTLCache(_SIZE, KEPT_SECONDS, clock)
        self._failures: TTLCache[Hashable, str] = TTLCache(_SIZE, FAILURE_SECONDS, clock)
        self._granted: LRUCache[Hashable, bool] = LRUCache(_SIZE)
        self._allowance = float(BURST)
        self._counted_at = clock()

    async def get(self, question: Hashable, ask: Callable[[], Awaitable[T | None]]) -> T | None:
        if failure := self._failures.get(question):
            raise RollyardError(failure, ErrorCode.UNAVAILABLE)
        answer = self._answers.get(question)
        if answer is None:
            if question not in self._granted:
                self._draw()
            answer = self._answers[question] = asyncio.create_task(self._ask(question, ask))
        # Others may be waiting for the same answer.
        return await asyncio.shield(answer)

    def _draw(self) -> None:
        now = self._clock()
        self._allowance = min(BURST, self._allowance + (now - self._counted_at) * PER_SECOND)
        self._counted_at = now
        if self._allowance < 1:
            message = "too many new or wrong keys are being checked with Kubernetes: try again"
            raise RollyardError(message, ErrorCode.UNAVAILABLE)
        self._allowance -= 1

    async def _ask(self, question: Hashable, ask: Callable[[], Awaitable[T | None]]) -> T | None:
        try:
            answer = await ask()
        except RollyardError as error:
            self._answers.pop(question, None)
            self._failures[question] = str(error)
            raise
        was_granted = self._granted.pop(question, False)
        if answer is not None:
            self._granted[question] = True
            if not was_granted:
                self._allowance += 1
        return answer
