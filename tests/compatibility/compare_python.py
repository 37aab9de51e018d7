"""Breaks in the Python API. griffe judges names and signatures; it leaves types to us."""

import griffe

from tests.compatibility.compare_schemas import Inputs, Outputs


def python_breaks(old, new):
    for module in old:
        for breakage in griffe.find_breaking_changes(as_module(module, old[module]), as_module(module, new[module])):
            yield explain(breakage)
        yield from type_breaks(module, old[module], new[module])


def as_module(name, members):
    return with_members(griffe.Module(name), members)


def with_members(parent, members):
    for name, member in members.items():
        if member["kind"] == "class":
            child = with_members(griffe.Class(name, bases=member["bases"]), member["members"])
        elif member["kind"] == "function":
            parameters = [
                griffe.Parameter(name, kind=griffe.ParameterKind[parameter["kind"]], default=parameter["default"])
                for name, parameter in member["parameters"].items()
            ]
            child = griffe.Function(name, parameters=griffe.Parameters(*parameters))
        else:
            child = griffe.Attribute(name)
        child.public = True
        parent.set_member(name, child)
    return parent


def explain(breakage):
    """griffe's own explanation starts with a file and a line, which these objects lack."""
    where = breakage.obj.path
    for value in (breakage.old_value, breakage.new_value):
        if isinstance(value, griffe.Parameter):
            where = f"{breakage.obj.path}({value.name})"
    return f"{where}: {breakage.kind.value.lower()}"


def type_breaks(parent, old_members, new_members):
    for name, old in old_members.items():
        where, new = f"{parent}.{name}", new_members.get(name)
        if new is None or new["kind"] != old["kind"]:
            continue
        if old["kind"] == "class":
            yield from class_breaks(where, old, new)
            continue
        if "types" in old and "types" in new and old["types"] != ["None"]:
            for added in uncovered(new["types"], old["types"]):
                yield f"{where}: may now give {added}"
        if old.get("value") != new.get("value"):
            yield f"{where}: the value {old.get('value')} became {new.get('value')}"
        if old["kind"] == "function":
            yield from function_breaks(where, old, new)


def class_breaks(where, old, new):
    yield from type_breaks(where, old["members"], new["members"])
    for name in new["abstract"]:
        if name not in old["abstract"]:
            yield f"{where}.{name}: subclasses must now define it"
    for schema, direction in [("accepts", Inputs), ("holds", Outputs)]:
        if schema in old and schema in new:
            yield from direction(old[schema], new[schema]).breaks(old[schema]["title"], old[schema], new[schema])


def function_breaks(where, old, new):
    if old["async"] != new["async"]:
        yield f"{where}: {'must now be' if new['async'] else 'can no longer be'} awaited"
    for name, parameter in old["parameters"].items():
        if name in new["parameters"]:
            for removed in uncovered(parameter["types"], new["parameters"][name]["types"]):
                yield f"{where}({name}): no longer takes {removed}"


def uncovered(types, by):
    if "Any" in by or "object" in by:
        return []
    return [name for name in types if name not in by]
