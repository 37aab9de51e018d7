"""Creating pods that their namespace admits.

A pod is first sent as it was built. Only a refusal makes us look at the namespace's policies, so a namespace with
none costs no request, and an image that needs root has it wherever that is allowed.
"""

import copy
import re
from dataclasses import dataclass, replace

from cachetools import TTLCache

from rollyard.kube.api import Cluster, KubeError, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode
from rollyard_operator.limit_ranges import fit_resources
from rollyard_operator.pod_parts import JOB_ID_LABEL, STAGE_LABEL, Fallback, agent_of
from rollyard_operator.pod_security import restrict

_POLICY_SECONDS = 10
# Longer than the pause between two tries at a sandbox's pod.
_REFUSAL_SECONDS = 15
_MOST_KEPT = 10_000
_RESTRICTED = 'violates PodSecurity "restricted'
_OUT_OF_RANGE = re.compile(r"(usage|ratio) per (Container|Pod) is")
_LACKS_RESOURCES = re.compile(r"must specify (requests\.|limits\.|cpu|memory)|[Nn]o (request|limit) is specified")


@dataclass(frozen=True)
class _Policies:
    """What refusals have shown of one namespace."""

    restricted: bool = False
    demands_resources: bool = False
    ranges: list[JsonObject] | None = None


class Admission:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._policies: TTLCache[tuple[str, str | None], _Policies] = TTLCache(_MOST_KEPT, _POLICY_SECONDS)
        """By namespace and runtime class, since Pod Security can exempt a class."""
        self._refusals: TTLCache[tuple[str, str], str] = TTLCache(_MOST_KEPT, _REFUSAL_SECONDS)

    async def create(self, manifest: JsonObject, fallback: Fallback | None = None) -> JsonObject:
        labels = manifest["metadata"]["labels"]
        job_and_stage = labels.get(JOB_ID_LABEL), labels.get(STAGE_LABEL)
        try:
            pod = await self._send(manifest, fallback)
        except KubeError as error:
            if error.code == ErrorCode.FORBIDDEN:
                self._refusals[job_and_stage] = str(error)
            raise
        self._refusals.pop(job_and_stage, None)
        return pod

    def last_refusal(self, job_id: str, stage: str) -> str | None:
        """Why the stage's latest pod was refused, if it was, and lately."""
        return self._refusals.get((job_id, stage))

    async def _send(self, manifest: JsonObject, fallback: Fallback | None) -> JsonObject:
        namespace = manifest["metadata"]["namespace"]
        scope = namespace, manifest["spec"].get("runtimeClassName")
        policies = self._policies.get(scope, _Policies())
        while True:
            try:
                return await self._cluster.create(route("pods", namespace), _fitted(manifest, policies, fallback))
            except KubeError as error:
                learned = await self._learn(namespace, policies, error)
                if learned == policies:
                    raise
                policies = self._policies[scope] = learned

    async def _learn(self, namespace: str, policies: _Policies, refusal: KubeError) -> _Policies:
        """Each thing is learned only once, so a pod is sent at most four times."""
        if refusal.code != ErrorCode.FORBIDDEN:
            return policies
        if _RESTRICTED in str(refusal):
            policies = replace(policies, restricted=True)
        if _LACKS_RESOURCES.search(str(refusal)):
            policies = replace(policies, demands_resources=True)
        if _OUT_OF_RANGE.search(str(refusal)) and policies.ranges is None:
            found = await self._cluster.items(route("limitranges", namespace))
            policies = replace(policies, ranges=[entry for each in found for entry in each["spec"].get("limits") or []])
        return policies


def _fitted(manifest: JsonObject, policies: _Policies, fallback: Fallback | None) -> JsonObject:
    if policies == _Policies():
        return manifest
    pod = copy.deepcopy(manifest)
    pod_spec = pod["spec"]
    if policies.restricted:
        restrict(pod_spec, fallback.user if fallback else None)
    if policies.demands_resources and fallback:
        agent_of(pod_spec).setdefault("resources", fallback.resources)
    if policies.ranges:
        fit_resources(pod_spec, policies.ranges)
    return pod
