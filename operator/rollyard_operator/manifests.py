"""Pure builders of pods."""

import base64
import copy
import functools
import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

import structlog
from structlog.typing import FilteringBoundLogger

from rollyard.kube.api import GROUP, VERSION
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.runner import Lease
from rollyard.schemas.spec import JobSpec
from rollyard.worker.bundle import build_zipapp
from rollyard.worker.contract import GEMINI_VARIABLES, attempt_environment
from rollyard_operator import preparation
from rollyard_operator.settings import Settings

JOB_ID_LABEL = f"{GROUP}/job-id"
STAGE_LABEL = f"{GROUP}/stage"
TASKS_STAGE = "tasks"
AGENT = "agent"
COPY_TASKS = "rollyard-copy-tasks"
COLLECTOR = "rollyard-collect"
COLLECT_ANNOTATION = f"{GROUP}/collect"
"""Setting it tells the collector to upload the artifacts."""
SETUP_ANNOTATION = f"{GROUP}/setup-mark"
"""Holds what the termination message says until the workspace is copied and `config.setup` has succeeded."""
SETUP_STEPS_ANNOTATION = f"{GROUP}/setup-steps"
"""Says which of those two the pod has."""
WARM_LABEL = f"{GROUP}/warm"
GRACE_SECONDS = 5

_INPUT_ANNOTATION = f"{GROUP}/input"
# Half of what a pod's annotations may hold, which leaves room for the template's.
_MAX_ANNOTATED_BYTES = 128 << 10
_FOLDER = "/var/run/rollyard"
_INPUT_FILE = f"{_FOLDER}/input.json"
_RESULT_FILE = "/dev/termination-log"
_VOLUME = "rollyard"
_MOUNT = {"name": _VOLUME, "mountPath": _FOLDER}
_ARTIFACTS = f"{_FOLDER}-artifacts"
_SCRATCH = f"{_FOLDER}-scratch"
_SIGNAL = f"{_FOLDER}-signal"
_TRANSCRIPT = f"{_FOLDER}-transcript"
_TRANSCRIPT_FILE = f"{_TRANSCRIPT}/transcript.json"
_WORKER_FILE = "worker.pyz"
# For a worker that has drained to stop what is left and release it.
_RELEASE_SECONDS = 15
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


def attempt_pod(owner: Owner, spec: JobSpec, lease: Lease, settings: Settings) -> JsonObject:
    pod, agent = _from_template(owner, _template(spec, lease.stage), lease.stage, lease.id)
    annotations, pod_spec = pod["metadata"]["annotations"], pod["spec"]
    annotations[f"{GROUP}/rollout-id"] = lease.rollout_id
    # The operator enforces the timeout, which the server can extend. This is for when the operator is away.
    pod_spec.setdefault("activeDeadlineSeconds", 2 * lease.timeout_seconds + _BACKSTOP_SECONDS)

    artifacts = _ARTIFACTS if spec.config.artifacts or lease.artifacts else None
    # What `envFrom` holds cannot be seen from here, so it may be the job's own key for Google.
    inherited = GEMINI_VARIABLES if agent.get("envFrom") else [variable["name"] for variable in agent.get("env", [])]
    values = attempt_environment(
        lease.model_dump(),
        url=settings.url,
        input_file=_INPUT_FILE,
        result_file=_RESULT_FILE,
        artifacts_dir=artifacts,
        transcript_file=_TRANSCRIPT_FILE if lease.transcript else None,
        inherited=inherited,
    )
    field = _annotation(_INPUT_ANNOTATION)
    env = [variable for variable in agent.get("env", []) if variable["name"] not in values]
    if values.pop("ROLLYARD_INPUT", None) is not None:
        env.append({"name": "ROLLYARD_INPUT", "valueFrom": field})
    if len(lease.input.encode()) <= _MAX_ANNOTATED_BYTES:
        annotations[_INPUT_ANNOTATION] = lease.input
        _append(pod_spec, "volumes", {"name": _VOLUME, "downwardAPI": {"items": [{"path": "input.json"} | field]}})
    else:
        _append(pod_spec, "volumes", {"name": _VOLUME, "emptyDir": {}})
        fetch = _helper(pod_spec, settings, "rollyard-input", ["fetch", "/input", _INPUT_FILE], lease.token)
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
    if preparation.steps_of(lease):
        _add_preparation(pod, lease, settings)
    if lease.transcript:
        _add_transcript(pod_spec, lease, settings)
    if artifacts:
        _add_artifacts(pod_spec, lease, settings)
    # The kubelet pulls and starts containers in order, and the agent must not run ahead of its sidecars.
    pod_spec["containers"].sort(key=lambda container: container["name"] in (AGENT, COLLECTOR))
    return pod


