"""Getting a job's tasks to the server, from whichever source its spec names."""

import asyncio
import base64
import math
import time
from collections.abc import Awaitable, Callable, Iterable

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.kube.api import Cluster, KubeError, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.spec import ConfigMapFile, JobSpec
from rollyard.tasks.files import tasks_from_bytes
from rollyard.tasks.rows import Warn, inline_tasks
from rollyard_operator import verdicts
from rollyard_operator.in_pod.upload_tasks import BAD_TASKS, BAD_TASKS_EXIT_CODE, WARNING_PREFIX, add_all
from rollyard_operator.pod_parts import TASKS_STAGE, Owner
from rollyard_operator.pods import JobPods
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.settings import Settings
from rollyard_operator.status import Event
from rollyard_operator.tasks_pod import COPY_TASKS, tasks_pod


class TaskLoader:
    def __init__(
        self,
        owner: Owner,
        *,
        settings: Settings,
        cluster: Cluster,
        store: AsyncRolloutStore,
        pods: JobPods,
        post: Callable[[Event], Awaitable[None]],
    ) -> None:
        self.problem: Problem | None = None
        self._owner = owner
        self._settings = settings
        self._cluster = cluster
        self._store = store
        self._pods = pods
        self._post = post
        self._warned: set[str] = set()
        self._pod_name: str | None = None
        self._lost_pods = 0

    async def advance(self, spec: JobSpec) -> bool:
        """Whether the tasks are now all added. If not, `problem` may say why. Raises CannotRun for bad tasks."""
        self.problem = None
        # With no image to read a Harbor folder from, a client sends its tasks.
        if spec.tasks.file or (spec.tasks.harbor and spec.image):
            return await self._upload_file(spec)
        if spec.tasks.config_map:
            return await self._add_config_map(spec, spec.tasks.config_map)
        if spec.tasks.inline is not None:
            await self._add(spec, lambda warn: inline_tasks(spec, warn))
        return True

    async def _add(self, spec: JobSpec, read: Callable[[Warn], Iterable[Task]]) -> None:
        warnings: list[str] = []
        try:
            tasks = await asyncio.to_thread(lambda: list(read(warnings.append)))
            await add_all(self._store, self._owner.uid, spec, tasks)
        except RollyardError as error:
            if error.code in BAD_TASKS:
                raise CannotRun("InvalidTasks", str(error)) from None
            raise
        finally:
            for warning in warnings:
                await self._warn(warning)

    async def _warn(self, message: str) -> None:
        # The source is read again on each pass while the server is away.
        if message not in self._warned:
            self._warned.add(message)
            await self._post(Event("Warning", "SuspectTasks", message))

    async def _add_config_map(self, spec: JobSpec, source: ConfigMapFile) -> bool:
        try:
            files = _files(await self._cluster.get(route("configmaps", self._owner.namespace, source.name)))
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            message = f"waiting for ConfigMap {source.name}, which is not in namespace {self._owner.namespace}"
            self.problem = Problem("ConfigMapNotFound", message)
            return False
        key = source.key
        if not key and len(files) == 1:
            [key] = files
        if key is None or key not in files:
            need = f"the key {key}" if key else "exactly one key, since tasks.configMap.key is not set"
            message = f"waiting for ConfigMap {source.name} to have {need}; it has {', '.join(files) or 'none'}"
            self.problem = Problem("ConfigMapKeyNotFound", message)
            return False
        name = f"ConfigMap {source.name}, {key}"
        await self._add(spec, lambda warn: tasks_from_bytes(name, files[key], spec, warn))
        return True

    async def _upload_file(self, spec: JobSpec) -> bool:
        if self._pod_name is None:
            key = await RunnerClient(self._store, self._owner.uid).make_key("tasks")
            manifest = tasks_pod(self._owner, spec, key, self._lost_pods, self._settings)
            self.problem = await self._pods.create(manifest)
            self._pod_name = None if self.problem else manifest["metadata"]["name"]
            return False
        name = self._pod_name
        pod = self._pods.get(name)
        if pod is None:
            end: verdicts.Ending | None = verdicts.Ending("lost", f"pod {name} was deleted")
        else:
            end = verdicts.ending_of(pod, allowed_seconds=math.inf, now=time.time())
        if end is None:
            self.problem, hopeless = await self._pods.obstacles(TASKS_STAGE, lambda other: other == name)
            if hopeless:
                raise CannotRun(*hopeless[name])
            return False
        log = await self._log_less_warnings(name, end.container)
        if end.exit_code == 0:
            return True
        if end.container == COPY_TASKS:
            setting, tools = ("harbor", "sh and cp") if spec.tasks.harbor else ("file", "sh and cat")
            message = f"cannot read tasks.{setting} in image {spec.image} with its {tools}"
            raise CannotRun("InvalidTasks", f"{message}: {log or end.message}")
        if end.ending == "exited" and end.exit_code == BAD_TASKS_EXIT_CODE:
            raise CannotRun("InvalidTasks", log)
        lines = [f"uploading {spec.tasks.harbor or spec.tasks.file} failed:", end.message, log]
        cause = "\n".join(line for line in lines if line)
        if self._lost_pods + 1 >= spec.config.max_lost_attempts:
            raise CannotRun("UploadFailed", cause)
        await self.clean_up()
        self.problem = Problem("UploadFailed", cause)
        self._pod_name = None
        self._lost_pods += 1
        return False

    async def _log_less_warnings(self, pod: str, container: str) -> str:
        rest = []
        for line in (await self._pods.log_tail(pod, container)).splitlines():
            if line.startswith(WARNING_PREFIX):
                await self._warn(line.removeprefix(WARNING_PREFIX))
            else:
                rest.append(line)
        return "\n".join(rest).strip()

    async def clean_up(self) -> None:
        await self._pods.delete(self._pods.of_stages(TASKS_STAGE))


def _files(config_map: JsonObject) -> dict[str, bytes]:
    files = {key: text.encode() for key, text in config_map.get("data", {}).items()}
    return files | {key: base64.b64decode(data) for key, data in config_map.get("binaryData", {}).items()}
