"""Giving attempts their endpoints. Calls that wait at the same time share one read and one write."""

import asyncio
import itertools
import zlib
from collections import Counter
from typing import NamedTuple

from rollyard.gateway.routing.choice import choose
from rollyard.schemas.base import Stage
from rollyard.store.redis.keys import AttemptId
from rollyard.store.routing.placements import Placement, Placements, Sample, Snapshot

_READ_AT_ONCE = 64
# After so many writes were refused for another process's, slightly old loads will do.
_EXACT_TRIES = 8


class _Question(NamedTuple):
    """All that calls must have in common to be placed together."""

    job_id: str
    stage: Stage
    auxiliary: str
    candidates: tuple[str, ...]
    former: str | None


_Waiting = dict[AttemptId, list[asyncio.Future[str]]]


class Placer:
    def __init__(self, placements: Placements) -> None:
        self._placements = placements
        self._waiting: dict[_Question, _Waiting] = {}
        self._tasks: dict[_Question, asyncio.Task[None]] = {}

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def place(self, placement: Placement, candidates: tuple[str, ...], former: str | None) -> str:
        """The one of the candidates that the attempt uses from now on.

        `former` is what was once the model's only endpoint, for which no placements were stored.
        """
        attempt = placement.attempt
        question = _Question(attempt.job_id, attempt.stage, placement.auxiliary, candidates, former)
        if question not in self._tasks:
            self._waiting[question] = {}
            self._tasks[question] = asyncio.create_task(self._answer_all(question))
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting[question].setdefault(attempt, []).append(answer)
        return await answer

    async def _answer_all(self, question: _Question) -> None:
        waiting = self._waiting[question]
        try:
            while attempts := list(itertools.islice(waiting, _READ_AT_ONCE)):
                # An attempt that has ended is not stored. Its call finds that out when it is recorded.
                anywhere = dict.fromkeys(attempts, question.candidates[0])
                for attempt, endpoint in (anywhere | await self._place(question, attempts)).items():
                    for answer in waiting.pop(attempt, ()):
                        if not answer.done():
                            answer.set_result(endpoint)
        except Exception as error:
            for answer in itertools.chain(*waiting.values()):
                if not answer.done():
                    answer.set_exception(error)
        finally:
            del self._tasks[question], self._waiting[question]

    async def _place(self, question: _Question, attempts: list[AttemptId]) -> dict[AttemptId, str]:
        """The endpoints of the live ones among these attempts and their siblings."""
        job_id, auxiliary = question.job_id, question.auxiliary
        tries = 0
        while True:
            tries += 1
            snapshot = await self._placements.read(job_id, question.stage, auxiliary, attempts)
            moves = _plan(question, snapshot, set(attempts))
            version = snapshot.version if tries <= _EXACT_TRIES else None
            if not moves or await self._placements.write(job_id, auxiliary, moves, version):
                found = {sample.attempt: moves.get(sample, sample.endpoint) for sample in snapshot.samples}
                return {attempt: endpoint for attempt, endpoint in found.items() if endpoint in question.candidates}


def _plan(question: _Question, snapshot: Snapshot, calling: set[AttemptId]) -> dict[Sample, str]:
    """The new endpoint of each sample that gets one."""
    candidates = question.candidates
    loads = Counter(snapshot.loads) + Counter(snapshot.other_loads)
    expected = snapshot.running + sum(snapshot.other_loads.get(endpoint, 0) for endpoint in candidates)
    moves: dict[Sample, str] = {}
    if question.former and question.former in candidates:
        moves = {sample: question.former for sample in snapshot.samples if sample.has_called and not sample.endpoint}
        loads.update(moves.values())

    for group, members in itertools.groupby(snapshot.samples, lambda sample: sample.group):
        now = {sample: moves.get(sample, sample.endpoint) for sample in members}
        # A sibling on an endpoint that is down stays until it calls: by then that may be back.
        unplaced = [
            sample
            for sample, endpoint in now.items()
            if not endpoint or (endpoint not in candidates and sample.attempt in calling)
        ]
        if not unplaced:
            continue
        # So that jobs which start together, and cannot see each other yet, do not all begin with the same endpoint.
        first = zlib.crc32(f"{question.job_id}.{group}".encode()) % len(candidates)
        ordered = {endpoint: loads[endpoint] for endpoint in candidates[first:] + candidates[:first]}
        chosen = choose(len(unplaced), ordered, now.values(), expected)
        moves.update(zip(unplaced, chosen, strict=True))
        loads.update(chosen)
    return moves