def _add_preparation(pod: JsonObject, lease: Lease, settings: Settings) -> None:
    """In the agent's own container, so that whatever it does to the filesystem is there for the agent."""
    agent, annotations = pod["spec"]["containers"][0], pod["metadata"]["annotations"]
    # Secret, or an agent could pass its own crash off as the platform's.
    secret = hmac.new(settings.admin_key.get_secret_value().encode(), f"setup {lease.id}".encode(), "sha256")
    mark = annotations[SETUP_ANNOTATION] = secret.hexdigest()[:16]
    annotations[SETUP_STEPS_ANNOTATION] = " or ".join(preparation.steps_of(lease))
    done = f"{_SCRATCH}/set-up"
    script = preparation.script(lease, scratch=_SCRATCH, result_file=_RESULT_FILE, mark=mark, done_file=done)
    agent["command"] = _literal(["sh", "-c", script, "sh", *lease.command])
    # Shows in the pod's status whether a timeout is the setup's or the agent's.
    probe = {"exec": {"command": ["sh", "-c", f"test -e {done}"]}}
    agent["startupProbe"] = probe | {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 2**31 - 1}
    _append(agent, "volumeMounts", _volume(pod["spec"], _SCRATCH, emptyDir={}))


def _add_transcript(pod_spec: JsonObject, lease: Lease, settings: Settings) -> None:
    folder = _volume(pod_spec, _TRANSCRIPT, emptyDir={})
    _append(pod_spec["containers"][0], "volumeMounts", folder | {"readOnly": True})
    fetch = _helper(pod_spec, settings, "rollyard-transcript", ["fetch", "/transcript", _TRANSCRIPT_FILE], lease.token)
    _append(pod_spec, "initContainers", fetch | {"volumeMounts": [folder]})


def _add_artifacts(pod_spec: JsonObject, lease: Lease, settings: Settings) -> None:
    agent = pod_spec["containers"][0]
    folder = _volume(pod_spec, _ARTIFACTS, emptyDir={})
    _append(agent, "volumeMounts", folder)
    if not lease.artifacts:
        return
    # The collector must read the agent's files whatever their mode, so it is root where the agent may be.
    user = pod_spec.get("securityContext", {}) | agent.get("securityContext", {})
    if user.get("runAsUser"):
        rights = _RESTRICTED | {"runAsUser": user["runAsUser"]}
    elif user.get("runAsNonRoot") or lease.stage == "verifier":
        rights = _RESTRICTED
    else:
        as_root = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]}}
        rights = _RESTRICTED | as_root
    if lease.stage == "verifier":
        name, kind, program, mounts = "rollyard-artifacts", "initContainers", ["fetch", _ARTIFACTS], [folder]
    else:
        signal = _volume(pod_spec, _SIGNAL, downwardAPI={"items": [{"path": "go"} | _annotation(COLLECT_ANNOTATION)]})
        name, kind, program = COLLECTOR, "containers", ["collect", _ARTIFACTS, f"{_SIGNAL}/go"]
        mounts = [folder | {"readOnly": True}, signal]
    helper = _helper(pod_spec, settings, name, ["artifacts", *program, *lease.artifacts], lease.token)
    _append(pod_spec, kind, helper | {"volumeMounts": mounts, "securityContext": rights})


