"""Has Kubernetes check a pod made from each of a job's templates, before anything of the job is run."""

import re

from rollyard.kube.api import Cluster, KubeError, route
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import ErrorCode
from rollyard.schemas.runner import Lease
from rollyard.schemas.sandboxes import Container, WantedSandbox
from rollyard.schemas.spec import JobSpec
from rollyard_operator.manifests import attempt_pod, template_of, warm_pod
from rollyard_operator.pod_parts import Owner
from rollyard_operator.problems import CannotRun
from rollyard_operator.sandboxes.manifests import sandbox_pod
from rollyard_operator.settings import Settings

_SAMPLE = "dry-run"
_DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}
_BY_A_POLICY = re.compile("admission webhook|ValidatingAdmissionPolicy")
_CONTAINER = re.compile(r"spec\.(containers|initContainers)\[(\d+)\]")


async def check_templates(cluster: Cluster, owner: Owner, spec: JobSpec, settings: Settings) -> None:
    """Raises CannotRun for a template that no pod can be made from."""
    for field, pod in _sample_pods(owner, spec, settings).items():
        try:
            await cluster.request("POST", route("pods", owner.namespace), pod, _DRY_RUN)
        except KubeError as error:
            # A quota or a policy may treat the real pod otherwise, so it is left to judge that one.
            if error.code == ErrorCode.FORBIDDEN or _BY_A_POLICY.search(str(error)):
                continue
            if error.code in (ErrorCode.INVALID, ErrorCode.TOO_LARGE):
                cause = _with_container_names(str(error), pod)
                raise CannotRun("InvalidPod", f"Kubernetes refuses a pod made from {field}: {cause}") from None
            raise


def _sample_pods(owner: Owner, spec: JobSpec, settings: Settings) -> dict[str, JsonObject]:
    pods = {}
    if spec.shares_container:
        if spec.pod_template:
            pods["podTemplate"] = _sandbox(owner, spec.pod_template, settings)
        return pods
    for stage in spec.stages:
        if template_of(spec, stage):
            pods["podTemplate" if stage == "agent" else "verifier.podTemplate"] = _stage(owner, spec, stage, settings)
    if spec.sandboxes and spec.sandboxes.pod_template:
        pods["sandboxes.podTemplate"] = _sandbox(owner, spec.sandboxes.pod_template, settings)
    return pods


def _stage(owner: Owner, spec: JobSpec, stage: Stage, settings: Settings) -> JsonObject:
    if spec.isolation_of(stage) != "Pod":
        return warm_pod(owner, spec, stage, _SAMPLE, _SAMPLE, settings)
    lease = Lease(
        id=_SAMPLE,
        rollout_id=_SAMPLE,
        task_id=_SAMPLE,
        sample=0,
        split="train",
        stage=stage,
        attempt=1,
        image=_SAMPLE,
        command=[_SAMPLE],
        artifacts=spec.config.artifacts,
        env={},
        input="{}",
        timeout_seconds=spec.program(stage).timeout_seconds,
        token=_SAMPLE,
        model=None,
        model_key=None,
    )
    return attempt_pod(owner, spec, lease, settings)


def _sandbox(owner: Owner, template: JsonObject, settings: Settings) -> JsonObject:
    sandbox = WantedSandbox(
        id=_SAMPLE,
        container=Container(image=_SAMPLE),
        secret=_SAMPLE,
        job_id=owner.uid,
        namespace=owner.namespace,
        pod_template=template,
    )
    return sandbox_pod(sandbox, owner, settings)


def _with_container_names(message: str, pod: JsonObject) -> str:
    """A container's position in the pod is not its position in the template."""

    def named(found: re.Match[str]) -> str:
        containers, position = pod["spec"].get(found[1], []), int(found[2])
        # A webhook may have added containers.
        return f"spec.{found[1]}[{containers[position]['name']}]" if position < len(containers) else found[0]

    return _CONTAINER.sub(named, message)
