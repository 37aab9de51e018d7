"""One job's pods, by name and by stage."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, KeysView

from rollyard.kube.api import Cluster, KubeError, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode
from rollyard_operator import verdicts
from rollyard_operator.manifests import WARM_LABEL
from rollyard_operator.obstacles import Found, Obstacles
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.pod_parts import GRACE_SECONDS, JOB_ID_LABEL, STAGE_LABEL, Fallback, Owner
from rollyard_operator.problems import CannotRun, Problem

_LOG_QUERY = {"tailLines": 200, "limitBytes": 8 << 20}
_LOG_CHARACTERS = 8 << 10


def stage_of(pod: JsonObject) -> str:
    return str(pod["metadata"]["labels"].get(STAGE_LABEL, ""))


def _failed_create(cause: str) -> Problem:
    return Problem("FailedCreate", f"cannot create a pod: {cause}")


class JobPods:
    def __init__(self, cluster: Cluster, cache: PodCache, owner: Owner) -> None:
        self.watchers: list[Callable[[JsonObject], None]] = []
        """Each is given a pod that has changed or been deleted, or the last that was seen of one that has gone."""
        self._cluster = cluster
        self._cache = cache
        self._owner = owner
        self._pods: dict[str, JsonObject] = {}
        self._deleted: set[str] = set()
        # By stage.
        self._of_stage: dict[str, dict[str, JsonObject]] = defaultdict(dict)
        self._started: dict[str, set[str]] = defaultdict(set)
        self._obstacles: dict[str, Obstacles] = defaultdict(lambda: Obstacles(cache.last_warning))
        cache.follow(JOB_ID_LABEL, owner.uid, self._observe)

    def close(self) -> None:
        self._cache.unfollow(JOB_ID_LABEL, self._owner.uid)

    def get(self, name: str) -> JsonObject | None:
        return self._pods.get(name)

    def all(self) -> list[JsonObject]:
        return list(self._pods.values())

    def of_stages(self, *stages: str) -> dict[str, JsonObject]:
        return {name: pod for stage in stages for name, pod in self._of_stage[stage].items()}

    def any_has_started(self, *stages: str) -> bool:
        return any(self._started[stage] for stage in stages)

    def unscheduled(self, stage: str) -> KeysView[str]:
        """The names of the pods that no node has room for, or that wait for a scheduling gate."""
        return self._obstacles[stage].unscheduled

    def is_leaving(self, name: str) -> bool:
        """Whether it has been deleted, which the watch may have yet to show."""
        pod = self._pods.get(name)
        return pod is None or name in self._deleted or "deletionTimestamp" in pod["metadata"]

    def _observe(self, pod: JsonObject, *, gone: bool) -> None:
        name, stage = pod["metadata"]["name"], stage_of(pod)
        if pod["metadata"]["namespace"] != self._owner.namespace:
            return
        if gone:
            self._pods.pop(name, None)
            for names in (self._deleted, self._started[stage]):
                names.discard(name)
            self._of_stage[stage].pop(name, None)
            self._obstacles[stage].forget(name)
        else:
            self._pods[name] = self._of_stage[stage][name] = pod
            if verdicts.has_started(pod):
                self._started[stage].add(name)
            self._obstacles[stage].observe(pod)
        self._tell(pod)

    def _tell(self, pod: JsonObject) -> None:
        for watcher in self.watchers:
            watcher(pod)

    async def ensure_listed(self) -> None:
        await self._cache.ensure_listed(self._owner.namespace)

    async def refresh(self, name: str) -> None:
        if pod := self._pods.get(name):
            await self._cache.refresh(pod)

    async def create(self, manifest: JsonObject, fallback: Fallback | None = None) -> Problem | None:
        """Returns why it was refused, if that may pass. Raises CannotRun for a pod that is not valid."""
        try:
            await self._cache.create(manifest, fallback)
        except KubeError as error:
            if error.code in (ErrorCode.INVALID, ErrorCode.TOO_LARGE):
                raise CannotRun("InvalidPod", f"Kubernetes refused the pod; check podTemplate: {error}") from None
            return _failed_create(str(error))
        return None

    def last_refusal(self, stage: str) -> Problem | None:
        """For a stage whose pods something else creates."""
        cause = self._cache.admission.last_refusal(self._owner.uid, stage)
        return _failed_create(cause) if cause else None

    async def create_config_map(self, manifest: JsonObject) -> Problem | None:
        try:
            await self._cluster.create(route("configmaps", self._owner.namespace), manifest)
        except KubeError as error:
            if error.reason != "AlreadyExists":
                return Problem("FailedCreate", f"cannot create the worker's ConfigMap: {error}")
        return None

    async def annotate(self, name: str, annotation: str) -> None:
        try:
            await self._cluster.patch(self._route(name), {"metadata": {"annotations": {annotation: "true"}}})
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise

    async def delete(self, names: Iterable[str], *, drain: bool = False) -> None:
        """A warm pod gets the time to finish its attempts only with `drain`."""

        async def delete_one(name: str, pod: JsonObject) -> None:
            hurried = WARM_LABEL in pod["metadata"]["labels"] and not drain
            await self._cache.delete(pod, GRACE_SECONDS if hurried else None)
            if (kept := self._pods.get(name)) and kept["metadata"]["uid"] == pod["metadata"]["uid"]:
                self._deleted.add(name)
                self._tell(kept)

        wanted = {name: pod for name in names if (pod := self._pods.get(name)) and name not in self._deleted}
        deletions = [asyncio.create_task(delete_one(name, pod)) for name, pod in wanted.items()]
        try:
            await asyncio.gather(*deletions)
        finally:
            # After one has failed the caller tries again, and the rest would pile up behind its new requests.
            for deletion in deletions:
                deletion.cancel()

    async def delete_all(self, *, list_first: bool = True) -> None:
        """With `list_first`, also those that the watch has yet to show."""
        if list_first:
            await self._cache.discover(self._owner.namespace, JOB_ID_LABEL, self._owner.uid)
        else:
            await self.ensure_listed()
        await self.delete(self._pods)

    async def log_tail(self, name: str, container: str) -> str:
        try:
            log = await self._cluster.request(
                "GET", self._route(name, "log"), query=_LOG_QUERY | {"container": container}
            )
        except KubeError:
            # The container never started, or its node is gone. The outcome matters more than the log.
            return ""
        return log.decode(errors="replace")[-_LOG_CHARACTERS:]

    async def obstacles(self, stage: str, matters: Callable[[str], bool]) -> Found:
        """What keeps a stage's pods from starting, among those whose names pass `matters`."""
        return await self._obstacles[stage].find(matters)

    def _route(self, *rest: str) -> str:
        return route("pods", self._owner.namespace, *rest)
