"""One RolloutJob's life, whatever runs its attempts: create, load, follow, finish, expire, cancel."""

import asyncio
from datetime import UTC, datetime

from pydantic import ValidationError

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.kube.api import Cluster, KubeError
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.schemas.jobs import Job, Phase
from rollyard.schemas.spec import JobSpec
from rollyard.schemas.status import JobStatus
from rollyard_operator import metrics
from rollyard_operator.ledger import Ledger
from rollyard_operator.pod_cache import PodCache, is_forbidden
from rollyard_operator.pod_parts import TASKS_STAGE
from rollyard_operator.pod_runner import PodRunner
from rollyard_operator.pods import JobPods, stage_of
from rollyard_operator.pool import Pool
from rollyard_operator.preflight import check_templates
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.resource import Resource
from rollyard_operator.runner import Context, Runner
from rollyard_operator.settings import Settings
from rollyard_operator.sources import TaskLoader
from rollyard_operator.status import Event, job_status, with_phase
from rollyard_operator.task_images import TaskImages, stages_with_task_images
from rollyard_operator.waits import WaitReporter
from rollyard_operator.wakeup import Every, Wakeup

_TICK_SECONDS = 1
_RESYNC_SECONDS = 60
_IDLE_SECONDS = 3600
_FORBIDDEN_SECONDS = 5
_READABLE_FILE = (
    "the agent can read tasks.file in its image, hiddenFields included: "
    "keep the file out of the image and send it with `rollyard submit`"
)


