"""What keeps pods from starting, kept up to date as they change, so that thousands can wait at no cost."""

import time
from collections.abc import Awaitable, Callable, KeysView
from typing import NamedTuple

from rollyard.schemas.base import JsonObject
from rollyard_operator import verdicts
from rollyard_operator.problems import Problem
from rollyard_operator.wakeup import Every

_SLOW_START_SECONDS = 10


class Found(NamedTuple):
    problem: Problem | None
    """One to show."""
    hopeless: dict[str, Problem]
    """The pods to give up on, by name."""


class Obstacles:
    def __init__(self, last_warning: Callable[[JsonObject], Awaitable[Problem | None]]) -> None:
        self._last_warning = last_warning
        # By name. A pod that has yet to start is in one of these three.
        self._unscheduled: dict[str, Problem] = {}
        self._stuck: dict[str, Problem] = {}
        self._starting: dict[str, JsonObject] = {}
        self._stuck_since: dict[str, float] = {}
        self._warnings: dict[str, Problem] = {}
        self._warnings_check = Every(_SLOW_START_SECONDS / 2)

    def observe(self, pod: JsonObject) -> None:
        name = pod["metadata"]["name"]
        if verdicts.has_started(pod):
            self.forget(name)
            return
        self._unscheduled.pop(name, None)
        self._stuck.pop(name, None)
        problem = verdicts.obstacle(pod)
        if problem is None:
            self._starting[name] = pod
            return
        self._starting.pop(name, None)
        if problem.reason in verdicts.UNSCHEDULED:
            self._unscheduled[name] = problem
        else:
            self._stuck[name] = problem
            self._stuck_since.setdefault(name, time.monotonic())

    def forget(self, name: str) -> None:
        for known in (self._unscheduled, self._stuck, self._starting, self._stuck_since, self._warnings):
            known.pop(name, None)

    @property
    def unscheduled(self) -> KeysView[str]:
        return self._unscheduled.keys()

    async def find(self, matters: Callable[[str], bool]) -> Found:
        """Among the pods whose names pass `matters`."""
        await self._read_warning(matters)
        now = time.monotonic()
        hopeless = {
            name: problem
            for name, problem in self._stuck.items()
            if verdicts.is_hopeless(problem, now - self._stuck_since[name]) and matters(name)
        }
        # An Event may be out of date, as when a slow pull follows a failed mount, so it never ends a pod.
        warnings = {name: problem for name, problem in self._warnings.items() if name in self._starting}
        kinds = (self._stuck, self._unscheduled, warnings)
        return Found(
            next((problem for kind in kinds for name, problem in kind.items() if matters(name)), None), hopeless
        )

    async def _read_warning(self, matters: Callable[[str], bool]) -> None:
        name = next(filter(matters, self._starting), None)
        if name is None:
            return
        pod = self._starting[name]
        age = time.time() - verdicts.timestamp(pod["metadata"]["creationTimestamp"])
        if age > _SLOW_START_SECONDS and self._warnings_check.due():
            warning = await self._last_warning(pod)
            if warning and name in self._starting:
                self._warnings[name] = warning
