"""The public Python API as a program meets it: imported, so that lazy names and wrapped methods are the real ones."""

import ast
import inspect
import re
from enum import Enum
from importlib import import_module
from typing import Unpack, get_args, get_origin, get_type_hints

import griffe
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

MODULES = ("rollyard", "rollyard.training", "rollyard.training.trl")
PRIVATE_CONSTRUCTORS = ("RolloutStore", "AsyncRolloutStore", "Attempt")
FIELDS_ONLY = ("JobSpec",)
SPECIAL_METHODS = re.compile(r"__(init|call|len|bool|getitem|contains|await|a?iter|a?next|a?enter|a?exit)__")


class AttributeSchema(GenerateJsonSchema):
    def field_is_required(self, field, total):
        """A model that has been built has every field, with a default or without."""
        return True


def python_api():
    api = {}
    for module in map(import_module, MODULES):
        # `rollyard` can list a name that it then fails to load.
        names = [name for name in module.__all__ if hasattr(module, name)]
        api[module.__name__] = {name: describe(getattr(module, name)) for name in names}
    return api


def describe(value):
    if isinstance(value, Enum):
        return {"kind": "attribute", "value": repr(value.value)}
    if inspect.isclass(value):
        return describe_class(value)
    if inspect.isroutine(value):
        return describe_function(value)
    if isinstance(value, property):
        return {"kind": "attribute", "types": alternatives(inspect.signature(value.fget).return_annotation)}
    return {"kind": "attribute"}


def describe_class(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rollyard")]
    members = {}
    for base in reversed(ours):
        members |= instance_attributes(base)
        if cls.__name__ not in FIELDS_ONLY:
            members |= class_members(cls, base)
    if cls.__name__ in PRIVATE_CONSTRUCTORS:
        members.pop("__init__", None)
    description = {
        "kind": "class",
        "bases": [base.__name__ for base in cls.__mro__ if base not in ours],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "members": members,
    }
    if issubclass(cls, BaseModel):
        description["accepts"] = cls.model_json_schema(by_alias=False)
        description["holds"] = cls.model_json_schema(
            by_alias=False, schema_generator=AttributeSchema, mode="serialization"
        )
    return description


def instance_attributes(cls):
    """Fields, and what `__init__` assigns. Only the source shows them without an instance."""
    members = griffe.visit("source", None, inspect.getsource(cls))[cls.__name__].attributes
    found = {}
    for name, attribute in members.items():
        if name.startswith("_") or name == "model_config" or "property" in attribute.labels:
            continue
        found[name] = {"kind": "attribute"}
        # A model's schemas say more of its types.
        if attribute.annotation and not issubclass(cls, BaseModel):
            found[name]["types"] = alternatives(str(attribute.annotation))
    return found


def class_members(cls, base):
    found = {}
    for name in vars(base):
        if name.startswith("_") and not SPECIAL_METHODS.fullmatch(name):
            continue
        value = getattr(cls, name)
        if inspect.isroutine(value) or isinstance(value, property | Enum):
            found[name] = describe(value)
    return found


def describe_function(function):
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            parameters += unpacked(*get_args(parameter.annotation))
        else:
            parameters.append(parameter)
    return {
        "kind": "function",
        "async": inspect.iscoroutinefunction(function),
        "parameters": {parameter.name: describe_parameter(parameter) for parameter in parameters},
        "types": alternatives(signature.return_annotation),
    }


def unpacked(typed_dict):
    for name, annotation in get_type_hints(typed_dict).items():
        default = inspect.Parameter.empty if name in typed_dict.__required_keys__ else None
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def describe_parameter(parameter):
    default = None if parameter.default is parameter.empty else re.sub(" at 0x[0-9a-f]+", "", repr(parameter.default))
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        default = "()"
    return {"kind": parameter.kind.name.lower(), "default": default, "types": alternatives(parameter.annotation)}


def alternatives(annotation):
    """The members of a union, as text. Modules are left out of the names, so that a class can move."""
    if annotation is inspect.Parameter.empty:
        return ["Any"]
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z_])", "", text).replace("NoneType", "None")
    try:
        return union_members(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return [text]


def union_members(node):
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return union_members(left) + union_members(right)
        case ast.Subscript(ast.Name("Optional"), inner):
            return [*union_members(inner), "None"]
        case ast.Subscript(ast.Name("Union"), ast.Tuple(members)):
            return [name for member in members for name in union_members(member)]
        case ast.Subscript(ast.Name("Literal"), ast.Tuple(values)):
            return [f"Literal[{ast.unparse(value)}]" for value in values]
    return [ast.unparse(node)]
