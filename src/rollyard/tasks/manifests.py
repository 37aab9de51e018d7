"""YAML documents, typed as kubectl types them, except where that would change what somebody wrote."""

import re
import warnings
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from rollyard.schemas.errors import RollyardError
from rollyard.tasks.rows import SourceError
from rollyard.tasks.text import text_pieces

_Keys = tuple[str, ...]
_TAG = "tag:yaml.org,2002:"
_VERBATIM = {("spec", program, part) for program in ("config", "verifier") for part in ("env", "command")}
_INLINE = ("spec", "tasks", "inline")
_MAX_VALUES = 1_000_000
_NOT_TEXT_TO_KUBECTL = re.compile(r"[-+]?0[0-9_]+|yes|no|on|off", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    pass


# PyYAML alone takes 1e-3 for text.
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789")


def read_documents(path: Path) -> list[Any]:
    """The file's documents, less the empty ones."""
    try:
        with path.open("rb") as file:
            text = "".join(text_pieces(file))
        nodes = list(yaml.compose_all(text, _Loader))
        if sum(_count(node, {}) for node in nodes) > _MAX_VALUES:
            raise SourceError(f"it is over the limit of {_MAX_VALUES:,} keys and values, with its aliases written out")
        documents = [_value(node, ()) for node in nodes]
    except OSError as error:
        raise RollyardError(f"cannot read the job file {path}: {error.strerror or error}") from None
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        start = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise RollyardError(f"{path}: {place}not valid YAML: {error.problem}{start}") from None
    except yaml.YAMLError as error:
        raise RollyardError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise RollyardError(f"{path}: an alias holds itself, or the nesting is too deep") from None
    except SourceError as error:
        raise RollyardError(f"{path}: {error}") from None
    return [document for document in documents if document is not None]


def _count(node: yaml.Node, counted: dict[yaml.Node, int]) -> int:
    """Aliases of aliases multiply, so a few lines can stand for more than memory holds."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in counted:
        parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        counted[node] = 1 + sum(_count(part, counted) for part in parts)
    return counted[node]


def _value(node: yaml.Node, keys: _Keys) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, keys)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, (*keys, str(index))) for index, item in enumerate(node.value)]
    return _scalar(node, keys)


def _mapping(node: yaml.MappingNode, keys: _Keys) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be plain text; quote a value that starts with {")
        if key.tag == _TAG + "merge":
            bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for base in bases:
                if not isinstance(base, yaml.MappingNode):
                    raise _fault(key, "<< takes a mapping or a list of mappings")
                merged = _mapping(base, keys) | merged
        elif key.value in own:
            raise _fault(key, f"the key {key.value!r} appears twice")
        else:
            own[key.value] = _value(value, (*keys, key.value))
    return merged | own


def _scalar(node: yaml.Node, keys: _Keys) -> Any:
    kind = node.tag.removeprefix(_TAG)
    text = node.value
    verbatim = len(keys) > 3 and keys[:3] in _VERBATIM
    # kubectl reads neither dates nor base 60, as in 12:30.
    if verbatim or kind in ("str", "timestamp", "value", "merge") or ":" in text:
        return text
    if keys[:3] == _INLINE and _NOT_TEXT_TO_KUBECTL.fullmatch(text):
        line = node.start_mark.line + 1
        warnings.warn(f"line {line} of the job file: quote {text}, or kubectl will not keep it as text", stacklevel=1)
        return text
    try:
        return yaml.constructor.SafeConstructor().construct_object(node, deep=True)
    except (ValueError, KeyError):
        raise _fault(node, f"{text!r:.40} is not a valid {kind}") from None


def _fault(node: yaml.Node, message: str) -> SourceError:
    return SourceError(f"line {node.start_mark.line + 1}: {message}")
