"""Pure: filling in what the `restricted` Pod Security level requires and a template has left out."""

from rollyard.schemas.base import JsonObject
from rollyard_operator.manifests import COLLECTOR
from rollyard_operator.pod_parts import AGENT, RESTRICTED


def restrict(pod_spec: JsonObject, user: int | None) -> None:
    """`user` runs the `agent` container if the template names none.

    With neither, the image's own does. An image that was built for root then does not start, which is better than
    running it as a user who cannot read its files, and scoring that.
    """
    defaults = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod_spec["securityContext"] = defaults | pod_spec.get("securityContext", {})
    for container in [*pod_spec.get("initContainers", []), *pod_spec["containers"]]:
        given: JsonObject = RESTRICTED if _is_root_collector(container) else container.get("securityContext", {})
        context = {"allowPrivilegeEscalation": False} | given
        context["capabilities"] = {"drop": ["ALL"]} | given.get("capabilities", {})
        if user and container["name"] == AGENT and "runAsUser" not in pod_spec["securityContext"]:
            context.setdefault("runAsUser", user)
        container["securityContext"] = context


def _is_root_collector(container: JsonObject) -> bool:
    return container["name"] == COLLECTOR and not container["securityContext"]["runAsUser"]
