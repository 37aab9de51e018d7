"""How Google's APIs spell JSON: two names for each field, two alphabets of base64, and schemas of their own."""

import re
from collections.abc import Collection
from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.wire import expect, objects, text_at
from rollyard.schemas.base import JsonObject

_SNAKE = re.compile(r"(?<=[a-z])_([a-z])")
# Google writes 64-bit integers as strings.
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def camel_cased(source: Any, where: str) -> JsonObject:
    """Only its own fields are renamed, since what they hold may be the user's."""
    fields = expect(source, dict, where)
    return {_SNAKE.sub(lambda found: found[1].upper(), name): value for name, value in fields.items()}


def known_fields(source: Any, where: str, known: Collection[str], dropped: Dropped) -> JsonObject:
    """An object that may be absent, in camel case. Its other fields are noted."""
    return dropped.all_but(camel_cased({} if source is None else source, where), where, known)


def repeated(value: Any, where: str) -> list[tuple[str, JsonObject]]:
    """A list of one object may be written as that object."""
    return objects([value] if isinstance(value, dict) else value, where)


def standard_base64(text: str) -> str:
    """The Python SDK writes the URL-safe alphabet, which engines do not read."""
    return text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4)


def json_schema(given: Any, where: str) -> JsonObject:
    """Google's `Schema`, which is a subset of OpenAPI's, as JSON Schema."""
    source = camel_cased(given, where)
    schema: JsonObject = {}
    for name, value in source.items():
        at = f"{where}.{name}"
        if value is None or name in ("nullable", "propertyOrdering"):
            continue
        if name == "type":
            if value != "TYPE_UNSPECIFIED":
                schema[name] = text_at(source, name, where).lower()
        elif name == "properties":
            properties = _named_schemas(value, at)
            order = expect(source.get("propertyOrdering") or [], list, f"{where}.propertyOrdering")
            schema[name] = {key: properties[key] for key in (*order, *properties) if key in properties}
        elif name == "defs":
            schema["$defs"] = _named_schemas(value, at)
        elif name == "ref":
            schema["$ref"] = text_at(source, name, where).replace("#/defs/", "#/$defs/")
        elif name == "anyOf":
            schema[name] = [json_schema(option, place) for place, option in objects(value, at)]
        elif name in ("items", "additionalProperties") and isinstance(value, dict):
            schema[name] = json_schema(value, at)
        elif name in _COUNTS:
            schema[name] = int(value)
        else:
            schema[name] = value
    return {"anyOf": [schema, {"type": "null"}]} if source.get("nullable") else schema


def _named_schemas(given: Any, where: str) -> JsonObject:
    return {name: json_schema(schema, f"{where}.{name}") for name, schema in expect(given, dict, where).items()}
