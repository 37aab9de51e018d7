"""Tells the server which attempts wait for room in the cluster, and why, so that it does not show them as running."""

from collections.abc import Iterable

from rollyard.client.runner import RunnerClient
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import Waiting
from rollyard_operator.problems import Problem, displayable
from rollyard_operator.runner import NO_ROOM, Runner
from rollyard_operator.wakeup import Every

_REWORD_SECONDS = 60


class WaitReporter:
    def __init__(self, client: RunnerClient) -> None:
        self._client = client
        self._sent: Waiting | None = None
        self._cause: Problem | None = None
        self._reword = Every(_REWORD_SECONDS)

    async def report(self, job: Job, runners: Iterable[Runner], problem: Problem | None) -> Job:
        """Returns the job as the server now shows it."""
        cause = problem if problem and problem.reason in NO_ROOM else None
        # The words change with each pod, and `rollyard watch` prints each new message.
        if self._reword.due() or not (cause and self._cause and cause.reason == self._cause.reason):
            self._cause = cause
        waiting = Waiting(
            attempts={stage: count for runner in runners for stage, count in runner.waiting().items() if count},
            message=displayable(self._cause.message) if self._cause else None,
        )
        if waiting != self._sent:
            # If the reply is lost, there is no knowing what the server has.
            self._sent = None
            job = await self._client.set_waiting(waiting)
            self._sent = waiting
        return job