class JobController:
    """Each pass starts from what the cluster and the server say now, so a restart at any point loses nothing."""

    def __init__(
        self,
        body: JsonObject,
        settings: Settings,
        cluster: Cluster,
        cache: PodCache,
        store: AsyncRolloutStore,
        ledger: Ledger | None = None,
    ) -> None:
        self._resource = Resource(cluster, body, ledger)
        self._owner = self._resource.owner
        self.pods = JobPods(cluster, cache, self._owner)
        self._settings = settings
        self._cluster = cluster
        self._store = store
        self._client = RunnerClient(store, self._owner.uid)
        self._waits = WaitReporter(self._client)
        self._loader = TaskLoader(
            self._owner, settings=settings, cluster=cluster, store=store, pods=self.pods, post=self._resource.post
        )
        self._loaded = self._resource.status.holds("TasksLoaded")
        self._runners: dict[Runner, asyncio.Task[None]] = {}
        self._generation = 0
        self._namespace_sent = False
        self._parsed: JobSpec | None = None
        self._wakeup = Wakeup()
        self._resync = Every(_RESYNC_SECONDS)
        if not self._resource.status.job_id:
            # The watch has only just shown it.
            self._resync.due()
        self.pods.watchers.append(self._pod_changed)

    @property
    def phase(self) -> Phase:
        return self._resource.status.phase or "Pending"

    def _pod_changed(self, pod: JsonObject) -> None:
        is_loading = not self._loaded and stage_of(pod) == TASKS_STAGE
        # Its creation was under way as the job ended.
        is_left_over = self._resource.status.completion_time and not self.pods.is_leaving(pod["metadata"]["name"])
        if is_loading or is_left_over:
            self._wakeup.set()

    def observe(self, body: JsonObject, *, gone: bool) -> None:
        self._resource.body = body
        if gone:
            self._resource.gone = True
        # Our own status writes come back as events too, and must not wake us.
        if self._resource.deleted or body["metadata"]["generation"] != self._generation:
            self._wakeup.set()

    async def run(self) -> None:
        try:
            while True:
                pause: float = _TICK_SECONDS
                try:
                    if self._resource.deleted:
                        return await self._cancel()
                    if not self._resource.status.completion_time:
                        await self._advance()
                    if self._resource.status.completion_time:
                        pause = await self._retire()
                    await self._send_namespace()
                except Exception as error:
                    pause = _FORBIDDEN_SECONDS if is_forbidden(error) else _TICK_SECONDS
                    metrics.errors.inc()
                    expected = isinstance(error, RollyardError)
                    self._owner.log.warning("pass_failed", error=str(error), exc_info=not expected)
                await self._wakeup.sleep(pause)
        finally:
            self.pods.close()
            await self._stop_runners()

    async def _send_namespace(self) -> None:
        """An older server stored the job without its namespace, which only the RolloutJob can tell."""
        if self._resource.status.job_id and not self._namespace_sent:
            await self._client.set_namespace(self._owner.namespace)
            self._namespace_sent = True

    async def _advance(self) -> None:
        try:
            if self._resync.due():
                await self._resource.refresh()
                if self._resource.status.job_id and not self._resource.deleted:
                    # An earlier operator may have held it in another way.
                    await self._resource.hold(True)
            await self.pods.ensure_listed()
            status = await self._follow(self._spec())
        except CannotRun as error:
            status = self._without_job("Failed", error.problem)
        except Exception as error:
            await self._write(self._without_job(self.phase, Problem("Retrying", str(error))))
            self._resync = Every(_RESYNC_SECONDS)
            raise
        await self._write(status)

    def _spec(self) -> JobSpec:
        body = self._resource.body
        if self._parsed is None or body["metadata"]["generation"] != self._generation:
            try:
                self._parsed = JobSpec.model_validate(body["spec"])
            except ValidationError as error:
                raise CannotRun("InvalidSpec", explain(error.errors())) from None
            self._generation = body["metadata"]["generation"]
        return self._parsed

    async def _follow(self, spec: JobSpec) -> JobStatus:
        if self._resource.status.job_id:
            job = await self._get_job()
        else:
            job = await self._create_job(spec)
        problem = None
        if not job.finished:
            if (job.spec.parallelism, job.spec.suspend) != (spec.parallelism, spec.suspend):
                job = await self._store.update_job(job.job_id, parallelism=spec.parallelism, suspend=spec.suspend)
            try:
                if not self._loaded and (job.closed or await self._loader.advance(spec)):
                    self._loaded = True
                    self._loader.problem = None
                    job = await self._get_job()
                if self._loaded:
                    await self._loader.clean_up()
                problem = await self._keep_running(spec, job) or self._loader.problem
                job = await self._waits.report(job, self._runners, problem)
            except CannotRun as error:
                problem = error.problem
                job = await self._client.fail_job(problem.message)
        loaded = self._loaded or job.phase == "Complete"
        return job_status(self._resource.status, job, problem, loaded=loaded, now=datetime.now(UTC))

    async def _create_job(self, spec: JobSpec) -> Job:
        await check_templates(self._cluster, self._owner, spec, self._settings)
        await self._resource.hold(True)
        try:
            job = await self._store.create_job(
                self._owner.name, spec, job_id=self._owner.uid, namespace=self._owner.namespace
            )
        except RollyardError as error:
            # The spec has passed our own models, so that is an older server's answer, during an upgrade.
            is_too_new = "unknown field" in str(error)
            if error.code in (ErrorCode.INVALID, ErrorCode.TOO_LARGE) and not is_too_new:
                raise CannotRun("InvalidSpec", str(error)) from None
            raise
        # Before any task is added: once the status has the id, the job is never created again.
        await self._write(job_status(self._resource.status, job, None, loaded=False, now=datetime.now(UTC)))
        if spec.tasks.file and spec.tasks.hidden_fields:
            await self._resource.post(Event("Warning", "HiddenFieldsReadable", _READABLE_FILE))
        return job

    async def _get_job(self) -> Job:
        try:
            return await self._store.get_job(self._owner.uid)
        except RollyardError as error:
            if error.code == ErrorCode.NOT_FOUND:
                message = "the server no longer has this job; to run it again, delete the RolloutJob and apply it anew"
                raise CannotRun("JobDeleted", message) from None
            raise

    async def _keep_running(self, spec: JobSpec, job: Job) -> Problem | None:
        """Raises what a runner died of. Unless that ends the job, the next pass starts them anew."""
        if not self._runners:
            context = Context(self._owner, spec, self._settings, self._store, self.pods, self._wakeup.set)
            runners = _runners_for(context, job)
            if stages_with_task_images(spec):
                runners.append(TaskImages(context, job))
            self._runners = {runner: asyncio.create_task(runner.run()) for runner in runners}
        for runner, task in self._runners.items():
            if task.done():
                await self._stop_runners()
                task.result()
            runner.follow(job, other_is_starved=any(other.starved for other in self._runners if other is not runner))
        return next((runner.problem for runner in self._runners if runner.problem), None)

    async def _stop_runners(self) -> None:
        tasks = list(self._runners.values())
        for runner in self._runners:
            runner.close()
        self._runners = {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _without_job(self, phase: Phase, problem: Problem) -> JobStatus:
        return with_phase(self._resource.status, phase, problem, loaded=self._loaded, now=datetime.now(UTC))

    async def _write(self, status: JobStatus) -> None:
        generation = self._generation or self._resource.body["metadata"]["generation"]
        await self._resource.write(status.model_copy(update={"observed_generation": generation}))

    async def _retire(self) -> float:
        """Let go of a job that has ended. Returns how long it can be left alone."""
        await self._let_go()
        await self._resource.refresh()
        body = self._resource.body
        ended = self._resource.status.completion_time
        self._generation = body["metadata"]["generation"]
        await self._write(self._resource.status)
        ttl = body["spec"].get("ttlSecondsAfterFinished")
        if ttl is None or ended is None:
            return _IDLE_SECONDS
        left: float = ttl - (datetime.now(UTC) - ended).total_seconds()
        if left <= 0:
            await self._resource.delete()
        return min(max(left, _TICK_SECONDS), _IDLE_SECONDS)

    async def _cancel(self) -> None:
        await self._stop_runners()
        # Pods first: they must stop even if the server is away.
        try:
            await self.pods.delete_all()
        except KubeError as error:
            # As when its namespace is being deleted. Kubernetes removes the pods of an owner that has gone.
            if not (is_forbidden(error) and self._resource.gone):
                raise
        if not self._resource.status.completion_time:
            try:
                await self._store.cancel_job(self._owner.uid)
            except RollyardError as error:
                if error.code != ErrorCode.NOT_FOUND:
                    raise
            await self._send_namespace()
        await self._resource.hold(False)

    async def _let_go(self) -> None:
        await self._stop_runners()
        # A job that has been let go costs no list, however many are kept.
        await self.pods.delete_all(list_first=self._resource.held)
        await self._resource.hold(False)


def _runners_for(context: Context, job: Job) -> list[Runner]:
    spec = context.spec
    if spec.shares_container:
        return [Pool(context, job, "agent")]
    in_pods: list[Stage] = [stage for stage in spec.stages if spec.isolation_of(stage) == "Pod"]
    # Verifiers first, so that agents do not take all the room that the cluster has.
    in_pools = [stage for stage in reversed(spec.stages) if stage not in in_pods]
    runners: list[Runner] = [Pool(context, job, stage) for stage in in_pools]
    if in_pods:
        runners.append(PodRunner(context, job, in_pods))
    return runners
