"""What a sandbox's pod belongs to, so that Kubernetes removes it even when the operator cannot."""

import asyncio

from rollyard.kube.api import PLURAL, Cluster, route
from rollyard.schemas.base import JsonObject
from rollyard_operator.pod_parts import Owner
from rollyard_operator.settings import Settings

_RBAC = "rbac.authorization.k8s.io/v1"


class Owners:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster = cluster
        self._settings = settings
        self._known: dict[tuple[str, str | None], Owner | JsonObject] = {}
        self._looking = asyncio.Lock()

    async def find(self, namespace: str, job_id: str | None) -> Owner | JsonObject:
        """The RolloutJob, if there is one. Otherwise the operator's role there, which goes with the release."""
        async with self._looking:
            if (found := self._known.get((namespace, job_id))) is None:
                found = (job_id and await self._job(namespace, job_id)) or await self._role(namespace)
                self._known[namespace, job_id] = found
            return found

    def forget(self) -> None:
        self._known.clear()

    async def _job(self, namespace: str, job_id: str) -> Owner | None:
        jobs = await self._cluster.items(route(PLURAL, namespace))
        return next((Owner.of(job["metadata"], namespace) for job in jobs if job["metadata"]["uid"] == job_id), None)

    async def _role(self, namespace: str) -> JsonObject:
        collection = f"namespaces/{namespace}/roles" if self._settings.namespaces else "clusterroles"
        role = await self._cluster.get(f"/apis/{_RBAC}/{collection}/{self._settings.role}")
        return {"apiVersion": _RBAC, "kind": role["kind"], "name": self._settings.role, "uid": role["metadata"]["uid"]}
