"""Keeps a pod for each sandbox that the server wants, and no other, and tells the server what becomes of them."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

import aiohttp
import structlog

from rollyard.client.transport import Transport, path
from rollyard.kube.api import Cluster, KubeError
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import MAX_BATCH
from rollyard.schemas.sandboxes import SandboxReport, SandboxReports, WantedSandbox, WantedSandboxes
from rollyard_operator import metrics, verdicts
from rollyard_operator.image_nodes import image_nodes
from rollyard_operator.pod_cache import RESYNC_SECONDS, PodCache, is_forbidden
from rollyard_operator.pod_parts import RELEASE_LABEL, SANDBOX_LABEL, Owner
from rollyard_operator.pods import stage_of
from rollyard_operator.problems import CannotRun, displayable
from rollyard_operator.sandboxes.manifests import SANDBOX_STAGE, release_id, sandbox_pod
from rollyard_operator.sandboxes.owners import Owners
from rollyard_operator.sandboxes.verdicts import daemon_address, end_of
from rollyard_operator.settings import Settings
from rollyard_operator.wakeup import Every, Wakeup

_ROUTE = path("sandbox-pods")
_WAIT_SECONDS = 30
_REMIND_SECONDS = 60
_RETRY_SECONDS = 1
# A burst of changes is left to gather into one.
_GATHER_SECONDS = 0.05
_SLOW_START_SECONDS = 10
_CREATES_AT_ONCE = 16
# Nothing in a sandbox that is over has work to finish. With 0, the pod would vanish while its processes ran on.
_GRACE_SECONDS = 1
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=2)

log = structlog.get_logger()


@dataclass
class _Progress:
    """What has happened to one wanted sandbox. A restart may forget all of it."""

    began: float = field(default_factory=time.monotonic)
    had_pod: bool = False
    report: SandboxReport | None = None
    stuck_since: float | None = None
    silent_since: float | None = None
    """Since when its container has run without its daemon answering."""
    warnings_check: Every = field(default_factory=lambda: Every(_SLOW_START_SECONDS))


class SandboxReconciler:
    """A sandbox has a task only from a change, to its pod or on the server, until nothing is left to do about it."""

    def __init__(self, settings: Settings, cluster: Cluster, cache: PodCache, server: Transport) -> None:
        self._cache = cache
        self._pods: dict[str, JsonObject] = {}
        """By sandbox id."""
        self._settings = settings
        self._server = server
        self._owners = Owners(cluster, settings)
        self._version: str | None = None
        self._to_start: dict[str, WantedSandbox] = {}
        self._wanted: dict[str, _Progress] = {}
        self._resync = Every(RESYNC_SECONDS)
        self._informed = asyncio.Event()
        self._tasks: dict[str, tuple[asyncio.Task[None], Wakeup]] = {}
        self._unsent: dict[str, SandboxReport] = {}
        self._has_unsent = Wakeup()
        self._creating = asyncio.Semaphore(_CREATES_AT_ONCE)
        self._daemons = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))

    async def run(self) -> None:
        release = release_id(self._settings)
        self._cache.follow(RELEASE_LABEL, release, self._pod_changed)
        try:
            await asyncio.gather(*map(_repeat, (self._remind_server, self._follow_server, self._send_reports)))
        finally:
            self._cache.unfollow(RELEASE_LABEL, release)
            tasks = [task for task, _ in self._tasks.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._daemons.close()

    def _pod_changed(self, pod: JsonObject, *, gone: bool) -> None:
        sandbox_id = pod["metadata"]["labels"].get(SANDBOX_LABEL)
        # A job's template can give its attempts' pods our other labels, but not our stage.
        if sandbox_id is None or stage_of(pod) != SANDBOX_STAGE:
            return
        if gone:
            self._pods.pop(sandbox_id, None)
        else:
            self._pods[sandbox_id] = pod
        self._changed(sandbox_id)

    async def _remind_server(self) -> None:
        await asyncio.sleep(_REMIND_SECONDS)
        self._owners.forget()
        # In case the server has lost what it was told.
        for sandbox_id, progress in self._wanted.items():
            if progress.report and (sandbox_id in self._to_start or progress.report.state == "lost"):
                self._send(progress.report)

    async def _follow_server(self) -> None:
        # A running sandbox would seem lost while the pods are unknown.
        await self._cache.ensure_listed()
        if self._resync.due():
            self._version = None
        query = {"version": self._version, "wait_seconds": _WAIT_SECONDS, "changes": "true"} if self._version else {}
        reply = await self._server.fetch(WantedSandboxes, "GET", _ROUTE, query=query)
        if reply.version == self._version:
            return
        self._version = reply.version
        wanted = dict.fromkeys(reply.running) | {sandbox.id: sandbox for sandbox in reply.to_start}
        for sandbox_id in self._wanted.keys() - wanted.keys() if reply.ended is None else reply.ended:
            self._to_start.pop(sandbox_id, None)
            if self._wanted.pop(sandbox_id, None):
                self._changed(sandbox_id)
        for sandbox_id, to_start in wanted.items():
            self._want(sandbox_id, to_start)
        self._informed.set()
        await asyncio.sleep(_GATHER_SECONDS)

    def _want(self, sandbox_id: str, to_start: WantedSandbox | None) -> None:
        """With nothing `to_start`, the server has it as running."""
        is_news = sandbox_id not in self._wanted or (sandbox_id in self._to_start) != (to_start is not None)
        self._wanted.setdefault(sandbox_id, _Progress())
        if to_start:
            self._to_start[sandbox_id] = to_start
        else:
            self._to_start.pop(sandbox_id, None)
        if is_news:
            self._changed(sandbox_id)

    async def _send_reports(self) -> None:
        await self._has_unsent.sleep(0 if self._unsent else None)
        if batch := list(itertools.islice(self._unsent.values(), MAX_BATCH)):
            await self._server.request("POST", _ROUTE, SandboxReports(reports=batch))
            for report in batch:
                if self._unsent.get(report.id) is report:
                    del self._unsent[report.id]

    def _changed(self, sandbox_id: str) -> None:
        if (progress := self._wanted.get(sandbox_id)) and sandbox_id in self._pods:
            progress.had_pod = True
        if sandbox_id in self._tasks:
            self._tasks[sandbox_id][1].set()
        else:
            wakeup = Wakeup()
            self._tasks[sandbox_id] = asyncio.create_task(self._settle(sandbox_id, wakeup)), wakeup

    async def _settle(self, sandbox_id: str, wakeup: Wakeup) -> None:
        try:
            # Every pod would seem unwanted while the server has yet to answer.
            await self._informed.wait()
            wakeup.clear()
            while True:
                try:
                    pause = await self._step(sandbox_id)
                except Exception as error:
                    _log_failure(error, sandbox=sandbox_id)
                    pause = _REMIND_SECONDS if is_forbidden(error) else _RETRY_SECONDS
                if pause is None and not wakeup.is_set():
                    return
                await wakeup.sleep(pause)
        finally:
            del self._tasks[sandbox_id]

    async def _step(self, sandbox_id: str) -> float | None:
        """Returns how soon to look again, if that is needed before the next change."""
        pod, progress = self._pods.get(sandbox_id), self._wanted.get(sandbox_id)
        if progress is None:
            if pod and "deletionTimestamp" not in pod["metadata"]:
                await self._cache.delete(pod, _GRACE_SECONDS)
            return None
        if progress.report and progress.report.state in ("refused", "lost"):
            return None
        starting = self._to_start.get(sandbox_id)
        if pod is None:
            # Never a second pod: its owner may have begun to use the first.
            if starting and not progress.had_pod:
                return await self._create(starting, progress)
            # Its owner may have gone too, and been made again with another uid.
            self._owners.forget()
            self._report(sandbox_id, "lost", "its pod was deleted")
        elif end := end_of(pod):
            self._report(sandbox_id, end.state, end.message)
        elif starting and not (progress.report and progress.report.state == "running"):
            return await self._await_start(starting, pod, progress)
        return None

    async def _create(self, sandbox: WantedSandbox, progress: _Progress) -> float | None:
        namespace = sandbox.namespace or self._settings.release_namespace
        if (watched := self._settings.namespaces) and namespace not in watched:
            advice = f"use one of {', '.join(watched)}, or add it to the chart's operator.extraNamespaces"
            self._report(sandbox.id, "refused", f"the operator does not watch namespace {namespace}: {advice}")
            return None
        try:
            manifest = self._manifest(sandbox, await self._owners.find(namespace, sandbox.job_id))
            async with self._creating:
                if sandbox.id in self._wanted:
                    image_nodes.prefer(manifest)
                    await self._cache.create(manifest)
                    progress.had_pod = True
                    self._changed(sandbox.id)
        except CannotRun as error:
            self._report(sandbox.id, "refused", str(error))
        except KubeError as error:
            if not _is_final(error):
                self._report(sandbox.id, "waiting", f"cannot create a pod: {error}")
                return _pause_after(progress.began, least=_RETRY_SECONDS, share=0.1)
            self._report(sandbox.id, "refused", f"Kubernetes refused its pod: {error}")
        return None

    def _manifest(self, sandbox: WantedSandbox, owner: Owner | JsonObject) -> JsonObject:
        try:
            return sandbox_pod(sandbox, owner, self._settings)
        except (AttributeError, KeyError, TypeError) as error:
            raise CannotRun("InvalidPod", f"podTemplate does not have the shape of a pod template: {error!r}") from None

    async def _await_start(self, sandbox: WantedSandbox, pod: JsonObject, progress: _Progress) -> float | None:
        now, name = time.monotonic(), pod["metadata"]["name"]
        if problem := verdicts.obstacle(pod):
            if problem.reason in verdicts.UNSCHEDULED or progress.stuck_since is None:
                progress.stuck_since = now
            waited = now - progress.stuck_since
            hopeless = verdicts.is_hopeless(problem, waited) or verdicts.cannot_be_pulled(problem, waited)
            if sandbox.rollout_id and verdicts.failed_pull(pod):
                # Its job decides, since it can tell a missing image from an outage or one node's fault.
                hopeless = False
            self._report(sandbox.id, "refused" if hopeless else "waiting", problem.message)
            return None if hopeless or problem.reason in verdicts.UNSCHEDULED else _RETRY_SECONDS

        address = daemon_address(pod)
        if address and await self._answers(address, sandbox.secret):
            self._report(sandbox.id, "running", address=address)
            return None
        if address and verdicts.has_started(pod):
            progress.silent_since = progress.silent_since or now
            silent = now - progress.silent_since
            if silent > _SLOW_START_SECONDS:
                cause = f"pod {name} runs, but the operator cannot reach it at {address}: check the NetworkPolicies"
                self._report(sandbox.id, "refused" if silent > verdicts.START_PATIENCE_SECONDS else "waiting", cause)
        elif now - progress.began > _SLOW_START_SECONDS and progress.warnings_check.due():
            warning = await self._cache.last_warning(pod)
            cause = warning.message if warning else f"pod {name} is starting, which includes pulling its images"
            self._report(sandbox.id, "waiting", cause)
        return _pause_after(progress.began, least=0.02, share=0.02) if address else _SLOW_START_SECONDS

    async def _answers(self, address: str, secret: str) -> bool:
        headers = {"authorization": f"Bearer {secret}"}
        try:
            async with self._daemons.get(
                f"http://{address}/health", headers=headers, timeout=_HEALTH_TIMEOUT, allow_redirects=False
            ) as reply:
                return reply.status == 204
        except (aiohttp.ClientError, TimeoutError):
            return False

    def _report(
        self,
        sandbox_id: str,
        state: Literal["waiting", "running", "refused", "lost"],
        message: str | None = None,
        *,
        address: str | None = None,
    ) -> None:
        report = SandboxReport(id=sandbox_id, state=state, address=address, message=message and displayable(message))
        if (progress := self._wanted.get(sandbox_id)) and progress.report != report:
            progress.report = report
            self._send(report)
            if state in ("refused", "lost"):
                log.info(f"sandbox_{state}", sandbox=sandbox_id, cause=report.message)

    def _send(self, report: SandboxReport) -> None:
        self._unsent[report.id] = report
        self._has_unsent.set()


def _is_final(error: KubeError) -> bool:
    """A quota frees up and the API server comes back, but the same pod never passes validation or Pod Security."""
    if error.code == ErrorCode.FORBIDDEN:
        return "violates PodSecurity" in str(error)
    return error.code in (ErrorCode.INVALID, ErrorCode.TOO_LARGE, ErrorCode.NOT_FOUND)


def _pause_after(since: float, *, least: float, share: float) -> float:
    """A share of the wait so far, so that a quick start is seen quickly and a long wait costs little."""
    return min(max(least, (time.monotonic() - since) * share), _SLOW_START_SECONDS)


async def _repeat(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception as error:
            _log_failure(error)
            await asyncio.sleep(_RETRY_SECONDS)


def _log_failure(error: Exception, **about: str) -> None:
    metrics.errors.inc()
    log.warning("sandbox_pass_failed", error=str(error), exc_info=not isinstance(error, RollyardError), **about)
