"""Process and Session isolation: one stage's warm pods. They lease for themselves; this only keeps them alive."""

import asyncio
import heapq
import math
import time
import uuid

from rollyard.pools.health import Health
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.jobs import Job
from rollyard_operator import verdicts
from rollyard_operator.manifests import fallback_of, runner_pod, warm_pod, worker_config_map
from rollyard_operator.pod_parts import AGENT
from rollyard_operator.pool_policy import RecentPeak, largest_size, wanted_size
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.runner import NO_ROOM, TICK_SECONDS, Context, Runner
from rollyard_operator.sandboxes.manifests import SANDBOX_STAGE
from rollyard_operator.verdicts import Ending
from rollyard_operator.wakeup import Every

_CREATED_AT_ONCE = 32
_SHOW_CRASH_SECONDS = 5
_YIELD_EVERY_SECONDS = 10
_YIELD_FOR_SECONDS = 300
# Twice the longest that the server holds back a retry.
_SILENCE_SECONDS = 60


class Pool(Runner):
    def __init__(self, context: Context, job: Job, stage: Stage) -> None:
        """When the stages share a container, the agents' pool is of runners, which take both."""
        self._is_runners = context.spec.shares_container
        super().__init__(context, job, context.spec.stages if self._is_runners else [stage])
        self._stage = stage
        self._is_session = context.spec.isolation_of(stage) == "Session"
        self._key: str | None = None
        self._has_worker = self._is_session or self._is_runners
        self._peak = RecentPeak()
        self._health = Health(stage)
        self._counted: set[str] = set()
        """The pods that there were at the last crash."""
        self._crash: Problem | None = None
        self._show_crash_until = 0.0
        self._paused_until = 0.0
        self._yields_until = 0.0
        self._yielded_size = 0
        self._yield_again = Every(_YIELD_EVERY_SECONDS)
        self._refusal: Problem | None = None
        self._silent_since = time.monotonic()
        self._changed: set[str] = set()
        # By name, as of the start of the last step.
        self._ended: dict[str, Ending] = {}
        self._live: dict[str, JsonObject] = {}
        self._started: set[str] = set()
        """Those of the live ones that have started."""
        self._watch([stage])

    def waiting(self) -> dict[Stage, int]:
        """A worker leases only once it runs. A runner leases first, and then waits for the rollout's container."""
        if not (self._is_runners and self.problem and self.problem.reason in NO_ROOM):
            return {}
        unscheduled = self._pods.unscheduled(SANDBOX_STAGE)
        containers = self._pods.of_stages(SANDBOX_STAGE)
        placed = sum(name not in unscheduled and not self._pods.is_leaving(name) for name in containers)
        agents, verifiers = self._job.stages["agent"], self._job.stages["verifier"]
        needed = agents.running + agents.waiting + verifiers.queued + verifiers.running
        return {"agent": max(0, needed - placed)}

    def _pod_changed(self, pod: JsonObject) -> None:
        self._changed.add(pod["metadata"]["name"])

    async def _step(self) -> None:
        self._health.observe(self._job)
        # Only here: a pod that ends during this step is not replaced before the next has read its ending.
        self._sort_changed_pods()
        await self._read_endings()
        if self._job.finished:
            self._context.on_finished()
            return
        obstacle = await self._give_up_on_stuck_pods()
        started = len(self._started)
        missing = self._size(started) - len(self._live)
        await self._pods.delete(self._ended)
        if missing < 0:
            surplus = heapq.nsmallest(-missing, self._live, key=lambda name: _progress(self._live[name]))
            await self._pods.delete(surplus, drain=True)
        await self._grow(missing)
        crash = self._crash if time.monotonic() < self._show_crash_until else None
        self.problem = self._refusal or obstacle or crash or await self._container_obstacle() or self._silence(started)

    def _sort_changed_pods(self) -> None:
        for name in self._changed:
            self._ended.pop(name, None)
            self._live.pop(name, None)
            self._started.discard(name)
            if (pod := self._pods.get(name)) is None:
                continue
            if ending := _ending(pod):
                self._ended[name] = ending
            elif not self._pods.is_leaving(name):
                self._live[name] = pod
                if verdicts.has_started(pod):
                    self._started.add(name)
        self._changed.clear()

    async def _container_obstacle(self) -> Problem | None:
        """What keeps the runners' containers from starting. It is only shown here, and acted on elsewhere."""

        def holds_up_the_job(name: str) -> bool:
            """One task's bad image does not."""
            pod = self._pods.get(name)
            return pod is not None and not verdicts.failed_pull(pod)

        if not self._is_runners:
            return None
        found = await self._pods.obstacles(SANDBOX_STAGE, holds_up_the_job)
        return self._pods.last_refusal(SANDBOX_STAGE) or found.problem

    async def _read_endings(self) -> None:
        pods = {name: pod for name in self._ended if (pod := self._pods.get(name)) and not self._pods.is_leaving(name)}
        if not pods:
            return
        self._job = await self._context.store.get_job(self._context.owner.uid)
        self._health.observe(self._job)
        for name, pod in pods.items():
            end = self._ended[name]
            if self._job.finished or name in self._counted or self._health.retired(self._job, end.exit_code):
                continue
            if verdicts.disruption(pod) or (end.ending == "lost" and end.exit_code is None):
                # Not the pool's fault, but a node that turns pods away must not be sent them in a tight loop.
                self._paused_until = max(self._paused_until, time.monotonic() + TICK_SECONDS)
            else:
                await self._count_crash(name, end)

    async def _count_crash(self, name: str, end: Ending) -> None:
        log = await self._pods.log_tail(name, end.container)
        message = f"warm {self._stage} pod {name} stopped: {self._cause(end)}\n{log[-2000:]}".strip()
        if self._health.crashed(self._job, end.run_seconds or 0):
            raise CannotRun("CrashLoop", f"the {self._stage} pods keep crashing; {message}")
        self._counted = set(self._pods.of_stages(self._stage))
        self._crash = Problem("WorkerCrashed", message)
        self._paused_until = time.monotonic() + self._health.pause_seconds
        self._show_crash_until = self._paused_until + _SHOW_CRASH_SECONDS

    def _cause(self, end: Ending) -> str:
        if end.container == AGENT and not self._is_session and (end.message or "").startswith(verdicts.NOT_STARTED):
            return f"isolation: Process needs python3 (3.9 or later) on the image's PATH, and {end.message}"
        if end.exit_code == 0 and self._is_session:
            return "it exited with code 0 before the job had finished. Under Session it must call rollyard.run_agent"
        return end.message or f"it exited with code {end.exit_code}"

    async def _give_up_on_stuck_pods(self) -> Problem | None:
        problem, hopeless = await self._pods.obstacles(self._stage, lambda name: name in self._live)
        if hopeless and not self._health.has_leased and not self._started:
            raise CannotRun(*next(iter(hopeless.values())))
        await self._pods.delete(hopeless)
        return problem

    def _size(self, started: int) -> int:
        now = time.monotonic()
        wanted = wanted_size(self._job, self._stage)
        size = min(self._peak.including(wanted, now), largest_size(self._job, self._stage))
        if self._other_is_starved and self._yield_again.due():
            # The job cannot finish without the other stage. With nothing queued here, even the last pod makes way.
            self._yielded_size = max(0, started - 1)
            self._yields_until = now + _YIELD_FOR_SECONDS
        if now < self._yields_until:
            least = 1 if self._job.stages[self._stage].queued else 0
            size = min(size, max(self._yielded_size, least))
        return size

    async def _grow(self, missing: int) -> None:
        if missing <= 0:
            self._refusal = None
            return
        if time.monotonic() < self._paused_until:
            return
        owner = self._context.owner
        spec = self._context.spec
        if not self._has_worker:
            self._refusal = await self._pods.create_config_map(worker_config_map(owner))
            self._has_worker = self._refusal is None
        if self._has_worker:
            self._key = self._key or await self._client.make_key("runner" if self._is_runners else self._stage)
            # One pod at a time finds out whether a refusal has passed.
            count = 1 if self._refusal else min(missing, _CREATED_AT_ONCE)
            build = runner_pod if self._is_runners else warm_pod
            manifests = [
                build(owner, spec, self._stage, uuid.uuid4().hex, self._key, self._context.settings)
                for _ in range(count)
            ]
            fallback = fallback_of(spec, self._stage)
            refusals = await asyncio.gather(*(self._pods.create(manifest, fallback) for manifest in manifests))
            self._refusal = next((refusal for refusal in refusals if refusal), None)
        if self._refusal:
            self._paused_until = time.monotonic() + TICK_SECONDS

    def _silence(self, started: int) -> Problem | None:
        job = self._job
        now = time.monotonic()
        waiting = started and job.stages[self._stage].queued and not (job.counts.running or job.message)
        if not waiting or (self._stage == "agent" and job.stages["verifier"].queued):
            self._silent_since = now
        if now - self._silent_since < _SILENCE_SECONDS:
            return None
        hint = "reach the server" + (", and that the command calls rollyard.run_agent" if self._is_session else "")
        return Problem("NotLeasing", f"the warm {self._stage} pods take no attempts: check that they can {hint}")


def _progress(pod: JsonObject) -> tuple[bool, bool, float]:
    """The pods that are furthest along are the last to go."""
    age = -verdicts.timestamp(pod["metadata"]["creationTimestamp"])
    return verdicts.has_started(pod), "nodeName" in pod["spec"], age


def _ending(pod: JsonObject) -> Ending | None:
    """A pod is replaced when a sidecar dies, since attempts may depend on what that one held."""
    own = verdicts.own_ending(pod, math.inf, time.time())
    if own and own.exit_code == 0:
        return own
    return verdicts.sidecar_failure(pod) or own
