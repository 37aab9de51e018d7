"""Pure: the parts of a pod that the operator reads. A whole pod holds much more, such as its task's input."""

from collections.abc import Iterable

from rollyard.schemas.base import JsonObject
from rollyard_operator.image_nodes import IMAGE_ANNOTATION
from rollyard_operator.manifests import SETUP_ANNOTATION, SETUP_STEPS_ANNOTATION, WARM_LABEL
from rollyard_operator.pod_parts import (
    JOB_ID_LABEL,
    QUEUE_LABEL,
    RELEASE_LABEL,
    ROLLOUT_ANNOTATION,
    SANDBOX_LABEL,
    STAGE_LABEL,
)

_METADATA = ("name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")
_LABELS = (JOB_ID_LABEL, STAGE_LABEL, WARM_LABEL, RELEASE_LABEL, SANDBOX_LABEL, QUEUE_LABEL)
_ANNOTATIONS = (ROLLOUT_ANNOTATION, IMAGE_ANNOTATION, SETUP_ANNOTATION, SETUP_STEPS_ANNOTATION)
_CONTAINER = ("name", "image", "restartPolicy")
_STATUS = ("phase", "reason", "message", "startTime", "podIP")
_CONTAINER_STATUS = ("name", "state", "lastState", "started")
_CONDITION = ("type", "status", "reason", "message", "lastTransitionTime")
_CONDITIONS = (
    ("PodScheduled", "False"),
    ("Initialized", "True"),
    ("DisruptionTarget", "True"),
    ("TerminationTarget", "True"),
)


def trimmed(pod: JsonObject) -> JsonObject:
    metadata = _only(pod["metadata"], _METADATA)
    metadata["labels"] = _only(pod["metadata"].get("labels", {}), _LABELS)
    metadata["annotations"] = _only(pod["metadata"].get("annotations", {}), _ANNOTATIONS)

    spec = _only(pod["spec"], ["nodeName", "schedulingGates"])
    for kind in ("initContainers", "containers"):
        if kind in pod["spec"]:
            spec[kind] = [_only(container, _CONTAINER) for container in pod["spec"][kind]]

    given = pod.get("status", {})
    status = _only(given, _STATUS)
    for kind in ("initContainerStatuses", "containerStatuses"):
        if kind in given:
            status[kind] = [_only(container, _CONTAINER_STATUS) for container in given[kind]]
    status["conditions"] = [
        _only(condition, _CONDITION)
        for condition in given.get("conditions", [])
        if (condition["type"], condition["status"]) in _CONDITIONS
    ]
    return {"metadata": metadata, "spec": spec, "status": status}


def _only(whole: JsonObject, fields: Iterable[str]) -> JsonObject:
    return {field: whole[field] for field in fields if field in whole}
