"""Pure: fitting the resources that Rollyard chose into a namespace's LimitRanges. A user's own are never changed."""

import math
from collections.abc import Iterator
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from rollyard.schemas.base import JsonObject
from rollyard_operator.pod_parts import OwnResources


def fit_resources(pod_spec: JsonObject, ranges: list[JsonObject]) -> None:
    """`ranges` are the entries under `spec.limits` of all the namespace's LimitRanges."""
    for container in [*pod_spec.get("initContainers", []), *pod_spec["containers"]]:
        if isinstance(own := container.get("resources"), OwnResources):
            fitted = OwnResources(requests={}, limits={})
            for resource in own["limits"]:
                request, limit = _fitted(pod_spec, container, resource, ranges)
                fitted["requests"][resource] = _text(resource, request)
                fitted["limits"][resource] = _text(resource, limit)
            container["resources"] = fitted


def _fitted(
    pod_spec: JsonObject, container: JsonObject, resource: str, ranges: list[JsonObject]
) -> tuple[Decimal, Decimal]:
    def bounds(kind: str, bound: str) -> list[Decimal]:
        found = (entry.get(bound, {}).get(resource) for entry in ranges if entry["type"] == kind)
        return [_amount(quantity) for quantity in found if quantity is not None]

    request = _amount(container["resources"]["requests"][resource])
    limit = _amount(container["resources"]["limits"][resource])
    default = max(bounds("Container", "default"), default=Decimal(0))
    others = list(_running_beside(pod_spec, container))
    taken = sum(_amount(other.get("resources", {}).get("limits", {}).get(resource, default)) for other in others)
    # Where the others leave too little for it to work, Kubernetes' refusal is better than a starved container.
    # One that requests nothing is a sandbox's daemon, whose limits are the user's.
    room = [most - taken for most in bounds("Pod", "max") if 0 < request <= most - taken]
    least = bounds("Container", "min")
    if not others and container in pod_spec["containers"]:
        least += bounds("Pod", "min")

    limit = max([min([limit, *bounds("Container", "max"), *room]), *least])
    ratios = bounds("Container", "maxLimitRequestRatio") + bounds("Pod", "maxLimitRequestRatio")
    request = max([request, *least, *(limit / ratio for ratio in ratios)])
    return min(request, limit), limit


def _running_beside(pod_spec: JsonObject, container: JsonObject) -> Iterator[JsonObject]:
    """The containers whose resources add to this one's."""
    yield from (init for init in pod_spec.get("initContainers", []) if init.get("restartPolicy") == "Always")
    if container in pod_spec["containers"]:
        yield from (other for other in pod_spec["containers"] if other is not container)


def _amount(quantity: str | float | Decimal) -> Decimal:
    return Decimal(parse_quantity(str(quantity)))  # type: ignore[no-untyped-call]


def _text(resource: str, amount: Decimal) -> str:
    return f"{math.ceil(amount * 1000)}m" if resource == "cpu" else str(math.ceil(amount))
