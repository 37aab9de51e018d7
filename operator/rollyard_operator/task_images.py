"""For a job whose tasks have images of their own: pull them ahead of need, and keep bad ones out of the job's places.

It only reads the pods of attempts, and has the server end those attempts. So it serves whichever runner leased them.
"""

import asyncio
import math
import time

from rollyard.schemas.base import JsonObject
from rollyard.schemas.images import MAX_NEXT_TASKS, ImageFault
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import MAX_BATCH
from rollyard.schemas.spec import JobSpec
from rollyard_operator import verdicts
from rollyard_operator.image_history import LONGEST_BACKOFF_SECONDS, ImageHistory
from rollyard_operator.image_nodes import image_nodes, image_of
from rollyard_operator.pod_parts import ROLLOUT_ANNOTATION
from rollyard_operator.pods import stage_of
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.pull_pod import PULL_STAGE, pull_pod
from rollyard_operator.runner import Context, Runner
from rollyard_operator.sandboxes.manifests import SANDBOX_STAGE
from rollyard_operator.wakeup import Every

_STEP_SECONDS = 0.2
_READ_SECONDS = 2
_FEWEST_PULLS, _MOST_PULLS = 4, 64
_SLOW_PULL_SECONDS = 20
_PAUSE_SECONDS = 60


def stages_with_task_images(spec: JobSpec) -> tuple[str, ...]:
    """The stage labels of the job's pods that run in a task's image."""
    if spec.shares_container:
        return (SANDBOX_STAGE,)
    if not spec.tasks.image_field:
        return ()
    return ("agent", "verifier") if spec.verifier and not spec.verifier.image else ("agent",)


