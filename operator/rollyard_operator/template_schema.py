"""The schema of a `podTemplate`: the names and types that the installed Kubernetes client knows.

It has no descriptions and requires almost nothing, since a template is only a part of a pod.
"""

import functools
import re

from kubernetes.aio import client

from rollyard.schemas.base import JsonObject

_ANY = {"x-kubernetes-preserve-unknown-fields": True}
_PLAIN_TYPES = {"str": "string", "datetime": "string", "int": "integer", "float": "number", "bool": "boolean"}
# The client has these as text, but a pod also takes numbers, such as `cpu: 0.5`.
_QUANTITY_FIELDS = ("divisor", "limits", "overhead", "requests", "sizeLimit")
_QUANTITY = _ANY | {"pattern": r"^\s*[+-]?[0-9.]+([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?\s*$"}
# The operator finds these by their names.
_NAMED = ("V1Container", "V1EnvVar", "V1Volume", "V1VolumeMount")
# What the client has dropped and a supported Kubernetes still takes: 1.35 the first, and up to 1.30 the second.
_RETIRED = {"V1PodSpec": ("workloadRef",), "V1PodResourceClaim": ("source",)}


def template_schema(description: str, *, keep_unknown: bool = False) -> JsonObject:
    """`keep_unknown` is for a Kubernetes that is newer than the client, whose new fields would pass for typos."""
    text_map = _schema("Dict[str, str]")
    metadata = {
        "labels": text_map | {"description": "Labels for the pods."},
        "annotations": text_map | {"description": "Annotations for the pods."},
    }
    # No pod can be created with ephemeral containers.
    none = {"type": "array", "maxItems": 0, "items": dict(_ANY)}
    spec = {"type": "object", "properties": _model("V1PodSpec")["properties"] | {"ephemeralContainers": none}}
    meaning = (
        "Any fields of a pod's spec: see `kubectl explain pod.spec`. "
        "The container named `agent` is merged into ours, and others are sidecars."
    )
    parts = {
        "metadata": {"type": "object", "description": "The pods' labels and annotations.", "properties": metadata},
        "spec": {"description": meaning} | (_opened(spec) if keep_unknown else spec),
    }
    return {"type": "object", "description": description, "properties": parts}


def _opened(schema: JsonObject) -> JsonObject:
    if "items" in schema:
        return schema | {"items": _opened(schema["items"])}
    if "properties" in schema:
        return schema | _ANY | {"properties": {name: _opened(field) for name, field in schema["properties"].items()}}
    return schema


# One object for each model, which YAML then writes once and refers to.
@functools.cache
def _model(name: str) -> JsonObject:
    model = getattr(client, name)
    types = {model.attribute_map[attribute]: kind for attribute, kind in model.openapi_types.items()}
    fields = {field: _schema(kind, is_quantity=field in _QUANTITY_FIELDS) for field, kind in types.items()}
    fields |= {field: dict(_ANY) for field in _RETIRED.get(name, ())}
    required = {"required": ["name"]} if name in _NAMED else {}
    return {"type": "object", **required, "properties": fields}


def _schema(kind: str, *, is_quantity: bool = False) -> JsonObject:
    if inner := re.fullmatch(r"List\[(.+)\]", kind):
        return {"type": "array", "items": _schema(inner[1])}
    if inner := re.fullmatch(r"Dict\[str, (.+)\]", kind):
        return {"type": "object", "additionalProperties": _schema(inner[1], is_quantity=is_quantity)}
    if is_quantity and kind == "str":
        return dict(_QUANTITY)
    if kind == "object":
        return dict(_ANY)
    return {"type": _PLAIN_TYPES[kind]} if kind in _PLAIN_TYPES else _model(kind)
