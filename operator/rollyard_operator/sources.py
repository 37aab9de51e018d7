"""Getting a job's tasks to the server, from whichever source its spec names."""

import asyncio
import base64
import math
import time
from collections.abc import Callable, Iterable

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.kube.api import Cluster, KubeError, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Task
from rollyard.schemas.spec import ConfigMapFile, JobSpec
from rollyard.tasks.files import tasks_from_bytes
from rollyard.tasks.rows import inline_tasks
from rollyard_operator import verdicts
from rollyard_operator.in_pod.upload_tasks import BAD_TASKS, BAD_TASKS_EXIT_CODE, add_all
from rollyard_operator.manifests import COPY_TASKS, TASKS_STAGE, Owner, tasks_pod
from rollyard_operator.pods import JobPods
from rollyard_operator.problems import CannotRun, Problem
from rollyard_operator.settings import Settings


class TaskLoader:
    def __init__(
        self, owner: Owner, *, settings: Settings, cluster: Cluster, store: AsyncRolloutStore, pods: JobPods
    ) -> None:
        self.problem: Problem | None = None
        self._owner = owner
        self._settings = settings
        self._cluster = cluster
        self._store = store
        self._pods = pods
        self._pod_name: str | None = None
        self._lost_pods = 0

    async def advance(self, spec: JobSpec) -> bool:
        """Whether the tasks are now all added. If not, `problem` may say why. Raises CannotRun for bad tasks."""
        self.problem = None
        if spec.tasks.file:
            return await self._upload_file(spec)
        if spec.tasks.config_map:
            return await self._add_config_map(spec, spec.tasks.config_map)
        if spec.tasks.inline is not None:
            await self._add(spec, lambda: inline_tasks(spec))
        return True

    async def _add(self, spec: JobSpec, read: Callable[[], Iterable[Task]]) -> None:
        try:
            await add_all(self._store, self._owner.uid, spec, await asyncio.to_thread(lambda: list(read())))
        except RollyardError as error:
            if error.code in BAD_TASKS:
                raise CannotRun("InvalidTasks", str(error)) from None
            raise

    async def _add_config_map(self, spec: JobSpec, source: ConfigMapFile) -> bool:
        try:
            files = _files(await self._cluster.get(route("configmaps", self._owner.namespace, source.name)))
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            message = f"waiting for ConfigMap {source.name}, which is not in namespace {self._owner.namespace}"
            self.problem = Problem("ConfigMapNotFound", message)
            return False
        key = source.key or (next(iter(files)) if len(files) == 1 else None)
        if key is None or key not in files:
            need = f"the key {key}" if key else "exactly one key, since tasks.configMap.key is not set"
            message = f"waiting for ConfigMap {source.name} to have {need}; it has {', '.join(files) or 'none'}"
            self.problem = Problem("ConfigMapKeyNotFound", message)
            return False
        await self._add(spec, lambda: tasks_from_bytes(f"ConfigMap {source.name}, {key}", files[key], spec))
        return True

    async def _upload_file(self, spec: JobSpec) -> bool:
        if self._pod_name is None:
            key = await RunnerClient(self._store, self._owner.uid).make_key("tasks")
            manifest = tasks_pod(self._owner, spec, key, self._lost_pods, self._settings)
            self.problem = await self._pods.create(manifest)
            self._pod_name = None if self.problem else manifest["metadata"]["name"]
            return False
        name, pod = self._pod_name, self._pods.get(self._pod_name)
        if pod is None:
            end: verdicts.Ending | None = verdicts.Ending("lost", f"pod {name} was deleted")
        else:
            end = verdicts.ending_of(pod, allowed_seconds=math.inf, now=time.time())
        if end is None:
            self.problem, hopeless = (await self._pods.obstacles([name])).get(name, (None, False))
            if self.problem and hopeless:
                raise CannotRun(*self.problem)
            return False
        if end.exit_code == 0:
            return True
        log = (await self._pods.log_tail(name, end.container)).strip()
        if end.container == COPY_TASKS:
            message = f"cannot read tasks.file in image {spec.image} with its sh and cat: {log or end.message}"
            raise CannotRun("InvalidTasks", message)
        if end.ending == "exited" and end.exit_code == BAD_TASKS_EXIT_CODE:
            raise CannotRun("InvalidTasks", log)
        cause = "\n".join(filter(None, (f"uploading {spec.tasks.file} failed:", end.message, log)))
        if self._lost_pods + 1 >= spec.config.max_lost_attempts:
            raise CannotRun("UploadFailed", cause)
        await self.clean_up()
        self.problem, self._pod_name = Problem("UploadFailed", cause), None
        self._lost_pods += 1
        return False

    async def clean_up(self) -> None:
        await self._pods.delete(self._pods.of_stages(TASKS_STAGE))


def _files(config_map: JsonObject) -> dict[str, bytes]:
    files = {key: text.encode() for key, text in config_map.get("data", {}).items()}
    return files | {key: base64.b64decode(data) for key, data in config_map.get("binaryData", {}).items()}
