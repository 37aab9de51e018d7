"""Pure builders of the pods that run attempts."""

import base64
import functools
import hmac

from rollyard.kube.api import GROUP
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.runner import Lease
from rollyard.schemas.spec import JobSpec
from rollyard.worker.bundle import build_zipapp
from rollyard.worker.contract import attempt_environment, container_variables, gateway_of
from rollyard_operator import preparation
from rollyard_operator.pod_parts import (
    AGENT,
    FOLDER,
    JOB_ID_LABEL,
    MOUNT,
    RESTRICTED,
    ROLLOUT_ANNOTATION,
    VOLUME,
    Fallback,
    Owner,
    OwnResources,
    add_volume,
    agent_of,
    append,
    from_template,
    helper_container,
    literal,
    platform_container,
    set_variables,
    variables,
)
from rollyard_operator.settings import Settings

COLLECTOR = "rollyard-collect"
COLLECT_ANNOTATION = f"{GROUP}/collect"
"""Setting it tells the collector to upload the artifacts."""
SETUP_ANNOTATION = f"{GROUP}/setup-mark"
"""Holds what the termination message says until the workspace is copied and `config.setup` has succeeded."""
SETUP_STEPS_ANNOTATION = f"{GROUP}/setup-steps"
"""Says which of those two the pod has."""
WARM_LABEL = f"{GROUP}/warm"

_INPUT_ANNOTATION = f"{GROUP}/input"
# Half of what a pod's annotations may hold, which leaves room for the template's.
_MAX_ANNOTATED_BYTES = 128 << 10
_INPUT_FILE = f"{FOLDER}/input.json"
_RESULT_FILE = "/dev/termination-log"
_ARTIFACTS = f"{FOLDER}-artifacts"
_SCRATCH = f"{FOLDER}-scratch"
_SIGNAL = f"{FOLDER}-signal"
_TRANSCRIPT = f"{FOLDER}-transcript"
_TRANSCRIPT_FILE = f"{_TRANSCRIPT}/transcript.json"
_WORKER_FILE = "worker.pyz"
# For a worker that has drained to stop what is left and release it.
_RELEASE_SECONDS = 15
_BACKSTOP_SECONDS = 3600
# A runner exits as soon as its attempts have ended. Tasks may have timeouts of their own, so the job's are no guide.
_RUNNER_DRAIN_SECONDS = 86400
_RUNNER_RESOURCES = OwnResources(requests={"cpu": "50m", "memory": "128Mi"}, limits={"cpu": "1", "memory": "2Gi"})


def attempt_pod(owner: Owner, spec: JobSpec, lease: Lease, settings: Settings) -> JsonObject:
    pod, agent = from_template(owner, template_of(spec, lease.stage), lease.stage, lease.id)
    annotations, pod_spec = pod["metadata"]["annotations"], pod["spec"]
    annotations[ROLLOUT_ANNOTATION] = lease.rollout_id
    # The operator enforces the timeout, which the server can extend. This is for when the operator is away.
    pod_spec.setdefault("activeDeadlineSeconds", 2 * lease.timeout_seconds + _BACKSTOP_SECONDS)

    artifacts = _ARTIFACTS if spec.config.artifacts or lease.artifacts else None
    values = attempt_environment(
        lease.model_dump(),
        url=settings.url,
        input_file=_INPUT_FILE,
        result_file=_RESULT_FILE,
        artifacts_dir=artifacts,
        transcript_file=_TRANSCRIPT_FILE if lease.transcript else None,
        inherited=container_variables(agent),
    )
    field = _annotation(_INPUT_ANNOTATION)
    env = [variable for variable in agent.get("env", []) if variable["name"] not in values]
    if values.pop("ROLLYARD_INPUT", None) is not None:
        env.append({"name": "ROLLYARD_INPUT", "valueFrom": field})
    if len(lease.input.encode()) <= _MAX_ANNOTATED_BYTES:
        annotations[_INPUT_ANNOTATION] = lease.input
        append(pod_spec, "volumes", {"name": VOLUME, "downwardAPI": {"items": [{"path": "input.json"} | field]}})
    else:
        append(pod_spec, "volumes", {"name": VOLUME, "emptyDir": {}})
        fetch = helper_container(pod_spec, settings, "rollyard-input", ["fetch", "/input", _INPUT_FILE], lease.token)
        append(pod_spec, "initContainers", fetch)

    agent.pop("args", None)
    agent |= {
        "image": lease.image,
        "command": literal(lease.command),
        "env": env + variables(values),
        "terminationMessagePath": _RESULT_FILE,
        "terminationMessagePolicy": "File",
    }
    append(agent, "volumeMounts", MOUNT | {"readOnly": True})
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
    agent["command"] = literal(["sh", "-c", script, "sh", *lease.command])
    # Shows in the pod's status whether a timeout is the setup's or the agent's.
    probe = {"exec": {"command": ["sh", "-c", f"test -e {done}"]}}
    agent["startupProbe"] = probe | {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 2**31 - 1}
    append(agent, "volumeMounts", add_volume(pod["spec"], _SCRATCH, emptyDir={}))


