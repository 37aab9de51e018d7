"""Pod isolation: one pod for each attempt. Its leases do not expire; it keeps them in step with the pods instead."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollyard.client.runner import RunnerClient
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import MAX_BATCH, Lease, LeaseRequest, Leases, Report
from rollyard.schemas.spec import JobSpec
from rollyard_operator import verdicts
from rollyard_operator.manifests import Owner, attempt_pod
from rollyard_operator.pods import JobPods
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.settings import Settings
from rollyard_operator.verdicts import Ending
from rollyard_operator.wakeup import Every, Wakeup

_TICK_SECONDS = 1
_HEARTBEAT_SECONDS = 5
_ADOPT_SECONDS = 30
_POLL_SECONDS = 20


@dataclass
class _Attempt:
    lease: Lease
    has_pod: bool = False
    held_seconds: float = 0
    ending: Ending | None = None
    """Kept from when it is decided until the server has it, whatever becomes of the pod."""


class PodRunner:
    """The controller keeps `job` fresh, and reads `problem`: what is keeping attempts from starting."""

    def __init__(
        self,
        owner: Owner,
        spec: JobSpec,
        job: Job,
        *,
        settings: Settings,
        client: RunnerClient,
        pods: JobPods,
        on_finished: Callable[[], None],
    ) -> None:
        self.job = job
        self.problem: Problem | None = None
        self._owner = owner
        self._spec = spec
        self._settings = settings
        self._client = client
        self._pods = pods
        self._on_finished = on_finished
        self._attempts: dict[str, _Attempt] = {}
        """By the name of their pods."""
        self._leasing: asyncio.Task[Leases] | None = None
        self._refusal: Problem | None = None
        self._started_stages: set[str] = set()
        self._adopted = False
        self._job_finished = False
        self._wakeup = Wakeup()
        self._adopt_again = Every(_ADOPT_SECONDS)
        self._beat = Every(_HEARTBEAT_SECONDS)
        self._retry = Every(_TICK_SECONDS)
        pods.on_change = self._wakeup.set

    async def run(self) -> None:
        """Until it is cancelled, or raises CannotRun."""
        try:
            while True:
                try:
                    await self._step()
                except RollyardError as error:
                    self.problem = Problem("Retrying", str(error))
                    # A reply that was lost may have held leases.
                    self._adopted = False
                    await asyncio.sleep(_TICK_SECONDS)
                else:
                    await self._wakeup.sleep(_TICK_SECONDS)
        finally:
            if self._leasing:
                self._leasing.cancel()
                await asyncio.gather(self._leasing, return_exceptions=True)

    async def _step(self) -> None:
        self._take_leases()
        if not self._adopted or (self._adopt_again.due() and self.job.counts.running > len(self._attempts)):
            await self._adopt()
        await self._judge()
        obstacle = await self._give_up_on_stuck_pods()
        await self._report()
        await self._create_pods()
        self._ask_for_leases()
        await self._pods.delete(self._pods.of_stages("agent", "verifier").keys() - self._attempts.keys())
        self.problem = self._refusal or obstacle

    def _pod_name(self, lease: Lease) -> str:
        return self._owner.pod_name(lease.stage, lease.id)

    def _take_leases(self) -> None:
        if self._leasing and self._leasing.done():
            asked, self._leasing = self._leasing, None
            reply = asked.result()
            self._attempts |= {self._pod_name(lease): _Attempt(lease) for lease in reply.leases}
            if reply.job_finished:
                self._job_finished = True
                self._on_finished()

    async def _adopt(self) -> None:
        """Take over the attempts that the server holds live and we know nothing of, as after a restart."""
        live = await self._client.live_leases()
        self._take_leases()
        for lease in live:
            name = self._pod_name(lease)
            if name not in self._attempts:
                # Its pod may have come and gone, so a new one could mix two runs' steps in one attempt.
                ending = None if self._pods.get(name) else Ending("released")
                self._attempts[name] = _Attempt(lease, has_pod=True, ending=ending)
        self._adopted = True

    async def _judge(self) -> None:
        endings = self._endings()
        if self._attempts and (self._beat.due() or any(ending.ending == "timeout" for ending in endings.values())):
            held = await self._client.heartbeat([attempt.lease.id for attempt in self._attempts.values()])
            self._attempts = {name: attempt for name, attempt in self._attempts.items() if attempt.lease.id in held}
            for attempt in self._attempts.values():
                attempt.held_seconds = held[attempt.lease.id]
            endings = self._endings()
        for name, ending in endings.items():
            self._attempts[name].ending = ending

    def _endings(self) -> dict[str, Ending]:
        endings: dict[str, Ending | None] = {}
        now = time.time()
        for name, attempt in self._attempts.items():
            if attempt.ending:
                continue
            if pod := self._pods.get(name):
                attempt.has_pod = True
                if verdicts.has_started(pod):
                    self._started_stages.add(attempt.lease.stage)
                allowed = attempt.lease.timeout_seconds + attempt.held_seconds
                endings[name] = verdicts.ending_of(pod, allowed_seconds=allowed, now=now)
            elif attempt.has_pod:
                endings[name] = Ending("lost", f"pod {name} was deleted")
            elif self.job.spec.suspend:
                endings[name] = Ending("released")
        return {name: ending for name, ending in endings.items() if ending}

    async def _give_up_on_stuck_pods(self) -> Problem | None:
        obstacles = await self._pods.obstacles(name for name, attempt in self._attempts.items() if not attempt.ending)
        for name, (problem, hopeless) in obstacles.items():
            if hopeless:
                self._give_up(self._attempts[name], problem)
        return next((problem for problem, _ in obstacles.values()), None)

    def _give_up(self, attempt: _Attempt, problem: Problem) -> None:
        """Fail the job if every other pod would fare the same, and otherwise only this attempt."""
        has_worked = attempt.lease.stage in self._started_stages or self.job.counts.succeeded
        if not has_worked and not self._spec.tasks.image_field:
            raise CannotRun(*problem)
        attempt.ending = Ending("lost", problem.message)

    async def _report(self) -> None:
        async def report(name: str, lease: Lease, end: Ending) -> Report:
            log = await self._pods.log_tail(name, end.container) if self._pods.get(name) else ""
            return Report(
                id=lease.id,
                ending=end.ending,
                exit_code=end.exit_code,
                result=end.result,
                message=end.message,
                run_seconds=end.run_seconds,
                log=log,
            )

        ended = {name: (attempt.lease, attempt.ending) for name, attempt in self._attempts.items() if attempt.ending}
        await self._client.finish(await asyncio.gather(*(report(name, *ended[name]) for name in ended)))
        for name in ended:
            del self._attempts[name]

    def _room(self) -> int:
        """How many more pods may exist. One that is shutting down still counts."""
        pods = self._pods.of_stages("agent", "verifier")
        return self.job.spec.parallelism - sum(map(verdicts.is_running, pods.values()))

    async def _create_pods(self) -> None:
        waiting = [attempt for attempt in self._attempts.values() if not attempt.has_pod][: max(0, self._room())]
        if self._refusal and waiting:
            # One pod at a time finds out whether the refusal has passed.
            if not self._retry.due():
                return
            self._refusal = await self._create_pod(waiting.pop(0))
            if self._refusal:
                return
        refusals = await asyncio.gather(*map(self._create_pod, waiting))
        self._refusal = next(filter(None, refusals), None)

    async def _create_pod(self, attempt: _Attempt) -> Problem | None:
        try:
            refusal = await self._pods.create(attempt_pod(self._owner, self._spec, attempt.lease, self._settings))
        except CannotRun as error:
            self._give_up(attempt, error.problem)
            self._wakeup.set()
            return None
        attempt.has_pod = refusal is None
        return refusal

    def _ask_for_leases(self) -> None:
        wanted = self._room() - sum(not attempt.has_pod for attempt in self._attempts.values())
        if wanted > 0 and not self._leasing and not self._refusal and not self._job_finished:
            request = LeaseRequest(limit=min(wanted, MAX_BATCH), wait_seconds=_POLL_SECONDS, expires=False)
            self._leasing = asyncio.create_task(self._client.lease(request))
            self._leasing.add_done_callback(lambda _: self._wakeup.set())
