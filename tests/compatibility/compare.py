"""What one tree's description has removed from another's, or narrowed in it."""

from tests.compatibility.compare_python import python_breaks
from tests.compatibility.compare_schemas import Inputs, Outputs, default_breaks


def findings(old, new):
    surfaces = {
        "python": python_breaks,
        "openapi": openapi_breaks,
        "commands": command_breaks,
        "crd": crd_breaks,
        "chart": chart_breaks,
        "metrics": metric_breaks,
    }
    return {f"{name}: {found}" for name, breaks in surfaces.items() for found in breaks(old[name], new[name])}


def openapi_breaks(old, new):
    inputs, outputs = Inputs(old, new), Outputs(old, new)
    for path, operations in old["paths"].items():
        for method, before in operations.items():
            route = f"{method.upper()} {path}"
            after = new["paths"].get(path, {}).get(method)
            if after is None:
                yield f"{route}: removed"
                continue
            if before.get("security") == [] and after.get("security") != []:
                yield f"{route}: now needs a key"
            yield from inputs.breaks(f"{route} request", request_schema(before), request_schema(after))
            yield from outputs.breaks(f"{route} reply", reply_schema(before), reply_schema(after))


def request_schema(operation):
    """One object, with a field for each parameter and each type of body."""
    fields, required = {}, []
    for parameter in operation.get("parameters", []):
        name = f"{parameter['in']}.{parameter['name']}"
        fields[name] = parameter["schema"]
        if parameter.get("required"):
            required.append(name)
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        fields[media_type] = content.get("schema", {})
    if body.get("required"):
        required.append("body")
    return {"type": "object", "properties": fields, "required": required}


def reply_schema(operation):
    """One object, with a field for each status and type of content."""
    fields = {}
    for status, response in operation["responses"].items():
        fields[status] = {}
        for media_type, content in response.get("content", {}).items():
            fields[f"{status}.{media_type}"] = content.get("schema", {})
    return {"type": "object", "properties": fields}


def command_breaks(old, new):
    for name in old:
        if name in new:
            yield from Inputs({}, {}).breaks(name, old[name], new[name])
        else:
            yield f"{name}: removed"


def crd_breaks(old, new):
    old, new = old["spec"], new["spec"]
    for key in ("group", "scope"):
        if old[key] != new[key]:
            yield f"{key}: {old[key]} became {new[key]}"
    for name in resource_names(old) - resource_names(new):
        yield f"the name {name}: removed"
    served = {version["name"]: version for version in new["versions"] if version["served"]}
    for version in old["versions"]:
        if version["name"] in served:
            yield from crd_version_breaks(version, served[version["name"]])
        elif version["served"]:
            yield f"{version['name']}: is no longer served"


def resource_names(spec):
    names = dict(spec["names"])
    return {*names.pop("shortNames", []), *names.pop("categories", []), *names.values()}


def crd_version_breaks(old, new):
    for name in old["subresources"].keys() - new.get("subresources", {}).keys():
        yield f"the subresource {name}: removed"
    columns = [column["name"] for column in new.get("additionalPrinterColumns", [])]
    for column in old["additionalPrinterColumns"]:
        if column["name"] not in columns:
            yield f"the column {column['name']}: removed"
    (old_resource, old_status), (new_resource, new_status) = split_status(old), split_status(new)
    yield from Inputs({}, {}).breaks(old["name"], old_resource, new_resource)
    yield from Outputs({}, {}).breaks(f"{old['name']}.status", old_status, new_status)


def split_status(version):
    """Users write the resource, and read its status."""
    schema = version["schema"]["openAPIV3Schema"]
    fields = dict(schema["properties"])
    status = fields.pop("status", {})
    return schema | {"properties": fields}, status


def chart_breaks(old, new):
    yield from default_breaks("values", old["values"], new["values"])
    yield from Inputs(old["schema"], new["schema"]).breaks("values", old["schema"], new["schema"])


def metric_breaks(old, new):
    for program, metrics in old.items():
        for name, before in metrics.items():
            after = new[program].get(name)
            if after is None:
                yield f"{name}: removed from the {program}"
                continue
            if before["kind"] != after["kind"]:
                yield f"{name}: a {before['kind']} became a {after['kind']}"
            for label in set(before["labels"]) - set(after["labels"]):
                yield f"{name}: the label {label} was removed"
