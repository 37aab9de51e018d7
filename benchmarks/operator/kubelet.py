"""Stands in for the kubelets: it writes the status of pods that start and end, and runs nothing."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

from benchmarks.operator.control_plane import NAMESPACE
from rollyard.kube.api import Cluster, route
from rollyard.schemas.base import JsonObject

REWARD = 0.5
_AT_ONCE = 16
_CONDITIONS = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")


class Kubelet:
    def __init__(self, cluster: Cluster) -> None:
        self.seen: set[str] = set()
        self.present: dict[str, JsonObject] = {}
        """By name, the oldest first. Pull pods are left out, and stay pending."""
        self._cluster = cluster
        self._writing = asyncio.Semaphore(_AT_ONCE)

    async def follow(self) -> None:
        pods = route("pods", NAMESPACE)
        version = (await self._cluster.get(pods))["metadata"]["resourceVersion"]
        while True:
            async for event in self._cluster.watch(pods, version, labelSelector="rollyard.dev/stage!=pull"):
                metadata = event["object"]["metadata"]
                version = metadata["resourceVersion"]
                if event["type"] == "ADDED":
                    self.seen.add(metadata["name"])
                    self.present[metadata["name"]] = metadata["labels"]
                elif event["type"] == "DELETED":
                    del self.present[metadata["name"]]

    async def start(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self._write(name, "Running", {"running": {"startedAt": _now()}}) for name in names))

    async def end(self, name: str) -> None:
        ended = {"exitCode": 0, "startedAt": _now(), "finishedAt": _now(), "message": f'{{"reward": {REWARD}}}'}
        await self._write(name, "Succeeded", {"terminated": ended})

    async def _write(self, name: str, phase: str, state: JsonObject) -> None:
        container = {"name": "agent", "state": state, "image": "agent", "imageID": "", "ready": True, "restartCount": 0}
        status = {
            "phase": phase,
            "startTime": _now(),
            "podIP": "127.0.0.1",
            "conditions": [{"type": kind, "status": "True", "lastTransitionTime": _now()} for kind in _CONDITIONS],
            "containerStatuses": [container],
        }
        async with self._writing:
            await self._cluster.patch(route("pods", NAMESPACE, name, "status"), {"status": status})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
