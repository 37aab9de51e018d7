"""Prints what a source tree offers its users, as JSON. It must work on every release and on the working tree."""

import ast
import json
import sys
from pathlib import Path
from typing import get_args, get_origin
from unittest.mock import MagicMock

import typer
import yaml
from pydantic import TypeAdapter

import rollyard
from rollyard.cli.app import app
from rollyard.dialects import DIALECTS
from rollyard.server.app import create_app
from tests.compatibility.describe_python import python_api

METRIC_KINDS = ("Counter", "Gauge", "Histogram", "Summary", "Info")


def openapi():
    document = create_app(MagicMock()).openapi()
    # The gateway answers before FastAPI does, so the document lacks its routes.
    for dialect in DIALECTS.values():
        path = getattr(dialect.path, "pattern", dialect.path)  # Text in the first release.
        document["paths"].setdefault(path, {"post": {"responses": {}}})
    return document


def commands(command, name):
    """Each command as the JSON Schema of an object, which has a field for every argument and spelling of a flag."""
    fields = {flag: {} for flag in command.context_settings.get("help_option_names", [])}
    required = []
    position = 0
    for parameter in command.params:
        if isinstance(parameter, typer.core.TyperArgument):
            position += 1
            spellings = [f"argument {position}"]
        else:
            spellings = parameter.opts + parameter.secondary_opts
        if parameter.required:
            required.append(spellings[0])
        for spelling in spellings:
            fields[spelling] = parameter_schema(parameter)
    found = {name: {"type": "object", "properties": fields, "required": required}}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def parameter_schema(parameter):
    # Typer has already taken None out of this type.
    annotation = parameter.type_descriptor.annotation
    repeats = get_origin(annotation) is list
    schema = TypeAdapter(get_args(annotation)[0] if repeats else annotation).json_schema()
    # On a command line, a path is any text.
    schema.pop("format", None)
    if parameter.min is not None:
        schema["minimum"] = parameter.min
    if parameter.max is not None:
        schema["maximum"] = parameter.max
    if repeats:
        schema = {"anyOf": [schema, {"type": "array"}]}
    return schema | {"default": parameter.default}


def metrics(folder):
    """Read from the source, since some metrics exist only while Redis or a cluster answers."""
    found = {}
    for file in folder.rglob("*.py"):
        source = file.read_text()
        if "prometheus_client" not in source:
            continue
        for call in ast.walk(ast.parse(source)):
            match call:
                case ast.Call(args=[ast.Constant(str(name)), *_]) if name.startswith("rollyard_"):
                    kind = ast.unparse(call.func).rpartition(".")[2].removesuffix("MetricFamily")
                    if kind in METRIC_KINDS:
                        found[name] = {"kind": kind, "labels": metric_labels(call)}
    return found


def metric_labels(call):
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("labels", "labelnames")]
    for argument in named + call.args[2:3]:
        if isinstance(argument, ast.List | ast.Tuple):
            return ast.literal_eval(argument)
    return []


def main(tree):
    assert Path(rollyard.__file__).is_relative_to(tree), f"rollyard was imported from {rollyard.__file__}, not {tree}"
    chart = tree / "charts/rollyard"
    description = {
        "python": python_api(),
        "openapi": openapi(),
        "commands": commands(typer.main.get_command(app), "rollyard"),
        "crd": yaml.safe_load((chart / "crds/rolloutjobs.yaml").read_text()),
        "chart": {
            "values": yaml.safe_load((chart / "values.yaml").read_text()),
            "schema": json.loads((chart / "values.schema.json").read_text()),
        },
        "metrics": {"server": metrics(tree / "src"), "operator": metrics(tree / "operator")},
    }
    json.dump(description, sys.stdout, default=str)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
