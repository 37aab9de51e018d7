"""Breaks between two JSON Schemas. What a program sends may only widen, and what it reads may only narrow."""

import math
import re

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Whether a change to one of these accepts more or less cannot be worked out, so every change is reported.
OTHER_CONSTRAINTS = (
    *("pattern", "format", "multipleOf", "uniqueItems", "propertyNames", "prefixItems", "contains"),
    *("allOf", "not", "if", "then", "else", "dependencies", "dependentRequired", "x-kubernetes-list-type"),
)
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def alternatives(schema, document):
    """The schema as a list of plain ones, each with one `type`, or "anything", and with no reference at its top."""
    if isinstance(schema, bool):
        return [{"type": "anything"}] if schema else []
    schema = dict(schema)
    if reference := schema.pop("$ref", None):
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        return alternatives(target | schema | {"name": key}, document)
    if members := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        return [plain for member in members for plain in alternatives(schema | member, document)]
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    types = schema.get("type") or sorted({JSON_TYPES[type(value)] for value in schema.get("enum", [])}) or "anything"
    types = [types] if isinstance(types, str) else types
    if schema.get("nullable"):
        types = [*types, "null"]
    return [schema | {"type": name} for name in types]


def covers(wide, narrow):
    return wide["type"] in (narrow["type"], "anything") or (wide["type"], narrow["type"]) == ("number", "integer")


def default_breaks(where, old, new):
    """An object may gain keys, unless it was empty."""
    if old and isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from default_breaks(f"{where}.{key}", old[key], new[key])
            else:
                yield f"{where}.{key}: removed"
    elif old != new:
        yield f"{where}: the default {old!r} became {new!r}"


class Comparison:
    """The walk that both directions share. The documents are what `$ref` points into."""

    def __init__(self, old_document, new_document):
        self.old_document, self.new_document = old_document, new_document
        self.named = {}

    def breaks(self, where, old, new):
        olds, news = alternatives(old, self.old_document), alternatives(new, self.new_document)
        found = list(self.type_breaks(where, olds, news))
        for before in olds:
            candidates = [after for after in news if covers(after, before) or covers(before, after)]
            # The member of a union that differs least is taken for the same one.
            found += min((self.member_breaks(where, before, after) for after in candidates), key=len, default=[])
        return found

    def member_breaks(self, where, old, new):
        if "name" not in old or "properties" not in old:
            return list(self.plain_breaks(where, old, new))
        # A named model is compared once and reported under its name, however many routes use it. It may hold itself.
        pair = old["name"], new.get("name", where)
        if pair not in self.named:
            self.named[pair] = []
            self.named[pair] = list(self.plain_breaks(old["name"], old, new))
        return self.named[pair]

    def plain_breaks(self, where, old, new):
        yield from self.constraint_breaks(where, old, new)
        for name, field in old.get("properties", {}).items():
            if name in new.get("properties", {}):
                yield from self.breaks(f"{where}.{name}", field, new["properties"][name])
            else:
                yield f"{where}.{name}: removed"
        if old["type"] == "array":
            yield from self.breaks(f"{where}[]", old.get("items", {}), new.get("items", {}))
        if old["type"] == "object" and "properties" not in old:
            yield from self.breaks(f"{where}.*", map_values(old), map_values(new))


def map_values(schema):
    if patterns := schema.get("patternProperties"):
        return {"anyOf": list(patterns.values())}
    return schema.get("additionalProperties", {})


class Inputs(Comparison):
    def type_breaks(self, where, olds, news):
        for old in olds:
            if not any(covers(new, old) for new in news):
                yield f"{where}: no longer takes {old['type']}"

    def constraint_breaks(self, where, old, new):
        yield from value_breaks(where, old, new)
        yield from field_breaks(where, old, new)
        old_rules = [rule["rule"] for rule in old.get("x-kubernetes-validations", [])]
        for rule in new.get("x-kubernetes-validations", []):
            if not spares_old_resources(rule["rule"], old_rules, old):
                yield f"{where}: a new or changed rule: {rule.get('message', rule['rule'])}"


class Outputs(Comparison):
    def type_breaks(self, where, olds, news):
        for new in news:
            if not any(covers(old, new) for old in olds):
                yield f"{where}: may now be {new['type']}"

    def constraint_breaks(self, where, old, new):
        for name in old.get("required", []):
            if name in new.get("properties", {}) and name not in new.get("required", []):
                yield f"{where}.{name}: may now be missing"
        if "format" in old and old["format"] != new.get("format"):
            yield f"{where}: is no longer a {old['format']}"


def value_breaks(where, old, new):
    for bound in LOWER_BOUNDS:
        if new.get(bound, -math.inf) > old.get(bound, -math.inf):
            yield f"{where}: {bound} is now {new[bound]:g}"
    for bound in UPPER_BOUNDS:
        if new.get(bound, math.inf) < old.get(bound, math.inf):
            yield f"{where}: {bound} is now {new[bound]:g}"
    for keyword in OTHER_CONSTRAINTS:
        if keyword in new and new[keyword] != old.get(keyword):
            yield f"{where}: {keyword} is now {new[keyword]}"
    if "enum" in new and "enum" not in old:
        yield f"{where}: now takes only {new['enum']}"
    elif "enum" in new:
        yield from (f"{where}: no longer takes {value!r}" for value in old["enum"] if value not in new["enum"])


def field_breaks(where, old, new):
    required = old.get("required", [])
    for name in new.get("required", []):
        if name not in required:
            yield f"{where}.{name}: is now required"
    for name, field in old.get("properties", {}).items():
        if name not in required and name in new.get("properties", {}) and name not in new.get("required", []):
            yield from default_breaks(f"{where}.{name}", field.get("default"), new["properties"][name].get("default"))
    closed = new.get("additionalProperties") is False and old.get("additionalProperties") is not False
    pruned = old.get("x-kubernetes-preserve-unknown-fields") and not new.get("x-kubernetes-preserve-unknown-fields")
    if pruned or (closed and "properties" in old):
        yield f"{where}: no longer takes unknown fields"
    patterns = list(new.get("patternProperties", {}))
    if patterns and patterns != list(old.get("patternProperties", {})):
        yield f"{where}: keys must now match {patterns}"


def spares_old_resources(rule, old_rules, old_schema):
    """Whether a CEL rule is an old one, an old one with another way to pass, or one that only a new field sets off."""
    if any(rule == old or rule.startswith(f"{old} || ") for old in old_rules):
        return True
    guard = re.match(r"!has\(self\.([\w.]+)\) \|\| ", rule)
    immutable = re.fullmatch(
        r"has\(self\.(\w+)\) == has\(oldSelf\.\1\) && \(!has\(self\.\1\) \|\| self\.\1 == oldSelf\.\1\)", rule
    )
    found = guard or immutable
    return found is not None and not has_field(old_schema, found[1])


def has_field(schema, path):
    for name in path.split("."):
        if "properties" not in schema:
            # A map could always hold any key.
            return True
        if name not in schema["properties"]:
            return False
        schema = schema["properties"][name]
    return True
