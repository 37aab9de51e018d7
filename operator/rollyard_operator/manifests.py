"""Pure builders of pods."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from rollyard.kube.api import GROUP, VERSION
from rollyard.schemas.base import JsonObject
from rollyard.schemas.runner import Lease
from rollyard.schemas.spec import JobSpec
from rollyard.worker.contract import attempt_environment
from rollyard_operator.settings import Settings

JOB_ID_LABEL = f"{GROUP}/job-id"
STAGE_LABEL = f"{GROUP}/stage"
TASKS_STAGE = "tasks"
AGENT = "agent"
COPY_TASKS = "rollyard-copy-tasks"

_INPUT_ANNOTATION = f"{GROUP}/input"
# Half of what a pod's annotations may hold, which leaves room for the template's.
_MAX_ANNOTATED_BYTES = 128 << 10
_FOLDER = "/var/run/rollyard"
_INPUT_FILE = f"{_FOLDER}/input.json"
_RESULT_FILE = "/dev/termination-log"
_VOLUME = "rollyard"
_MOUNT = {"name": _VOLUME, "mountPath": _FOLDER}
_GRACE_SECONDS = 5
_BACKSTOP_SECONDS = 3600
_HELPER_RESOURCES = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
_RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 10001,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class Owner:
    """The RolloutJob that pods belong to."""

    name: str
    namespace: str
    uid: str

    @property
    def reference(self) -> JsonObject:
        return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "RolloutJob", "name": self.name, "uid": self.uid}

    def pod_name(self, stage: str, identity: str) -> str:
        """The same for the same attempt, so that creating its pod twice makes one pod."""
        digest = hashlib.sha256(f"{self.uid}/{identity}".encode()).hexdigest()[:12]
        return f"{self.name[:40].replace('.', '-').rstrip('-')}-{stage}-{digest}"


def attempt_pod(owner: Owner, spec: JobSpec, lease: Lease, settings: Settings) -> JsonObject:
    template = spec.verifier.pod_template if spec.verifier and lease.stage == "verifier" else spec.pod_template
    pod, agent = _from_template(owner, template, lease.stage, lease.id)
    annotations, pod_spec = pod["metadata"]["annotations"], pod["spec"]
    annotations[f"{GROUP}/rollout-id"] = lease.rollout_id
    # The operator enforces the timeout, which the server can extend. This is for when the operator is away.
    pod_spec.setdefault("activeDeadlineSeconds", 2 * lease.timeout_seconds + _BACKSTOP_SECONDS)

    values = attempt_environment(lease.model_dump(), url=settings.url, input_file=_INPUT_FILE, result_file=_RESULT_FILE)
    field = {"fieldRef": {"fieldPath": f"metadata.annotations['{_INPUT_ANNOTATION}']"}}
    env = [variable for variable in agent.get("env", []) if variable["name"] not in values]
    if values.pop("ROLLYARD_INPUT", None) is not None:
        env.append({"name": "ROLLYARD_INPUT", "valueFrom": field})
    if len(lease.input.encode()) <= _MAX_ANNOTATED_BYTES:
        annotations[_INPUT_ANNOTATION] = lease.input
        _append(pod_spec, "volumes", {"name": _VOLUME, "downwardAPI": {"items": [{"path": "input.json"} | field]}})
    else:
        _append(pod_spec, "volumes", {"name": _VOLUME, "emptyDir": {}})
        fetch = _helper(pod_spec, settings, "rollyard-input", ["fetch_input", _INPUT_FILE], lease.token)
        _append(pod_spec, "initContainers", fetch)

    agent.pop("args", None)
    agent |= {
        "image": lease.image,
        "command": _literal(lease.command),
        "env": env + _variables(values),
        "terminationMessagePath": _RESULT_FILE,
        "terminationMessagePolicy": "File",
    }
    _append(agent, "volumeMounts", _MOUNT | {"readOnly": True})
    pod_spec["containers"].insert(0, agent)
    return pod


def tasks_pod(owner: Owner, spec: JobSpec, key: str, number: int, settings: Settings) -> JsonObject:
    """The job's image copies `tasks.file`, seeing what the agent would see, and the platform's uploads it."""
    assert spec.tasks.file
    pod, agent = _from_template(owner, spec.pod_template, TASKS_STAGE, str(number))
    pod_spec = pod["spec"]
    copied = f"{_FOLDER}/{PurePosixPath(spec.tasks.file).name}"
    inherited = ("env", "envFrom", "imagePullPolicy", "securityContext", "volumeMounts", "workingDir")
    copier = {field: agent[field] for field in inherited if field in agent} | {
        "name": COPY_TASKS,
        "image": spec.image,
        # Unlike cp, this leaves a file that another user can read.
        "command": _literal(["sh", "-c", 'umask 022 && cat -- "$1" > "$2"', "sh", spec.tasks.file, copied]),
        "resources": _HELPER_RESOURCES,
    }
    _append(copier, "volumeMounts", _MOUNT)
    _append(pod_spec, "initContainers", copier)
    _append(pod_spec, "volumes", {"name": _VOLUME, "emptyDir": {}})
    reading = spec.model_dump_json(include={"image": True, "tasks": True, "config": {"command"}})
    pod_spec["containers"] = [_helper(pod_spec, settings, AGENT, ["upload_tasks", copied, owner.uid, reading], key)]
    return pod


def _from_template(owner: Owner, template: JsonObject, stage: str, identity: str) -> tuple[JsonObject, JsonObject]:
    """A pod with the template's sidecars, and apart from it the template's `agent` container."""
    template = copy.deepcopy(template)
    given, pod_spec = template.get("metadata", {}), template.get("spec", {})
    containers = pod_spec.get("containers", [])
    agent = next((container for container in containers if container["name"] == AGENT), {"name": AGENT})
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
        "labels": given.get("labels", {}) | labels,
        "annotations": {"kubectl.kubernetes.io/default-container": AGENT} | given.get("annotations", {}),
        "ownerReferences": [owner.reference | {"controller": True, "blockOwnerDeletion": True}],
    }
    defaults = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
    }
    fixed = {"restartPolicy": "Never", "containers": [other for other in containers if other is not agent]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | pod_spec | fixed}, agent


def _helper(pod_spec: JsonObject, settings: Settings, name: str, program: list[str], token: str) -> JsonObject:
    """A container that runs one of `in_pod`'s programs. The pod gains the secrets for pulling it."""
    for secret in settings.image_pull_secrets:
        if {"name": secret} not in pod_spec.get("imagePullSecrets", []):
            _append(pod_spec, "imagePullSecrets", {"name": secret})
    return {
        "name": name,
        "image": settings.platform_image,
        "imagePullPolicy": settings.platform_pull_policy,
        "command": _literal(["python", "-m", f"rollyard_operator.in_pod.{program[0]}", *program[1:]]),
        "env": _variables({"ROLLYARD_URL": settings.url, "ROLLYARD_TOKEN": token}),
        "volumeMounts": [_MOUNT],
        "resources": _HELPER_RESOURCES,
        "securityContext": _RESTRICTED,
    }


def _append(parent: JsonObject, field: str, item: Mapping[str, object]) -> None:
    parent.setdefault(field, []).append(item)


def _literal(words: list[str]) -> list[str]:
    """The kubelet would expand $(NAME), and turns $$ back into $."""
    return [word.replace("$", "$$") for word in words]


def _variables(values: dict[str, str]) -> list[JsonObject]:
    return [{"name": name, "value": value} for name, value in zip(values, _literal([*values.values()]), strict=True)]
