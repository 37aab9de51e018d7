"""Every pod of ours, trimmed, as one watch and our own requests have shown them."""

import asyncio
import time
from collections import defaultdict
from typing import Protocol

import structlog
from cachetools import TTLCache

from rollyard.kube.api import Cluster, KubeError, VersionExpired, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode
from rollyard_operator import metrics
from rollyard_operator.admission import Admission
from rollyard_operator.image_nodes import image_nodes
from rollyard_operator.local_images import forbid_pulls
from rollyard_operator.pod_parts import Fallback
from rollyard_operator.problems import Problem
from rollyard_operator.trimmed import trimmed

RESYNC_SECONDS = 600
_OURS = "app.kubernetes.io/managed-by=rollyard"
_RETRY_SECONDS = 1
_FORBIDDEN_SECONDS = 5
_DELETES_AT_ONCE = 32
# Longer than a request can take.
_REMEMBER_GONE_SECONDS = 60
_MOST_GONE = 100_000

log = structlog.get_logger()

_Key = tuple[str, str]
"""A namespace and a name."""
_Scope = str | None
"""What one watch covers: a namespace, or all of them."""


def is_forbidden(error: Exception) -> bool:
    """What Kubernetes answers in a namespace that does not exist, or that has lost the operator's Role."""
    return isinstance(error, KubeError) and error.code == ErrorCode.FORBIDDEN


class Follower(Protocol):
    def __call__(self, pod: JsonObject, *, gone: bool) -> None:
        """Takes a pod that has changed, or the last that was seen of one that has gone."""