def _add_transcript(pod_spec: JsonObject, lease: Lease, settings: Settings) -> None:
    folder = add_volume(pod_spec, _TRANSCRIPT, emptyDir={})
    append(pod_spec["containers"][0], "volumeMounts", folder | {"readOnly": True})
    fetch = helper_container(
        pod_spec, settings, "rollyard-transcript", ["fetch", "/transcript", _TRANSCRIPT_FILE], lease.token
    )
    append(pod_spec, "initContainers", fetch | {"volumeMounts": [folder]})


def _add_artifacts(pod_spec: JsonObject, lease: Lease, settings: Settings) -> None:
    agent = pod_spec["containers"][0]
    folder = add_volume(pod_spec, _ARTIFACTS, emptyDir={})
    append(agent, "volumeMounts", folder)
    if not lease.artifacts:
        return
    # The collector must read the agent's files whatever their mode, so it is root where the agent may be.
    user = pod_spec.get("securityContext", {}) | agent.get("securityContext", {})
    if user.get("runAsUser"):
        rights = RESTRICTED | {"runAsUser": user["runAsUser"]}
    elif user.get("runAsNonRoot") or lease.stage == "verifier":
        rights = RESTRICTED
    else:
        as_root = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]}}
        rights = RESTRICTED | as_root
    if lease.stage == "verifier":
        name, kind, program, mounts = "rollyard-artifacts", "initContainers", ["fetch", _ARTIFACTS], [folder]
    else:
        signal = add_volume(
            pod_spec, _SIGNAL, downwardAPI={"items": [{"path": "go"} | _annotation(COLLECT_ANNOTATION)]}
        )
        name, kind, program = COLLECTOR, "containers", ["collect", _ARTIFACTS, f"{_SIGNAL}/go"]
        mounts = [folder | {"readOnly": True}, signal]
    helper = helper_container(pod_spec, settings, name, ["artifacts", *program, *lease.artifacts], lease.token)
    append(pod_spec, kind, helper | {"volumeMounts": mounts, "securityContext": rights})


