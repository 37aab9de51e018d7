"""Summaries of jobs. Each server keeps its own, and adds only the rollouts that have finished since."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache

from rollyard.schemas.records import Failure
from rollyard.schemas.summary import FailureCause, Summary
from rollyard.store import keys
from rollyard.store.jobs import StoredJob
from rollyard.store.reader import Reader
from rollyard.store.records import error_of
from rollyard.store.rollout import StoredRollout

_CACHED_JOBS = 32
_AT_ONCE, _PER_REQUEST = 250, 20_000
_MAX_CAUSES = 100


class _Tally:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.rollouts = 0
        self.failures: dict[tuple[str, str], FailureCause] = {}
        self.split_names: dict[str, str] = {}
        self._open_groups: defaultdict[int, list[float | None]] = defaultdict(list)
        self._scores: defaultdict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._graded_splits: set[str] = set()

    def add(self, rollout: StoredRollout) -> None:
        self.rollouts += 1
        split, rewards = rollout.state["split"], self._open_groups[rollout.state["group"]]
        rewards.append(rollout.reward)
        if rollout.reward not in (None, 0, 1):
            self._graded_splits.add(split)
        if len(rewards) == rollout.state["size"]:
            del self._open_groups[rollout.state["group"]]
            self._scores[split][len(rewards) - rewards.count(None), rewards.count(1)] += 1

    def add_failure(self, rollout_id: str, error: Failure) -> None:
        cause, _, log = error.message.partition("\n")
        if (error.kind, cause) not in self.failures and len(self.failures) >= _MAX_CAUSES:
            cause = "other causes"
        last_line = log.strip().rpartition("\n")[2]
        first = FailureCause(kind=error.kind, cause=cause, count=0, example=rollout_id, last_log_line=last_line)
        self.failures.setdefault((error.kind, cause), first).count += 1

    def summary(self) -> Summary:
        splits = sorted(self._scores.keys() - self._graded_splits, key=self.split_names.__getitem__)
        return Summary(
            rollouts=self.rollouts,
            failures=sorted(self.failures.values(), key=lambda cause: -cause.count),
            pass_at_k={self.split_names[s]: found for s in splits if (found := pass_at_k(self._scores[s]))},
        )


def pass_at_k(groups: Counter[tuple[int, int]]) -> dict[int, float]:
    """Given how many groups have n rewards of which c are 1. Each k is over the groups with at least k rewards."""
    most = max(n for n, _ in groups)
    found = {}
    for k in sorted({*(2**power for power in range(most.bit_length())), most} - {0}):
        large = [(n, c, count) for (n, c), count in groups.items() if n >= k]
        passed = sum(count * (1 - math.comb(n - c, k) / math.comb(n, k)) for n, c, count in large)
        found[k] = passed / sum(count for _, _, count in large)
    return found


class Summaries:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # By secret, since a deleted job's id can be used again.
        self._tally: Callable[[bytes], _Tally] = lru_cache(_CACHED_JOBS)(lambda _: _Tally())

    async def of(self, job: StoredJob) -> Summary:
        tally = self._tally(job.secret)
        async with tally.lock:
            for _ in range(_PER_REQUEST // _AT_ONCE):
                if not (numbers := await self._reader.finished(job.id, tally.rollouts, _AT_ONCE)):
                    break
                await self._add(job, tally, await self._reader.exactly(job, numbers))
            return tally.summary()

    async def _add(self, job: StoredJob, tally: _Tally, rollouts: list[StoredRollout]) -> None:
        failed = [rollout for rollout in rollouts if rollout.state["state"] == "failed"]
        unnamed = {r.state["split"]: r for r in rollouts if r.state["split"] not in tally.split_names}
        stop_message = await self._reader.stop_message(job.id, failed)
        await self._reader.fill(job.id, list(unnamed.values()), StoredRollout.label_fields)
        tally.split_names |= {split: rollout.labels["split"] for split, rollout in unnamed.items()}
        await self._reader.fill(job.id, failed, lambda rollout: rollout.label_fields() + rollout.ending_fields())
        for rollout in rollouts:
            tally.add(rollout)
        for rollout in failed:
            error = Failure.model_validate(error_of(rollout, stop_message))
            tally.add_failure(keys.rollout_id(job.id, rollout.number), error)
