"""Finding a job's rollouts: by filter, in finishing order, or by number."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from rollyard.common.rewards import same_reward
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.queries import ResultQuery, RolloutQuery
from rollyard.schemas.records import SearchHit
from rollyard.store.jobs.lifecycle import Jobs, StoredJob
from rollyard.store.reading.causes import cause_of, wordings_of
from rollyard.store.reading.reader import Reader
from rollyard.store.reading.records import Record
from rollyard.store.reading.search import Search
from rollyard.store.redis import keys
from rollyard.store.redis.wakes import Wakes
from rollyard.store.rollouts.stored import StoredRollout

_SCAN_AT_ONCE = 500
_SCAN_PER_PAGE = 20_000


class Page(NamedTuple):
    records: list[Record]
    cursor_after: Callable[[int], int | None]
    """The next cursor, given how many of the records are sent. Expanded, they may not all fit in a reply."""
    hits: dict[str, SearchHit] | None = None
    """By rollout id, for a search."""


class Queries:
    def __init__(self, jobs: Jobs, reader: Reader, wakes: Wakes) -> None:
        self._jobs = jobs
        self._reader = reader
        self._wakes = wakes

    async def snapshot(self, job: StoredJob) -> str:
        """A finished rollout changes only by being excluded, so two counts pin it all and nothing is stored."""
        finished, excluded = await self._jobs.counters(job.id, "finished", "excluded")
        return f"{job.id}-{finished}-{excluded}"

    async def page(self, job: StoredJob, query: RolloutQuery) -> Page:
        total, *now = await self._jobs.counters(job.id, "total", "finished", "excluded")
        finished, exclusions = _read_snapshot(job, query.snapshot, now) if query.snapshot else (None, math.inf)
        # The cursor is the boundary between the numbers that have been read and the rest.
        cursor = int(query.cursor)
        unread = range(min(cursor or total, total))[::-1] if query.descending else range(cursor, total)
        matches: list[StoredRollout] = []
        search = Search(self._reader, job.id, query.search, query.limit) if query.search else None
        for _ in range(_SCAN_PER_PAGE // _SCAN_AT_ONCE):
            if not unread or len(matches) >= query.limit or (search and search.is_over):
                break
            found = await self._matching(job, unread[:_SCAN_AT_ONCE], query, finished)
            unsearched = await search.read(found) if search else []
            matches += [rollout for rollout in found if not search or rollout.number in search.hits]
            scanned = unread.index(unsearched[0].number) if unsearched else _SCAN_AT_ONCE
            unread = unread[scanned:]
        records = await self._reader.records(job, matches[: query.limit], steps=query.steps, exclusions=exclusions)

        def cursor_after(sent: int) -> int | None:
            if sent < len(matches):
                following = matches[sent].number
            elif unread:
                following = unread[0]
            else:
                return None
            return following + 1 if query.descending else following

        hits = {keys.rollout_id(job.id, number): hit for number, hit in search.hits.items()} if search else None
        return Page(records, cursor_after, hits)

    async def results(self, job: StoredJob, query: ResultQuery) -> Page:
        after = int(query.cursor)
        async for _ in self._wakes.on_change(job.id, "work", query.wait_seconds):
            finished, over = await self._jobs.counters(job.id, "finished", "finished_at")
            if over or finished > after:
                break
        rollouts = await self._reader.states(job.id, await self._reader.finished(job.id, after, query.limit))

        def cursor_after(sent: int) -> int | None:
            is_last_page = over and after + sent >= finished
            return None if is_last_page else after + sent

        return Page(await self._reader.records(job, rollouts, steps=query.steps), cursor_after)

    async def when_finished(self, job: StoredJob, numbers: list[int], wait_seconds: float) -> list[StoredRollout]:
        """The rollouts, once all have finished or the time is up."""
        found: dict[int, StoredRollout] = {}
        unfinished = numbers
        async for _ in self._wakes.on_change(job.id, "work", wait_seconds):
            found |= {rollout.number: rollout for rollout in await self._reader.exactly(job, unfinished)}
            unfinished = [number for number in unfinished if "sequence" not in found[number].state]
            if not unfinished:
                break
        return [found[number] for number in numbers]

    async def _matching(
        self, job: StoredJob, numbers: range, query: RolloutQuery, finished: int | None
    ) -> list[StoredRollout]:
        wanted = await self._of_task(job, numbers, query.task_id) if query.task_id else numbers
        found = [rollout for rollout in await self._reader.states(job.id, wanted) if _fits(rollout, query, finished)]
        if query.cause:
            errors = await self._reader.errors(job.id, found)
            wanted_causes = wordings_of(query.cause)
            found = [r for r in found if r.number in errors and cause_of(errors[r.number]).text in wanted_causes]
        return found

    async def _of_task(self, job: StoredJob, numbers: range, task_id: str) -> list[int]:
        """One rollout tells its whole group's task, and groups are mostly of one size."""
        [first] = await self._reader.exactly(job, numbers[:1])
        read = await self._reader.states(job.id, numbers[:: first.state["size"]])
        covered = {number for rollout in read for number in rollout.group_numbers}
        read += await self._reader.states(job.id, (number for number in numbers if number not in covered))
        await self._reader.fill(job.id, read, StoredRollout.label_fields)
        wanted = {number for each in read if each.labels["task_id"] == task_id for number in each.group_numbers}
        return [number for number in numbers if number in wanted]


def _read_snapshot(job: StoredJob, text: str, now: list[int]) -> tuple[int, int]:
    match = re.fullmatch(rf"{job.id}-([0-9]{{1,12}})-([0-9]{{1,12}})", text)
    if not match or int(match[1]) > now[0] or int(match[2]) > now[1]:
        raise RollyardError(f"{text!r} is not a snapshot of job {job.name} ({job.id})", ErrorCode.NOT_FOUND)
    return int(match[1]), int(match[2])


def _fits(rollout: StoredRollout, query: RolloutQuery, finished: int | None) -> bool:
    state = rollout.state
    versions = (query.min_policy_version, query.max_policy_version)
    return (
        (finished is None or state.get("sequence", math.inf) <= finished)
        and query.state in (None, state["state"])
        and (query.split is None or keys.split_key(query.split) == state["split"])
        and _reward_fits(rollout.reward, query.min_reward, query.max_reward)
        and (versions == (None, None) or _between(rollout.policy_version, *versions))
    )


def _reward_fits(reward: float | None, least: float | None, most: float | None) -> bool:
    for bound in (least, most):
        if reward is not None and bound is not None and same_reward(reward, bound):
            reward = bound
    return _between(reward, least, most)


def _between(value: float | None, least: float | None, most: float | None) -> bool:
    if value is None:
        return least is None and most is None
    return (least is None or value >= least) and (most is None or value <= most)
