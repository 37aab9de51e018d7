"""Pure: how many warm pods a stage needs, and what the end of one says about the pool."""

import math
from collections import deque
from dataclasses import dataclass

from rollyard.schemas.base import Stage
from rollyard.schemas.jobs import Job

SHRINK_AFTER_SECONDS = 30
MAX_FALSE_STARTS = 5
_LONGEST_PAUSE_SECONDS = 15


def largest_size(job: Job, stage: Stage) -> int:
    if job.spec.suspend or job.finished:
        return 0
    return math.ceil(job.spec.parallelism / job.spec.attempts_per_pod(stage))


def wanted_size(job: Job, stage: Stage) -> int:
    """Enough pods for the backlog, within `parallelism`, and one for as long as more work may reach the stage."""
    agents, verifiers = job.stages["agent"], job.stages["verifier"]
    more_may_come = not job.closed
    if stage == "verifier":
        # Running agents are about to need a verifier.
        backlog = verifiers.queued + verifiers.running + agents.running
        more_may_come |= agents.queued > 0
    elif more_may_come and job.spec.tasks.keep_open:
        backlog = job.spec.parallelism
    else:
        backlog = agents.queued + agents.running
    size = max(math.ceil(backlog / job.spec.attempts_per_pod(stage)), int(more_may_come))
    return min(size, largest_size(job, stage))


class RecentPeak:
    """The largest value of the last while, so that a pool grows at once and shrinks only after a lull."""

    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()

    def including(self, value: int, now: float) -> int:
        while self._peaks and self._peaks[-1][1] <= value:
            self._peaks.pop()
        self._peaks.append((now, value))
        while self._peaks[0][0] < now - SHRINK_AFTER_SECONDS:
            self._peaks.popleft()
        return self._peaks[0][1]


@dataclass
class Health:
    """Tells a pool that cannot work from one whose pods some task kills. Pods that ran together crash as one.

    A pod that dies of a task leaves that attempt's lease behind. So a crash with none live is a false start.
    """

    stage: Stage
    has_leased: bool = False
    _crashes: int = 0
    _false_starts: int = 0
    _finished: int = 0
    _has_passed: bool = False

    def observe(self, job: Job) -> None:
        verifiers = job.stages["verifier"]
        passed = job.counts.succeeded or (self.stage == "agent" and verifiers.queued + verifiers.running)
        self._has_passed |= bool(passed)
        if self.stage == "agent":
            self.has_leased |= job.phase == "Running"
        else:
            self.has_leased |= self._has_passed or (job.last_error is not None and job.last_error.kind == "verifier")
        if job.stages[self.stage].running:
            self.has_leased, self._false_starts = True, 0
        if job.counts.finished != self._finished:
            self._finished, self._false_starts = job.counts.finished, 0
            if self._has_passed:
                self._crashes = 0

    def crashed(self, job: Job) -> bool:
        """Whether to give up. `job` must have been read since the crash."""
        self.observe(job)
        self._crashes += 1
        self._false_starts += not job.stages[self.stage].running
        of_one_task = job.spec.config.max_lost_attempts * job.spec.samples_per_task
        every_task_kills = not self._has_passed and self._crashes >= of_one_task + MAX_FALSE_STARTS
        return self._false_starts >= MAX_FALSE_STARTS or every_task_kills

    def stayed_up(self) -> None:
        """Crashes that are far apart are no loop."""
        self._false_starts = 0

    @property
    def pause_seconds(self) -> float:
        """Before the next pod: none after a first crash."""
        return min((1 << max(self._crashes - 1, 0)) - 1, _LONGEST_PAUSE_SECONDS)
