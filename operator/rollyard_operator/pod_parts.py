"""What every kind of pod is built from: its owner, its labels, and edits to its spec."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple, Self

import structlog
from structlog.typing import FilteringBoundLogger

from rollyard.kube.api import GROUP, VERSION
from rollyard.schemas.base import JsonObject
from rollyard_operator.settings import Settings

JOB_ID_LABEL = f"{GROUP}/job-id"
STAGE_LABEL = f"{GROUP}/stage"
SANDBOX_LABEL = f"{GROUP}/sandbox"
RELEASE_LABEL = f"{GROUP}/release"
ROLLOUT_ANNOTATION = f"{GROUP}/rollout-id"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_KUEUE_LABELS = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class")
TASKS_STAGE = "tasks"
AGENT = "agent"
GRACE_SECONDS = 5
FOLDER = "/var/run/rollyard"
VOLUME = "rollyard"
MOUNT = {"name": VOLUME, "mountPath": FOLDER}
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 10001,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class OwnResources(dict[str, dict[str, str]]):
    """A container's resources that we chose, and so may change to fit a LimitRange."""


HELPER_RESOURCES = OwnResources(requests={"cpu": "10m", "memory": "64Mi"}, limits={"cpu": "1", "memory": "1Gi"})


class Fallback(NamedTuple):
    """What the `agent` container gets if its namespace demands it, and its template has none."""

    user: int | None
    resources: JsonObject


@dataclass(frozen=True)
class Owner:
    """The RolloutJob that pods belong to."""

    name: str
    namespace: str
    uid: str
    labels: dict[str, str] = field(default_factory=dict, compare=False)
    """Those of its labels that its pods get too."""

    @classmethod
    def of(cls, metadata: JsonObject, namespace: str) -> Self:
        labels = {name: value for name, value in metadata.get("labels", {}).items() if name in _KUEUE_LABELS}
        return cls(metadata["name"], namespace, metadata["uid"], labels)

    @property
    def log(self) -> FilteringBoundLogger:
        log: FilteringBoundLogger = structlog.get_logger(job=self.name, job_id=self.uid, namespace=self.namespace)
        return log

    @property
    def reference(self) -> JsonObject:
        return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "RolloutJob", "name": self.name, "uid": self.uid}

    def pod_name(self, stage: str, identity: str) -> str:
        """The same for the same attempt, so that creating its pod twice makes one pod."""
        digest = hashlib.sha256(f"{self.uid}/{identity}".encode()).hexdigest()[:12]
        return f"{self.name[:40].replace('.', '-').rstrip('-')}-{stage}-{digest}"


def from_template(owner: Owner, template: JsonObject, stage: str, identity: str) -> tuple[JsonObject, JsonObject]:
    """A pod with the template's sidecars, and apart from it the template's `agent` container."""
    template = copy.deepcopy(template)
    given, pod_spec = template.get("metadata", {}), template.get("spec", {})
    containers = pod_spec.get("containers", [])
    agent = agent_of(pod_spec)
    labels = {
        "app.kubernetes.io/managed-by": "rollyard",
        "app.kubernetes.io/component": "environment",
        f"{GROUP}/job": owner.name,
        JOB_ID_LABEL: owner.uid,
        STAGE_LABEL: stage,
    }
    metadata = {
        "name": owner.pod_name(stage, identity),
        "namespace": owner.namespace,
        "labels": owner.labels | given.get("labels", {}) | labels,
        "annotations": {"kubectl.kubernetes.io/default-container": AGENT} | given.get("annotations", {}),
        "ownerReferences": [owner.reference | {"controller": True, "blockOwnerDeletion": True}],
    }
    defaults = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
    }
    fixed = {"restartPolicy": "Never", "containers": [other for other in containers if other is not agent]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | pod_spec | fixed}, agent


def agent_of(pod_spec: JsonObject) -> JsonObject:
    return next((each for each in pod_spec.get("containers", []) if each["name"] == AGENT), {"name": AGENT})


def helper_container(pod_spec: JsonObject, settings: Settings, name: str, program: list[str], token: str) -> JsonObject:
    """A container that runs one of `in_pod`'s programs."""
    module = f"rollyard_operator.in_pod.{program[0]}"
    return platform_container(pod_spec, settings, name, ["python", "-m", module, *program[1:]]) | {
        "env": variables({"ROLLYARD_URL": settings.url, "ROLLYARD_TOKEN": token}),
        "volumeMounts": [MOUNT],
    }


def platform_container(pod_spec: JsonObject, settings: Settings, name: str, command: list[str]) -> JsonObject:
    """A container of the platform image. The pod gains the secrets for pulling it."""
    for secret in settings.image_pull_secrets:
        if {"name": secret} not in pod_spec.get("imagePullSecrets", []):
            append(pod_spec, "imagePullSecrets", {"name": secret})
    return {
        "name": name,
        "image": settings.platform_image,
        "imagePullPolicy": settings.platform_pull_policy,
        "command": literal(command),
        "resources": HELPER_RESOURCES,
        "securityContext": RESTRICTED,
    }


def add_volume(pod_spec: JsonObject, path: str, **source: JsonObject) -> JsonObject:
    """Adds a volume, and returns its mount."""
    name = PurePosixPath(path).name.removeprefix(".")
    append(pod_spec, "volumes", {"name": name} | source)
    return {"name": name, "mountPath": path}


def append(parent: JsonObject, name: str, item: Mapping[str, object]) -> None:
    parent.setdefault(name, []).append(item)


def literal(words: list[str]) -> list[str]:
    """The kubelet would expand $(NAME), and turns $$ back into $."""
    return [word.replace("$", "$$") for word in words]


def variables(values: dict[str, str]) -> list[JsonObject]:
    return [{"name": name, "value": value} for name, value in zip(values, literal([*values.values()]), strict=True)]


def set_variables(container: JsonObject, values: dict[str, str]) -> None:
    """They replace the template's of the same names."""
    kept = [variable for variable in container.get("env", []) if variable["name"] not in values]
    container["env"] = kept + variables(values)