class TaskImages(Runner):
    def __init__(self, context: Context, job: Job) -> None:
        super().__init__(context, job, ["agent"])
        self._pod_stages = stages_with_task_images(context.spec)
        self._history = ImageHistory()
        self._next_images: list[str] = []
        # The uids of pods, so that each is acted on once.
        self._recorded_pulls: set[str] = set()
        self._recorded_failures: set[str] = set()
        self._reported: set[str] = set()
        self._paused_until = 0.0
        self._read_again = Every(_READ_SECONDS)
        # The pods of attempts, by name.
        self._with_image: set[str] = set()
        self._waiting: dict[str, JsonObject] = {}
        """Those of live attempts that do not have their image yet."""
        self._watch([*self._pod_stages, PULL_STAGE])

    def _pod_changed(self, pod: JsonObject) -> None:
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self._record(pod)
        self._with_image.discard(name)
        self._waiting.pop(name, None)
        if self._pods.get(name) is None:
            for known in (self._recorded_pulls, self._recorded_failures, self._reported):
                known.discard(uid)
        elif stage_of(pod) != PULL_STAGE:
            if verdicts.has_image(pod):
                self._with_image.add(name)
            elif ROLLOUT_ANNOTATION in pod["metadata"]["annotations"] and not (
                uid in self._reported or self._pods.is_leaving(name) or verdicts.is_over(pod)
            ):
                self._waiting[name] = pod

    def _record(self, pod: JsonObject) -> None:
        uid = pod["metadata"]["uid"]
        if verdicts.has_image(pod):
            if uid not in self._recorded_pulls:
                self._recorded_pulls.add(uid)
                self._history.record_pull(image_of(pod))
        elif (problem := verdicts.failed_pull(pod)) and uid not in self._recorded_failures:
            self._recorded_failures.add(uid)
            needed = stage_of(pod) != PULL_STAGE
            self._history.record_failure(image_of(pod), problem, time.monotonic(), needed=needed)

    async def _step(self) -> None:
        if self._job.counts.succeeded:
            self._history.job_has_run = True
        if self._read_again.due():
            self._history.forget_old_failures(time.monotonic())
            # Enough tasks to fill every place twice.
            tasks = 2 * math.ceil(self._job.spec.parallelism / self._job.spec.samples_per_task)
            self._next_images = await self._client.next_images(min(max(tasks, _FEWEST_PULLS), MAX_NEXT_TASKS))
        await self._report_faults()
        await self._delete_spent_pull_pods()
        await self._pull_ahead()
        self.problem = self._stall()
        # A busy job's pods change all the time.
        await asyncio.sleep(_STEP_SECONDS)

    async def _report_faults(self) -> None:
        now = time.monotonic()
        faults: dict[str, ImageFault] = {}
        for image in self._next_images:
            if (fault := self._history.fault(image, now)) and fault.retry_seconds is None:
                faults[image] = fault
        slow = self._slow_pulls()
        ended = []
        for name, pod in self._waiting.items():
            image = image_of(pod)
            has_failed = verdicts.failed_pull(pod) is not None
            # An image that some node holds may be on this pod's node.
            if self._history.is_pulled(image) and not has_failed:
                continue
            fault = faults.get(image) or self._history.fault(image, now) or slow.get(image)
            if not fault and has_failed:
                # Its failure has been overtaken, as by another node's success.
                fault = ImageFault(image=image, message=f"a node could not pull the image {image}", retry_seconds=0)
            if fault and len(fault.rollout_ids) < MAX_BATCH:
                faults[image] = fault
                fault.rollout_ids.append(pod["metadata"]["annotations"][ROLLOUT_ANNOTATION])
                ended.append(name)
        await self._client.report_image_faults(list(faults.values()))
        for name in ended:
            if reported := self._waiting.pop(name, None):
                self._reported.add(reported["metadata"]["uid"])
        self._next_images = [image for image in self._next_images if image not in faults]

    def _slow_pulls(self) -> dict[str, ImageFault]:
        """Attempts give way to tasks that can start at once, since a pull pod will see their image's pull through."""
        if not any(map(self._history.is_pulled, self._next_images)):
            return {}
        faults = {}
        for pod in filter(_is_slow, self._pods.of_stages(PULL_STAGE).values()):
            image = image_of(pod)
            seconds = min(max(_age(pod), _SLOW_PULL_SECONDS), LONGEST_BACKOFF_SECONDS)
            faults[image] = ImageFault(image=image, message=f"{image} is still being pulled", retry_seconds=seconds)
        return faults

    async def _delete_spent_pull_pods(self) -> None:
        spent = []
        for name, pod in self._pods.of_stages(PULL_STAGE).items():
            if self._pods.is_leaving(name):
                continue
            if verdicts.has_image(pod) or verdicts.failed_pull(pod):
                spent.append(name)
            elif verdicts.is_over(pod) or (verdicts.obstacle(pod) and _age(pod) > _PAUSE_SECONDS):
                spent.append(name)
                self._pause(f"pod {name} ended or gave up before it had pulled {image_of(pod)}")
        await self._pods.delete(spent)

    async def _pull_ahead(self) -> None:
        now = time.monotonic()
        if self._job.spec.suspend or now < self._paused_until:
            return
        waiting = self._waiting.values()
        pull_pods = self._pods.of_stages(PULL_STAGE).values()
        in_use = set(map(image_of, waiting))
        nodes: dict[str, str | None] = {image_of(pod): pod["spec"]["nodeName"] for pod in waiting if _is_slow(pod)}
        nodes |= {image: None for image in self._next_images if image not in in_use}
        under_way = set(map(image_of, pull_pods))
        wanted = [
            image
            for image in nodes
            if not (image in under_way or self._history.is_pulled(image) or self._history.fault(image, now))
        ]
        limit = min(max(self._job.spec.parallelism // 4, _FEWEST_PULLS), _MOST_PULLS)
        room = max(0, limit - len(pull_pods))
        await asyncio.gather(*(self._create_pull_pod(image, nodes[image]) for image in wanted[:room]))

    async def _create_pull_pod(self, image: str, node: str | None) -> None:
        pod = pull_pod(self._context.owner, self._context.spec, image, node)
        image_nodes.prefer(pod)
        try:
            refusal = await self._pods.create(pod)
        except CannotRun as error:
            refusal = error.problem
            if "containers[0].image:" in refusal.message:
                invalid = Problem("InvalidImageName", "Kubernetes takes no image of this name")
                self._history.record_failure(image, invalid, time.monotonic(), needed=False)
                return
        if refusal:
            self._pause(refusal.message)

    def _pause(self, cause: str) -> None:
        """Pulling ahead only saves time, so its troubles are not the job's."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._context.owner.log.warning("pulling_ahead_paused", error=cause)

    def _stall(self) -> Problem | None:
        message = self._history.waiting_for()
        if message and self._job.counts.finished < self._job.counts.total and not self._with_image:
            return Problem("ImageUnavailable", message)
        return None


def _age(pod: JsonObject) -> float:
    return time.time() - verdicts.timestamp(pod["metadata"]["creationTimestamp"])


def _is_slow(pod: JsonObject) -> bool:
    """Whether it has been on a node for long, with neither its image nor an error."""
    if "nodeName" not in pod["spec"] or verdicts.has_image(pod) or verdicts.is_over(pod) or verdicts.obstacle(pod):
        return False
    started = pod["status"].get("startTime")
    return bool(started) and time.time() - verdicts.timestamp(started) > _SLOW_PULL_SECONDS
