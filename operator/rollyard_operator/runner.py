"""What the controller needs of whatever runs a job's attempts."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.spec import JobSpec
from rollyard_operator import verdicts
from rollyard_operator.pod_parts import Owner
from rollyard_operator.pods import JobPods, stage_of
from rollyard_operator.problems import Problem
from rollyard_operator.settings import Settings
from rollyard_operator.wakeup import Wakeup

TICK_SECONDS = 1
NO_ROOM = (*verdicts.UNSCHEDULED, "FailedCreate")
# Kueue holds every pod for a moment, even when its queue has room.
_GATE_SECONDS = 10


@dataclass(frozen=True)
class Context:
    """What a job's runners share."""

    owner: Owner
    spec: JobSpec
    settings: Settings
    store: AsyncRolloutStore
    pods: JobPods
    on_finished: Callable[[], None]


class Runner(ABC):
    """The controller calls `follow`, and reads `problem`: what is keeping attempts from starting."""

    def __init__(self, context: Context, job: Job, stages: list[Stage]) -> None:
        self.problem: Problem | None = None
        self._context = context
        self._job = job
        self._stages = stages
        self._pods = context.pods
        self._client = RunnerClient(context.store, context.owner.uid)
        self._other_is_starved = False
        self._last_ungated = time.monotonic()
        self._wakeup = Wakeup()
        self._watched_stages: Sequence[str] = ()

    def _watch(self, stages: Sequence[str]) -> None:
        """Have `_pod_changed` called for each pod of these stages now, and then at each change until `close`."""
        self._watched_stages = stages
        self._pods.watchers.append(self._observe)
        for pod in self._pods.of_stages(*stages).values():
            self._pod_changed(pod)

    def close(self) -> None:
        self._pods.watchers.remove(self._observe)

    def follow(self, job: Job, *, other_is_starved: bool) -> None:
        self._job, self._other_is_starved = job, other_is_starved
        if not (self.problem and self.problem.reason in verdicts.GATED):
            self._last_ungated = time.monotonic()
        self._wakeup.set()

    @property
    def starved(self) -> bool:
        """Whether it has work, and the cluster has room for none of its pods."""
        loads = [self._job.stages[stage] for stage in self._stages]
        return (
            self.problem is not None
            and self.problem.reason in NO_ROOM
            and (self.problem.reason not in verdicts.GATED or time.monotonic() - self._last_ungated > _GATE_SECONDS)
            and any(load.queued or load.running for load in loads)
            and not self._pods.any_has_started(*self._stages)
        )

    def waiting(self) -> dict[Stage, int]:
        """How many live attempts have no pod, or one that has no node."""
        return {}

    async def run(self) -> None:
        """Until it is cancelled, or raises CannotRun."""
        while True:
            try:
                await self._step()
            except RollyardError as error:
                self.problem = Problem("Retrying", str(error))
                await asyncio.sleep(TICK_SECONDS)
            else:
                await self._wakeup.sleep(TICK_SECONDS)

    def _observe(self, pod: JsonObject) -> None:
        if stage_of(pod) in self._watched_stages:
            self._pod_changed(pod)
            self._wakeup.set()

    @abstractmethod
    def _pod_changed(self, pod: JsonObject) -> None:
        """Note what the next step must look at, so that it need not look at every pod."""

    @abstractmethod
    async def _step(self) -> None:
        """Act on what is known now. It is called again after any change, and after any error."""