def warm_pod(owner: Owner, spec: JobSpec, stage: Stage, identity: str, key: str, settings: Settings) -> JsonObject:
    template, program = _template(spec, stage), spec.program(stage)
    pod, agent = _from_template(owner, template, stage, identity)
    pod_spec = pod["spec"]
    pod["metadata"]["labels"][WARM_LABEL] = "true"
    # Copying the workspace and the setup have a timeout of their own.
    is_prepared = spec.config.workspace or (stage == "agent" and spec.config.setup)
    longest = program.timeout_seconds * (2 if is_prepared else 1)
    grace = template.get("spec", {}).get("terminationGracePeriodSeconds", longest + _RELEASE_SECONDS)
    pod_spec["terminationGracePeriodSeconds"] = grace
    # A container's first process ignores SIGTERM until it has a handler, and would then sit out that whole grace.
    pod_spec.setdefault("shareProcessNamespace", not pod_spec.get("hostPID"))
    values = {
        "ROLLYARD_URL": settings.url,
        "ROLLYARD_JOB_ID": owner.uid,
        "ROLLYARD_WORKER_KEY": key,
        "ROLLYARD_WORKER_SLOTS": str(spec.attempts_per_pod(stage)),
        # Kubernetes refuses a grace that is no number, and says so.
        "ROLLYARD_WORKER_DRAIN_SECONDS": str(max(0, grace - _RELEASE_SECONDS) if isinstance(grace, int) else 0),
        "ROLLYARD_SCRATCH": _SCRATCH,
    }
    # As native sidecars they start before the worker, and are not stopped until it has drained.
    for sidecar in pod_spec["containers"]:
        _append(pod_spec, "initContainers", sidecar | {"restartPolicy": "Always"})
    sidecars = [init for init in pod_spec.get("initContainers", []) if init.get("restartPolicy") == "Always"]
    if sidecars and pod_spec["shareProcessNamespace"]:
        values["ROLLYARD_WORKER_SIDECARS"] = str(len(sidecars))
    if limit := spec.pool_of(stage).replace_after_attempts:
        values["ROLLYARD_WORKER_MAX_ATTEMPTS"] = str(limit)
    _append(agent, "volumeMounts", _volume(pod_spec, _SCRATCH, emptyDir={}))
    if spec.isolation_of(stage) == "Session":
        assert program.command
        command, values = program.command, program.env | values
    else:
        command = ["python3", f"{_FOLDER}/{_WORKER_FILE}"]
        worker = _volume(pod_spec, _FOLDER, configMap={"name": _worker_name(owner)})
        _append(agent, "volumeMounts", worker | {"readOnly": True})
    agent.pop("args", None)
    agent |= {
        "image": (spec.verifier.image if stage == "verifier" and spec.verifier else None) or spec.image,
        "command": _literal(command),
        "env": [variable for variable in agent.get("env", []) if variable["name"] not in values] + _variables(values),
    }
    pod_spec["containers"] = [agent]
    return pod


def worker_config_map(owner: Owner) -> JsonObject:
    """The worker reaches a pod as a volume, which starts sooner than an init container would."""
    metadata = {"name": _worker_name(owner), "labels": {JOB_ID_LABEL: owner.uid}, "ownerReferences": [owner.reference]}
    content = {"immutable": True, "binaryData": {_WORKER_FILE: _worker()}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata} | content


@functools.cache
def _worker() -> str:
    return base64.b64encode(build_zipapp()).decode()


def _worker_name(owner: Owner) -> str:
    """An upgraded operator's worker gets a name of its own."""
    return owner.pod_name("worker", _worker())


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


def _template(spec: JobSpec, stage: Stage) -> JsonObject:
    return spec.verifier.pod_template if spec.verifier and stage == "verifier" else spec.pod_template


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
        "terminationGracePeriodSeconds": GRACE_SECONDS,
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


def _volume(pod_spec: JsonObject, path: str, **source: JsonObject) -> JsonObject:
    """Adds a volume, and returns its mount."""
    name = PurePosixPath(path).name
    _append(pod_spec, "volumes", {"name": name} | source)
    return {"name": name, "mountPath": path}


def _annotation(name: str) -> JsonObject:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{name}']"}}


def _append(parent: JsonObject, field: str, item: Mapping[str, object]) -> None:
    parent.setdefault(field, []).append(item)


def _literal(words: list[str]) -> list[str]:
    """The kubelet would expand $(NAME), and turns $$ back into $."""
    return [word.replace("$", "$$") for word in words]


def _variables(values: dict[str, str]) -> list[JsonObject]:
    return [{"name": name, "value": value} for name, value in zip(values, _literal([*values.values()]), strict=True)]
