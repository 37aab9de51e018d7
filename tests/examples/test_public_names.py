"""People copy the examples, so they may use only what later releases keep."""

import ast
import importlib
from pathlib import Path

import pytest

from tests.compatibility.describe_python import MODULES

EXAMPLES = Path(__file__).parents[2] / "examples"


def used_names(source):
    """Each dotted name that the source imports, or reads from a plain name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def is_public(name):
    if name in MODULES:
        return True
    if name.startswith("rollyard.integrations."):
        # Importing these would need their extras.
        return "._" not in name
    module, _, member = name.rpartition(".")
    return module in MODULES and member in importlib.import_module(module).__all__


def private_names(source):
    return [name for name in used_names(source) if name.startswith("rollyard") and not is_public(name)]


@pytest.mark.parametrize(
    "source",
    [
        "from rollyard.devmodel.serving import serve_in_thread",
        "from rollyard import devmodel",
        "import rollyard.devmodel",
        "import rollyard; rollyard.devmodel.stub",
        "from rollyard.training.trl import _sampling",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


def test_no_example_uses_a_private_name():
    found = {str(path.relative_to(EXAMPLES)): private_names(path.read_text()) for path in EXAMPLES.rglob("*.py")}
    assert "trl/train.py" in found
    assert {path: names for path, names in found.items() if names} == {}
