"""Pod isolation: one pod for each attempt. Its leases do not expire; it keeps them in step with the pods instead.

A step looks only at the attempts whose pods have changed, or whose time is up.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from rollyard.kube.api import KubeError
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import MAX_BATCH, Lease, LeaseRequest, Leases, Report
from rollyard_operator import preparation, verdicts
from rollyard_operator.image_nodes import image_nodes
from rollyard_operator.manifests import COLLECT_ANNOTATION, attempt_pod, fallback_of
from rollyard_operator.pod_cache import RESYNC_SECONDS
from rollyard_operator.pods import stage_of
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.runner import TICK_SECONDS, Context, Runner
from rollyard_operator.task_images import stages_with_task_images
from rollyard_operator.verdicts import Ending
from rollyard_operator.wakeup import Every

_COUNT_SECONDS = 5
_QUICK_COUNT_SECONDS = TICK_SECONDS / 2
_ADOPT_SECONDS = 30
_POLL_SECONDS = 20
_COLLECT_SECONDS = 900
# Twice the period at which a kubelet sends again what the API server missed.
_KUBELET_LAG_SECONDS = 20


@dataclass
class _Attempt:
    lease: Lease
    has_pod: bool = False
    last_seen: JsonObject | None = None
    """Its pod, which may have ended and gone between two steps."""
    held_seconds: float = 0
    setup_seconds: float | None = None
    """The agent's timeout counts from the end of its setup."""
    timer: asyncio.TimerHandle | None = None
    """Has it judged again when its time is up."""
    ending: Ending | None = None
    """Kept from when it is decided until the server has it, whatever becomes of the pod."""
    collecting: bool = False
    """The ending waits for the artifacts."""
    collecting_since: float | None = None


