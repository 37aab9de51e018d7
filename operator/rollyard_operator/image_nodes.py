"""Which nodes hold which images, as far as our own pods have shown. The operator has no right to read nodes."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from rollyard.kube.api import GROUP
from rollyard.schemas.base import JsonObject
from rollyard_operator import verdicts
from rollyard_operator.pod_parts import AGENT, append

IMAGE_ANNOTATION = f"{GROUP}/image"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MAX_IMAGES = 20_000
_NODES_PER_IMAGE = 8
# The scheduler cannot tell when pods without requests have filled a node, so more than this are left to spread.
_PODS_PER_NODE = 16


@dataclass
class _Image:
    nodes: list[str] = field(default_factory=list)
    """The one that was seen last is last."""
    guided_pods: set[str] = field(default_factory=set)
    """Those that were given the preference, and have yet to end."""


def image_of(pod: JsonObject) -> str:
    """As we asked for it, since an admission webhook may have rewritten it to name a mirror."""
    asked: str | None = pod["metadata"].get("annotations", {}).get(IMAGE_ANNOTATION)
    containers = pod.get("spec", {}).get("containers", [])
    return asked or next((container.get("image", "") for container in containers if container["name"] == AGENT), "")


class ImageNodes:
    def __init__(self) -> None:
        self._images: OrderedDict[str, _Image] = OrderedDict()

    def observe(self, pod: JsonObject, *, gone: bool = False) -> None:
        name, node = image_of(pod), pod.get("spec", {}).get("nodeName")
        if node and verdicts.has_image(pod):
            image = self._images.setdefault(name, _Image())
            image.nodes = [*(other for other in image.nodes if other != node), node][-_NODES_PER_IMAGE:]
            self._images.move_to_end(name)
            if len(self._images) > MAX_IMAGES:
                self._images.popitem(last=False)
        if known := self._images.get(name):
            if node in known.nodes and verdicts.failed_pull(pod):
                known.nodes.remove(node)
            if gone or verdicts.is_over(pod):
                known.guided_pods.discard(pod["metadata"]["name"])

    def prefer(self, pod: JsonObject) -> None:
        """Give a manifest a soft affinity for the nodes that hold its `agent` container's image."""
        name, pod_spec = image_of(pod), pod["spec"]
        pod["metadata"].setdefault("annotations", {})[IMAGE_ANNOTATION] = name
        image = self._images.get(name)
        if not image or len(image.guided_pods) >= _PODS_PER_NODE * len(image.nodes):
            return
        # Kubernetes has yet to check the template. It will say what is wrong with an affinity of the wrong shape.
        with suppress(AttributeError, TypeError):
            if not _places_itself(pod_spec):
                _add_preference(pod_spec, image.nodes)
                image.guided_pods.add(pod["metadata"]["name"])


def _add_preference(pod_spec: JsonObject, nodes: list[str]) -> None:
    affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    # A term can name only one node. The least weight leaves the template's own terms to decide.
    for node in nodes:
        preference = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        append(affinity, _PREFERRED, {"weight": 1, "preference": preference})


def _places_itself(pod_spec: JsonObject) -> bool:
    """Whether a preference of ours could cancel one of the template's.

    The scheduler scales each kind of preference to the same range, so weights do not compare across kinds.
    """
    affinity = pod_spec.get("affinity", {})
    return bool(
        any(affinity.get(kind, {}).get(_PREFERRED) for kind in ("podAffinity", "podAntiAffinity"))
        or any(term.get("weight") == 1 for term in affinity.get("nodeAffinity", {}).get(_PREFERRED, []))
        or pod_spec.get("topologySpreadConstraints")
    )


image_nodes = ImageNodes()
"""One for the whole operator, so that a job gains from the pods of earlier ones."""
