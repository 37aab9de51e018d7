"""Pure: a pod that makes a node pull an image, and runs nothing of it."""

from rollyard.schemas.base import JsonObject
from rollyard.schemas.spec import JobSpec
from rollyard_operator.pod_parts import AGENT, HELPER_RESOURCES, QUEUE_LABEL, RESTRICTED, Owner, from_template

PULL_STAGE = "pull"
_DEADLINE_SECONDS = 1800
# What decides where an attempt may run and what it may pull. A service account can hold pull secrets too.
_INHERITED = (
    "imagePullSecrets",
    "nodeName",
    "nodeSelector",
    "runtimeClassName",
    "schedulerName",
    "serviceAccountName",
    "tolerations",
)


def pull_pod(owner: Owner, spec: JobSpec, image: str, node: str | None) -> JsonObject:
    pod, agent = from_template(owner, spec.pod_template, PULL_STAGE, image)
    given = pod["spec"]
    container = {
        "name": AGENT,
        "image": image,
        # No image has this program. By the time that the runtime finds that out, it has pulled the image.
        "command": ["/var/run/rollyard/only-pulling-the-image"],
        "resources": HELPER_RESOURCES,
        "securityContext": RESTRICTED,
    }
    if "imagePullPolicy" in agent:
        container["imagePullPolicy"] = agent["imagePullPolicy"]
    pod["spec"] = {field: given[field] for field in _INHERITED if field in given} | {
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _DEADLINE_SECONDS,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    if isinstance(affinity := given.get("affinity"), dict) and "nodeAffinity" in affinity:
        pod["spec"]["affinity"] = {"nodeAffinity": affinity["nodeAffinity"]}
    if node and QUEUE_LABEL in pod["metadata"]["labels"]:
        # Kueue gives the pod a scheduling gate, which Kubernetes refuses beside a nodeName.
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
    elif node:
        pod["spec"]["nodeName"] = node
    return pod
