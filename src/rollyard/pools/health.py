"""Pure: what the end of a warm worker says about its pool, and when crashes have become a loop."""

from dataclasses import dataclass

from rollyard.schemas.base import Stage
from rollyard.schemas.jobs import Job
from rollyard.worker.contract import MAKING_WAY_EXIT_CODE

_MAX_FALSE_STARTS = 5
_STEADY_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 15


@dataclass
class Health:
    """Tells a pool that cannot work from one whose workers some task kills. Workers that ran together crash as one.

    A worker that dies of a task leaves that attempt's lease behind. So a crash with none live is a false start.
    """

    stage: Stage
    shortest_pause_seconds: float = 1
    pause_seconds: float = 0
    """Before the next worker: none after a first crash, and more after each that follows."""
    has_leased: bool = False
    _crashes: int = 0
    _false_starts: int = 0
    _finished: int = 0
    _has_passed: bool = False

    def observe(self, job: Job) -> None:
        verifiers = job.stages["verifier"]
        if job.counts.succeeded or (self.stage == "agent" and (verifiers.queued or verifiers.running)):
            self._has_passed = True
        if self._shows_a_lease(job):
            self.has_leased = True
        if job.stages[self.stage].running:
            self.leased()
        if job.counts.finished != self._finished:
            self._finished = job.counts.finished
            self._false_starts = 0
            if self._has_passed:
                self._crashes = 0
                self.pause_seconds = 0

    def leased(self) -> None:
        """A worker got as far as an attempt, which ends a run of false starts."""
        self.has_leased = True
        self._false_starts = 0

    def retired(self, job: Job, exit_code: int | None) -> bool:
        """Whether a worker asked to go, or had run its share. Any other end before the job's is a crash."""
        if exit_code == MAKING_WAY_EXIT_CODE:
            return self.has_leased
        if exit_code != 0 or job.spec.pool_of(self.stage).replace_after_attempts is None:
            return False
        # A program that never calls run_agent exits with 0 too.
        return self.has_leased or job.spec.isolation_of(self.stage) != "Session"

    def crashed(self, job: Job, run_seconds: float = 0) -> bool:
        """Whether to give up. `job` must have been read since the crash."""
        self.observe(job)
        if run_seconds > _STEADY_SECONDS and self.has_leased:
            # Crashes that are far apart are no loop.
            self._false_starts = 0
        if self._crashes:
            self.pause_seconds = min(2 * self.pause_seconds + self.shortest_pause_seconds, _LONGEST_PAUSE_SECONDS)
        self._crashes += 1
        if not job.stages[self.stage].running:
            self._false_starts += 1
        crashes_of_one_task = job.spec.config.max_lost_attempts * job.spec.samples_per_task
        every_task_kills = not self._has_passed and self._crashes >= crashes_of_one_task + _MAX_FALSE_STARTS
        return self._false_starts >= _MAX_FALSE_STARTS or every_task_kills

    def _shows_a_lease(self, job: Job) -> bool:
        if self.stage == "agent":
            return job.phase == "Running"
        return self._has_passed or (job.last_error is not None and job.last_error.kind == "verifier")
