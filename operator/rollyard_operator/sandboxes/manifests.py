"""The pure builder of a sandbox's pod."""

import copy
import hashlib

from rollyard.kube.api import GROUP
from rollyard.schemas.base import JsonObject
from rollyard.schemas.sandboxes import Container, WantedSandbox
from rollyard_operator.pod_parts import (
    JOB_ID_LABEL,
    RELEASE_LABEL,
    ROLLOUT_ANNOTATION,
    SANDBOX_LABEL,
    Owner,
    OwnResources,
    add_volume,
    append,
    from_template,
    literal,
    platform_container,
    set_variables,
)
from rollyard_operator.settings import Settings

SANDBOX_STAGE = "sandbox"
"""A job's runners look only at the pods of their own stages, so they leave these alone."""
ENTRYPOINT = "entrypoint"
# Little used, and below the ports that Linux hands out. The chart's NetworkPolicy has it too.
DAEMON_PORT = 29471

_RUNTIME_IN_PLATFORM_IMAGE = "/opt/rollyard/runtime"
# At the top, since a folder above it could be swapped for another by whoever is root in the sandbox.
_RUNTIME = "/.rollyard"
_SCRATCH = f"{_RUNTIME}-scratch"
_SHARED_WITH_ENTRYPOINT = ("env", "envFrom", "imagePullPolicy", "securityContext", "volumeMounts", "workingDir")


def release_id(settings: Settings) -> str:
    """Marks the pods of this release. The chart works out the same."""
    return hashlib.sha256(settings.role.encode()).hexdigest()[:16]


def sandbox_pod(sandbox: WantedSandbox, owner: Owner | JsonObject, settings: Settings) -> JsonObject:
    """`owner` is its RolloutJob, or else a reference to whatever it is to be removed with."""
    namespace = sandbox.namespace or settings.release_namespace
    job = owner if isinstance(owner, Owner) else Owner("rollyard", namespace, settings.role)
    pod, agent = from_template(job, sandbox.pod_template, SANDBOX_STAGE, sandbox.id)
    metadata, pod_spec = pod["metadata"], pod["spec"]
    metadata["labels"] |= {SANDBOX_LABEL: sandbox.id, RELEASE_LABEL: release_id(settings)}
    if sandbox.rollout_id:
        metadata["annotations"][ROLLOUT_ANNOTATION] = sandbox.rollout_id
    if not isinstance(owner, Owner):
        del metadata["labels"][f"{GROUP}/job"], metadata["labels"][JOB_ID_LABEL]
        metadata["ownerReferences"] = [owner]
    # The daemon must be the first process: then no command can kill it, and it can kill all that it sees.
    pod_spec |= {"shareProcessNamespace": False, "hostPID": False}

    agent |= {"image": sandbox.container.image, "terminationMessagePolicy": "FallbackToLogsOnError"}
    if asked := _resources(sandbox.container):
        resources = agent.setdefault("resources", {})
        resources |= {kind: resources.get(kind, {}) | asked for kind in ("requests", "limits")}
    if sandbox.container.entrypoint:
        append(pod_spec, "containers", _entrypoint(agent, sandbox.container))

    runtime = add_volume(pod_spec, _RUNTIME, emptyDir={})
    copy_runtime = ["cp", "-R", f"{_RUNTIME_IN_PLATFORM_IMAGE}/.", _RUNTIME]
    copier = platform_container(pod_spec, settings, "rollyard-runtime", copy_runtime)
    append(pod_spec, "initContainers", copier | {"volumeMounts": [runtime]})

    agent.pop("args", None)
    agent["command"] = literal(["sh", f"{_RUNTIME}/start"])
    set_variables(agent, {"ROLLYARD_SANDBOX_SECRET": sandbox.secret, "ROLLYARD_SANDBOX_PORT": str(DAEMON_PORT)})
    append(agent, "ports", {"containerPort": DAEMON_PORT})
    append(agent, "volumeMounts", runtime | {"readOnly": True})
    append(agent, "volumeMounts", add_volume(pod_spec, _SCRATCH, emptyDir={}))
    # The kubelet starts containers in order.
    append(pod_spec, "containers", agent)
    return pod


def _resources(container: Container) -> dict[str, str]:
    asked = {}
    if container.cpus:
        asked["cpu"] = f"{max(1, container.cpus * 1000):.0f}m"
    if container.memory_mb:
        asked["memory"] = f"{container.memory_mb}Mi"
    if container.storage_mb:
        asked["ephemeral-storage"] = f"{container.storage_mb}Mi"
    return asked


def _entrypoint(agent: JsonObject, container: Container) -> JsonObject:
    """The image's own command does the work, so it takes over the agent container's requests. Both have the limits."""
    shared = ("image", "resources", "terminationMessagePolicy", *_SHARED_WITH_ENTRYPOINT)
    entrypoint = {"name": ENTRYPOINT} | {field: copy.deepcopy(agent[field]) for field in shared if field in agent}
    set_variables(entrypoint, container.entrypoint_env)
    if resources := agent.get("resources"):
        # Only these can have a request below their limit. A device, such as a GPU, stays with the entrypoint.
        shareable = ("cpu", "memory", "ephemeral-storage")
        limits = {name: limit for name, limit in resources.get("limits", {}).items() if name in shareable}
        agent["resources"] = OwnResources(requests=dict.fromkeys(limits, "0"), limits=limits)
    return entrypoint
