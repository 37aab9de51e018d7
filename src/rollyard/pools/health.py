"""Pure: what the end of a warm worker says about its pool, and when crashes have become a loop."""

from dataclasses import dataclass

from rollyard.schemas.base import Stage
from rollyard.schemas.jobs import Job

MAX_FALSE_STARTS = 5
_LONGEST_PAUSE_SECONDS = 15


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