class PodCache:
    def __init__(self, cluster: Cluster, namespaces: list[str]) -> None:
        """No namespaces means all of them."""
        self.admission = Admission(cluster)
        self._cluster = cluster
        self._scopes: list[_Scope] = [*namespaces] or [None]
        self._pods: dict[_Key, JsonObject] = {}
        self._followers: dict[tuple[str, str], Follower] = {}
        self._versions: dict[_Scope, str] = {}
        self._forbidden: set[_Scope] = set()
        """Those that `ensure_listed` has left to their own watch."""
        self._listing: dict[_Scope, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._gone: TTLCache[str, bool] = TTLCache(_MOST_GONE, _REMEMBER_GONE_SECONDS)
        """By uid, so that a reply which the watch has overtaken brings no pod back."""
        self._deleting = asyncio.Semaphore(_DELETES_AT_ONCE)

    def follow(self, label: str, value: str, follower: Follower) -> None:
        """Show it the pods with this label: those that are known now, and then each change."""
        self._followers[label, value] = follower
        for pod in self._pods.values():
            if pod["metadata"]["labels"].get(label) == value:
                follower(pod, gone=False)

    def unfollow(self, label: str, value: str) -> None:
        del self._followers[label, value]

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_current, self._scopes))

    async def ensure_listed(self, namespace: str | None = None) -> None:
        """Until this has returned, a pod that is not known may still exist.

        By default it covers every namespace that the operator has rights in, so that none holds up the others.
        """
        for scope in self._scopes:
            if namespace is None and scope not in self._forbidden:
                try:
                    await self._list_once(scope)
                except KubeError as error:
                    if not is_forbidden(error) or scope is None:
                        raise
                    self._forbidden.add(scope)
            elif namespace and scope in (None, namespace):
                await self._list_once(scope)

    async def _list_once(self, scope: _Scope) -> None:
        if scope not in self._versions:
            async with self._listing[scope]:
                if scope not in self._versions:
                    await self._list(scope)

    async def _keep_current(self, scope: _Scope) -> None:
        resync_at = time.monotonic() + RESYNC_SECONDS
        while True:
            began, pause = time.monotonic(), _RETRY_SECONDS
            try:
                await self._list_once(scope)
                if began >= resync_at:
                    await self._list(scope)
                    resync_at = time.monotonic() + RESYNC_SECONDS
                await self._watch(scope)
            except Exception as error:
                if is_forbidden(error):
                    pause = _FORBIDDEN_SECONDS
                if scope in self._versions:
                    # The watch may be unable to go on from its version.
                    resync_at = 0
                if not isinstance(error, VersionExpired):
                    metrics.errors.inc()
                    log.warning("pod_watch_failed", error=str(error), exc_info=not isinstance(error, KubeError))
            await asyncio.sleep(began + pause - time.monotonic())

    async def _list(self, scope: _Scope) -> None:
        # A pod that we create from now on may be too new for the list.
        known = {key: pod["metadata"]["uid"] for key, pod in self._pods.items() if scope in (None, key[0])}
        listing = await self._cluster.listing(route("pods", scope), trimmed, labelSelector=_OURS)
        for pod in listing.items:
            known.pop(_key(pod), None)
            self._update(pod)
        for key, uid in known.items():
            if (missing := self._pods.get(key)) and missing["metadata"]["uid"] == uid:
                self._remove(missing)
        self._versions[scope] = listing.version

    async def _watch(self, scope: _Scope) -> None:
        async for event in self._cluster.watch(route("pods", scope), self._versions[scope], labelSelector=_OURS):
            self._versions[scope] = event["object"]["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                self.observe(event["object"], gone=event["type"] == "DELETED")

    def observe(self, pod: JsonObject, *, gone: bool = False) -> None:
        if gone:
            self._remove(trimmed(pod))
        else:
            self._update(trimmed(pod))

    def _update(self, pod: JsonObject) -> None:
        old, metadata = self._pods.get(_key(pod)), pod["metadata"]
        if pod == old or metadata["uid"] in self._gone:
            return
        if old and (old["metadata"]["uid"], old["metadata"]["labels"]) != (metadata["uid"], metadata["labels"]):
            self._tell(old, gone=True)
        self._pods[_key(pod)] = pod
        self._tell(pod, gone=False)

    def _remove(self, pod: JsonObject) -> None:
        uid = pod["metadata"]["uid"]
        self._gone[uid] = True
        if (old := self._pods.get(_key(pod))) and old["metadata"]["uid"] == uid:
            del self._pods[_key(pod)]
            self._tell(pod, gone=True)

    def _tell(self, pod: JsonObject, *, gone: bool) -> None:
        image_nodes.observe(pod, gone=gone)
        for label in pod["metadata"]["labels"].items():
            if follower := self._followers.get(label):
                follower(pod, gone=gone)

    def _add(self, pod: JsonObject) -> None:
        """For a pod from a reply, which may be older than what the watch has shown."""
        if _key(pod) not in self._pods:
            self._update(pod)

    async def discover(self, namespace: str, label: str, value: str) -> None:
        """Learn of any pods with this label that the watch has yet to show."""
        listing = await self._cluster.listing(route("pods", namespace), trimmed, labelSelector=f"{label}={value}")
        for pod in listing.items:
            self._add(pod)

    async def refresh(self, pod: JsonObject) -> None:
        """Read one pod as it is now, since the watch may be behind."""
        try:
            self.observe(await self._cluster.get(_route(pod)))
        except KubeError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            self._remove(self._pods.get(_key(pod), pod))

    async def create(self, manifest: JsonObject, fallback: Fallback | None = None) -> None:
        """A pod of this name that exists already is taken to be the same."""
        forbid_pulls(manifest)
        try:
            pod = await self.admission.create(manifest, fallback)
            metrics.pods_created.inc()
        except KubeError as error:
            if error.reason != "AlreadyExists":
                metrics.pods_refused.inc()
                raise
            pod = await self._cluster.get(_route(manifest))
        self._add(trimmed(pod))

    async def delete(self, pod: JsonObject, grace_seconds: int | None) -> None:
        async with self._deleting:
            await self._cluster.delete(_route(pod), pod["metadata"]["uid"], grace_seconds)

    async def last_warning(self, pod: JsonObject) -> Problem | None:
        """A volume that cannot be mounted, or a network that cannot be set up, shows only in the pod's Events."""
        metadata = pod["metadata"]
        selector = f"involvedObject.uid={metadata['uid']},type=Warning,reason!=FailedScheduling"
        events = await self._cluster.items(route("events", metadata["namespace"]), fieldSelector=selector)
        if not events:
            return None
        last = max(events, key=lambda event: event.get("lastTimestamp") or "")
        return Problem(last.get("reason", ""), f"pod {metadata['name']} cannot start: {last.get('message', '')}")


def _key(pod: JsonObject) -> _Key:
    return pod["metadata"]["namespace"], pod["metadata"]["name"]


def _route(pod: JsonObject) -> str:
    return route("pods", *_key(pod))
