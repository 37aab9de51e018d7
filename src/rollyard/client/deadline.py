"""One timeout over several long polls, and what to say when it has passed."""

import math
import time

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import MAX_WAIT_SECONDS


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._at = time.monotonic() + (math.inf if timeout is None else timeout)

    @property
    def wait_seconds(self) -> float:
        """How long the next request may wait."""
        return min(MAX_WAIT_SECONDS, max(0, self._at - time.monotonic()))

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at

    def error(self, missing: str) -> RollyardError:
        return RollyardError(f"after {self._timeout} s, {missing}", ErrorCode.TIMEOUT)


def backlog(job: Job) -> str:
    parts = [f"job {job.name} still has {job.counts.queued} rollouts queued and {job.counts.running} running"]
    if job.spec.suspend:
        parts.append("and is suspended")
    if not job.closed:
        parts.append("and is not closed")
    for name, consumer in job.consumers.items():
        if consumer.at_cap:
            parts.append(f"and consumer {name} is at its max_unconsumed")
    text = ", ".join(parts)
    return f"{text} ({job.message})" if job.message else text