def warm_pod(owner: Owner, spec: JobSpec, stage: Stage, identity: str, key: str, settings: Settings) -> JsonObject:
    template, program = template_of(spec, stage), spec.program(stage)
    pod, agent = from_template(owner, template, stage, identity)
    pod_spec = pod["spec"]
    pod["metadata"]["labels"][WARM_LABEL] = "true"
    # Copying the workspace and the setup have a timeout of their own.
    is_prepared = spec.config.workspace or (stage == "agent" and spec.config.setup)
    longest = program.timeout_seconds * (2 if is_prepared else 1)
    grace = template.get("spec", {}).get("terminationGracePeriodSeconds", longest + _RELEASE_SECONDS)
    pod_spec["terminationGracePeriodSeconds"] = grace
    # A container's first process ignores SIGTERM until it has a handler, and would then sit out that whole grace.
    pod_spec.setdefault("shareProcessNamespace", not pod_spec.get("hostPID"))
    values = _worker_settings(owner, spec, stage, key, settings) | {
        # Kubernetes refuses a grace that is no number, and says so.
        "ROLLYARD_WORKER_DRAIN_SECONDS": str(max(0, grace - _RELEASE_SECONDS) if isinstance(grace, int) else 0),
        "ROLLYARD_SCRATCH": _SCRATCH,
    }
    # As native sidecars they start before the worker, and are not stopped until it has drained.
    for sidecar in pod_spec["containers"]:
        append(pod_spec, "initContainers", sidecar | {"restartPolicy": "Always"})
    sidecars = [init for init in pod_spec.get("initContainers", []) if init.get("restartPolicy") == "Always"]
    if sidecars and pod_spec["shareProcessNamespace"]:
        values["ROLLYARD_WORKER_SIDECARS"] = str(len(sidecars))
    append(agent, "volumeMounts", add_volume(pod_spec, _SCRATCH, emptyDir={}))
    if spec.isolation_of(stage) == "Session":
        assert program.command
        command, values = program.command, program.env | values
    else:
        command = ["python3", f"{FOLDER}/{_WORKER_FILE}"]
        worker = add_volume(pod_spec, FOLDER, configMap={"name": _worker_name(owner)})
        append(agent, "volumeMounts", worker | {"readOnly": True})
    agent.pop("args", None)
    agent |= {
        "image": (spec.verifier.image if stage == "verifier" and spec.verifier else None) or spec.image,
        "command": literal(command),
    }
    set_variables(agent, values)
    pod_spec["containers"] = [agent]
    return pod


def runner_pod(owner: Owner, spec: JobSpec, stage: Stage, identity: str, key: str, settings: Settings) -> JsonObject:
    """A warm pod for `verifier.sameContainer`. The job's image and template are its sandboxes', so it has neither."""
    pod, _ = from_template(owner, {}, stage, identity)
    pod_spec = pod["spec"]
    pod["metadata"]["labels"][WARM_LABEL] = "true"
    pod_spec["terminationGracePeriodSeconds"] = _RUNNER_DRAIN_SECONDS + _RELEASE_SECONDS
    pod_spec["shareProcessNamespace"] = True
    values = _worker_settings(owner, spec, stage, key, settings)
    values["ROLLYARD_WORKER_DRAIN_SECONDS"] = str(_RUNNER_DRAIN_SECONDS)
    runner = platform_container(pod_spec, settings, AGENT, ["python", "-m", "rollyard.same_container"])
    pod_spec["containers"] = [runner | {"env": variables(values), "resources": _RUNNER_RESOURCES}]
    return pod


def _worker_settings(owner: Owner, spec: JobSpec, stage: Stage, key: str, settings: Settings) -> dict[str, str]:
    values = {
        "ROLLYARD_URL": settings.url,
        "ROLLYARD_JOB_ID": owner.uid,
        "ROLLYARD_WORKER_KEY": key,
        "ROLLYARD_WORKER_SLOTS": str(spec.attempts_per_pod(stage)),
    }
    if (gateway := gateway_of(settings.url)) != settings.url:
        values["ROLLYARD_GATEWAY_URL"] = gateway
    if limit := spec.pool_of(stage).replace_after_attempts:
        values["ROLLYARD_WORKER_MAX_ATTEMPTS"] = str(limit)
    return values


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


def template_of(spec: JobSpec, stage: Stage) -> JsonObject:
    return spec.verifier.pod_template if spec.verifier and stage == "verifier" else spec.pod_template


def fallback_of(spec: JobSpec, stage: Stage) -> Fallback | None:
    """A verifier falls back on the agent's CPU and memory, and in the agent's image on its user."""
    if stage != "verifier" or not spec.verifier:
        return None
    pod_spec = spec.pod_template.get("spec", {})
    agent = agent_of(pod_spec)
    context = pod_spec.get("securityContext", {}) | agent.get("securityContext", {})
    given = agent.get("resources", {})
    resources = {
        kind: {name: amount for name, amount in given.get(kind, {}).items() if name in ("cpu", "memory")}
        for kind in ("requests", "limits")
    }
    return Fallback(context.get("runAsUser") if spec.verifier.image in (None, spec.image) else None, resources)


def _annotation(name: str) -> JsonObject:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{name}']"}}