class PodRunner(Runner):
    def __init__(self, context: Context, job: Job, stages: list[Stage]) -> None:
        super().__init__(context, job, stages)
        self._attempts: dict[str, _Attempt] = {}
        """By the name of their pods, as are the next three, which each hold some of them."""
        self._to_judge: set[str] = set()
        self._without_pods: dict[str, _Attempt] = {}
        self._ended: dict[str, _Attempt] = {}
        self._in_places: set[str] = set()
        """The pods that count against `parallelism`."""
        self._spent: set[str] = set()
        """The pods to delete."""
        self._leasing: asyncio.Task[Leases] | None = None
        self._leasing_since = 0.0
        self._sweeping: asyncio.Task[None] | None = None
        self._refusal: Problem | None = None
        self._started_stages: set[str] = set()
        self._adopted = False
        self._job_finished = False
        self._stale_until = 0.0
        self._adopt_again = Every(_ADOPT_SECONDS)
        self._retry = Every(TICK_SECONDS)
        self._stages_with_task_images = stages_with_task_images(context.spec)
        # An attempt that waits for its task's image may be ended on the server, and its place is then wanted at once.
        self._count_again = Every(_QUICK_COUNT_SECONDS if self._stages_with_task_images else _COUNT_SECONDS)
        self._ask_about_all = Every(_COUNT_SECONDS)
        self._resync = Every(RESYNC_SECONDS)
        # Adopting stands for the first.
        self._resync.due()
        self._watch(stages)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            for attempt in self._attempts.values():
                _cancel_timer(attempt)
            tasks = [task for task in (self._leasing, self._sweeping) if task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def waiting(self) -> dict[Stage, int]:
        waiting = Counter(attempt.lease.stage for attempt in self._without_pods.values())
        for stage in self._stages:
            waiting[stage] += sum(name in self._attempts for name in self._pods.unscheduled(stage))
        return waiting

    def _pod_changed(self, pod: JsonObject) -> None:
        name = pod["metadata"]["name"]
        if attempt := self._attempts.get(name):
            attempt.last_seen = pod
            self._note_pod(name, attempt)
        self._sort_pod(name)

    def _sort_pod(self, name: str) -> None:
        """Called whenever the pod changes, or gains or loses its attempt."""
        self._in_places.discard(name)
        self._spent.discard(name)
        if (pod := self._pods.get(name)) is None:
            return
        has_attempt, is_running = name in self._attempts, verdicts.is_running(pod)
        # Its attempt ended before it had its task's image. The kubelet may keep it until a slow pull is over.
        is_abandoned = (
            not has_attempt and stage_of(pod) in self._stages_with_task_images and not verdicts.has_image(pod)
        )
        if is_running and not is_abandoned:
            self._in_places.add(name)
        # A pod that has stopped is about to be marked as over, and deleting it then takes one write in place of three.
        if not has_attempt and not self._pods.is_leaving(name) and (is_running or verdicts.is_over(pod)):
            self._spent.add(name)

    def _add(self, lease: Lease) -> _Attempt:
        name = self._pod_name(lease)
        if name not in self._attempts:
            self._attempts[name] = self._without_pods[name] = _Attempt(lease)
            if pod := self._pods.get(name):
                self._pod_changed(pod)
        return self._attempts[name]

    def _note_pod(self, name: str, attempt: _Attempt) -> None:
        self._to_judge.add(name)
        if not attempt.has_pod:
            attempt.has_pod = True
            self._without_pods.pop(name, None)
            # Only the manifest needed it, and it may be large.
            attempt.lease = attempt.lease.model_copy(update={"input": ""})

    def _end(self, attempt: _Attempt, ending: Ending) -> None:
        name = self._pod_name(attempt.lease)
        attempt.ending = ending
        self._ended[name] = attempt
        self._without_pods.pop(name, None)

    def _forget(self, name: str) -> None:
        _cancel_timer(self._attempts.pop(name))
        self._to_judge.discard(name)
        self._without_pods.pop(name, None)
        self._ended.pop(name, None)
        self._sort_pod(name)

    async def _step(self) -> None:
        try:
            self._take_leases()
            if not self._adopted:
                await self._adopt()
            await self._compare_with_server()
            await self._judge()
            obstacle = await self._give_up_on_stuck_pods()
            obstacle = await self._collect() or obstacle
            await self._create_pods()
            await self._report()
            self._ask_for_leases()
        except RollyardError as error:
            if not isinstance(error, KubeError):
                # A reply that was lost may have held leases.
                self._adopted = False
            raise
        self.problem = self._refusal or obstacle
        self._sweep()

    def _sweep(self) -> None:
        """Delete spent pods on the side, so that no free place waits for it."""
        if self._sweeping:
            if not self._sweeping.done():
                return
            swept, self._sweeping = self._sweeping, None
            swept.result()
        if self._spent:
            self._sweeping = asyncio.create_task(self._pods.delete(list(self._spent)))

    def _pod_name(self, lease: Lease) -> str:
        return self._context.owner.pod_name(lease.stage, lease.id)

    def _take_leases(self) -> None:
        if self._leasing and self._leasing.done():
            asked, self._leasing = self._leasing, None
            reply = asked.result()
            for lease in reply.leases:
                self._add(lease)
            if reply.job_finished:
                self._job_finished = True
                self._context.on_finished()

    async def _adopt(self) -> None:
        """Take over the attempts that the server holds live and we know nothing of, as after a restart."""
        live = await self._client.live_leases()
        self._take_leases()
        for lease in live:
            if lease.stage in self._stages and self._pod_name(lease) not in self._attempts:
                attempt = self._add(lease)
                if not attempt.has_pod:
                    # Its pod may have come and gone, so a new one could mix two runs' steps in one attempt.
                    self._end(attempt, Ending("released"))
        self._adopted = True

    async def _compare_with_server(self) -> None:
        """The server can end attempts too. Its count shows whether it has, so that only then is it asked about each."""
        if self._resync.due():
            await self._heartbeat(list(self._attempts))
        # Leases that are on their way to us are in its count, and would hide as many attempts that have ended.
        is_leasing = self._leasing and time.monotonic() - self._leasing_since < _QUICK_COUNT_SECONDS
        if is_leasing or not self._count_again.due():
            return
        job = await self._context.store.get_job(self._context.owner.uid)
        running = sum(job.stages[stage].running + job.stages[stage].waiting for stage in self._stages)
        self._take_leases()
        if running < len(self._attempts):
            await self._heartbeat([name for name, each in self._attempts.items() if self._waits_for_task_image(each)])
        if running < len(self._attempts) and self._ask_about_all.due():
            await self._heartbeat(list(self._attempts))
        if running > len(self._attempts) and self._adopt_again.due():
            await self._adopt()

    async def _heartbeat(self, names: Collection[str]) -> None:
        """Forget those that are over, and learn what time the others are owed."""
        held = await self._client.heartbeat([self._attempts[name].lease.id for name in names])
        for name in names:
            attempt = self._attempts[name]
            if attempt.lease.id in held:
                attempt.held_seconds = held[attempt.lease.id]
            else:
                self._forget(name)

    async def _judge(self) -> None:
        if self._job.spec.suspend:
            for attempt in list(self._without_pods.values()):
                self._end(attempt, Ending("released"))
        if overdue := self._decide(may_time_out=set()):
            await self._heartbeat(overdue)
            self._decide(may_time_out=await self._read_again(overdue & self._decide(may_time_out=set())))

    def _decide(self, *, may_time_out: set[str]) -> set[str]:
        """Returns the attempts that seem to have timed out but may not yet, which stay to be judged."""
        overdue = set()
        for name in self._to_judge:
            attempt = self._attempts[name]
            if attempt.ending or not (ending := self._ending(name, attempt)):
                continue
            if ending.ending == "timeout" and name not in may_time_out:
                overdue.add(name)
                continue
            self._end(attempt, ending)
            pod = attempt.last_seen
            attempt.collecting = ending.ending != "lost" and pod is not None and verdicts.has_collector(pod)
        self._to_judge = set(overdue)
        return overdue

    def _waits_for_task_image(self, attempt: _Attempt) -> bool:
        pod = attempt.last_seen
        return attempt.lease.stage in self._stages_with_task_images and not (pod and verdicts.has_image(pod))

    async def _read_again(self, overdue: set[str]) -> set[str]:
        """A pod that seems to run on may have ended in time, or been deleted. Returns those whose status is current."""
        try:
            await asyncio.gather(*map(self._pods.refresh, overdue))
        except KubeError:
            self._stale_until = time.monotonic() + _KUBELET_LAG_SECONDS
            raise
        return overdue if time.monotonic() >= self._stale_until else set()

    def _ending(self, name: str, attempt: _Attempt) -> Ending | None:
        """If there is none yet, it sets the attempt's timer."""
        _cancel_timer(attempt)
        deleted = None if self._pods.get(name) else Ending("lost", f"pod {name} was deleted")
        if (pod := attempt.last_seen) is None:
            return deleted
        if verdicts.has_started(pod):
            self._started_stages.add(attempt.lease.stage)
        now, timeout = time.time(), attempt.lease.timeout_seconds
        if preparation.steps_of(attempt.lease) and attempt.setup_seconds is None:
            attempt.setup_seconds = verdicts.setup_seconds(pod, limit=timeout, now=now)
        allowed = timeout + attempt.held_seconds + (attempt.setup_seconds or 0)
        # A pod that has gone did not run on until now.
        ending = verdicts.ending_of(pod, allowed_seconds=allowed, now=0 if deleted else now) or deleted
        if not ending and (due := verdicts.timeout_time(pod, allowed)):
            attempt.timer = asyncio.get_running_loop().call_later(due - now, self._time_is_up, name)
        return ending

    def _time_is_up(self, name: str) -> None:
        """The next tick judges it."""
        self._to_judge.add(name)

    async def _give_up_on_stuck_pods(self) -> Problem | None:
        def matters(name: str) -> bool:
            attempt = self._attempts.get(name)
            if attempt is None or attempt.ending:
                return False
            pod = attempt.last_seen
            # TaskImages decides about those.
            return not (pod and self._waits_for_task_image(attempt) and verdicts.failed_pull(pod))

        obstacle = None
        for stage in self._stages:
            found = await self._pods.obstacles(stage, matters)
            for name, problem in found.hopeless.items():
                self._give_up(self._attempts[name], problem)
            obstacle = obstacle or found.problem
        return obstacle

    def _give_up(self, attempt: _Attempt, problem: Problem) -> None:
        """Fail the job if every other pod would fare the same, and otherwise only this attempt."""
        has_worked = attempt.lease.stage in self._started_stages or self._job.counts.succeeded
        if not has_worked and not self._context.spec.tasks.image_field:
            raise CannotRun(*problem)
        self._end(attempt, Ending("lost", problem.message))

    async def _collect(self) -> Problem | None:
        """Have the artifacts of agents that have ended uploaded. Returns what keeps a collector from starting."""
        obstacle, now = None, time.monotonic()
        for name, attempt in self._ended.items():
            if not (attempt.collecting and attempt.ending and attempt.last_seen):
                continue
            if attempt.collecting_since is None:
                await self._pods.annotate(name, COLLECT_ANNOTATION)
                attempt.collecting_since = now
            ending = verdicts.with_artifacts(attempt.last_seen, attempt.ending)
            problem = verdicts.obstacle(attempt.last_seen)
            if not ending and not self._pods.get(name):
                ending = Ending("lost", f"pod {name} was deleted before its artifacts were collected")
            elif not ending and now - attempt.collecting_since > _COLLECT_SECONDS:
                ending = Ending("lost", problem.message if problem else "its artifacts were not collected in time")
            if ending:
                attempt.ending, attempt.collecting = ending, False
            obstacle = obstacle or problem
        return obstacle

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

        ended = [
            (name, each.lease, each.ending) for name, each in self._ended.items() if each.ending and not each.collecting
        ]
        for start in range(0, len(ended), MAX_BATCH):
            batch = ended[start : start + MAX_BATCH]
            await self._client.finish(await asyncio.gather(*itertools.starmap(report, batch)))
            for name, lease, end in batch:
                self._forget(name)
                self._log_ending(name, lease, end)

    def _log_ending(self, name: str, lease: Lease, end: Ending) -> None:
        log = self._context.owner.log.bind(rollout=lease.rollout_id, stage=lease.stage, attempt=lease.attempt)
        say = log.debug if end.exit_code == 0 or end.ending == "released" else log.warning
        say("pod_ended", pod=name, ending=end.ending, exit_code=end.exit_code, error=end.message)

    def _room(self) -> int:
        """How many more pods may exist. One that is shutting down still counts."""
        return self._job.spec.parallelism - len(self._in_places)

    async def _create_pods(self) -> None:
        waiting = list(itertools.islice(self._without_pods.values(), max(0, self._room())))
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
        context = self._context
        pod = attempt_pod(context.owner, context.spec, attempt.lease, context.settings)
        if attempt.lease.stage in self._stages_with_task_images:
            image_nodes.prefer(pod)
        try:
            refusal = await self._pods.create(pod, fallback_of(context.spec, attempt.lease.stage))
        except CannotRun as error:
            self._give_up(attempt, error.problem)
            self._wakeup.set()
            return None
        if refusal is None:
            self._note_pod(pod["metadata"]["name"], attempt)
        return refusal

    def _ask_for_leases(self) -> None:
        wanted = self._room() - len(self._without_pods)
        if wanted > 0 and not self._leasing and not self._refusal and not self._job_finished:
            stage = self._stages[0] if len(self._stages) == 1 else None
            request = LeaseRequest(limit=min(wanted, MAX_BATCH), stage=stage, wait_seconds=_POLL_SECONDS, expires=False)
            self._leasing = asyncio.create_task(self._client.lease(request))
            self._leasing.add_done_callback(lambda _: self._wakeup.set())
            self._leasing_since = time.monotonic()


def _cancel_timer(attempt: _Attempt) -> None:
    if attempt.timer:
        attempt.timer.cancel()
        attempt.timer = None
