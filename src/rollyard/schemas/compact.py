"""Records whose steps stay in their stored form: how they travel, and how they become models.

A compact reply is a series of parts, each after its length as 4 little-endian bytes. The first is the route's usual
JSON, with every `steps` empty. Then each record in turn has a JSON part that describes its entries, and those entries.
"""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from io import BytesIO
from typing import Any, NamedTuple, Self, get_type_hints

from pydantic import TypeAdapter

from rollyard.common import jsontext
from rollyard.common.deltas import TOKEN_IDS, CompactSteps, PackedStep, TokenIds
from rollyard.schemas.deferred import defer, peek, source_of
from rollyard.schemas.records import ModelCall, Step

MEDIA_TYPE = "application/vnd.rollyard.compact.v1"

_LENGTH = struct.Struct("<I")
_STEP: TypeAdapter[Step] = TypeAdapter(Step)
_CALL_FIELDS = frozenset(ModelCall.model_fields)
# Deferred even when they hold no run, since they can be large without one.
_LARGE_FIELDS = ("request", "response", "routed_experts")


def write_reply(text: bytes, attempts: list[CompactSteps]) -> Iterator[bytes]:
    parts = [text]
    for steps in attempts:
        parts.append(jsontext.dumps({"entries": len(steps.entries), "untrainable": list(steps.untrainable.items())}))
        parts += steps.entries
    for part in parts:
        yield _LENGTH.pack(len(part))
        yield part


def read_reply(content: bytes) -> tuple[bytes, list[CompactSteps]]:
    """What `write_reply` was given."""
    parts = _parts(content)
    text = next(parts)
    attempts = []
    for part in parts:
        described = jsontext.loads(part)
        entries = [next(parts) for _ in range(described["entries"])]
        attempts.append(CompactSteps(entries, dict(described["untrainable"])))
    return text, attempts


def to_models(steps: CompactSteps) -> list[Step]:
    """The steps, with the large fields of each model call deferred."""
    models = []
    for position, (outline, incomplete) in enumerate(steps.outlines()):
        given = {name: value for name, value in outline.items() if value is not None or name not in incomplete}
        # Fields that a newer server has added are ignored.
        step = _STEP.validate_python(given, extra="ignore")
        if isinstance(step, ModelCall):
            large = {name for name in _LARGE_FIELDS if given.get(name)}
            defer(step, (incomplete | large) & _CALL_FIELDS, _StoredCall(steps, position))
        models.append(step)
    return models


def packed(call: ModelCall, name: str) -> PackedStep | None:
    """The call's stored form, as long as that is sure to hold the value of the field `name`."""
    source = source_of(call, name)
    return _unpacked(source.steps)[source.position] if isinstance(source, _StoredCall) else None


def prompt_ids(call: ModelCall) -> TokenIds | list[int] | None:
    """The call's `prompt_token_ids`, to measure or slice without expanding them."""
    step = packed(call, "prompt_token_ids")
    if step and (run := step.runs.get(("prompt_token_ids",))) and run.form == TOKEN_IDS:
        return TokenIds(run.pieces)
    ids: list[int] | None = peek(call, "prompt_token_ids")
    return ids


class _StoredCall(NamedTuple):
    steps: CompactSteps
    position: int

    def read(self, name: str) -> Any:
        return _field_type(name).validate_python(_unpacked(self.steps)[self.position].field(name))

    def __deepcopy__(self, _: object) -> Self:
        return self


# Unpacked, an attempt is several times its stored size, so a batch does not keep all of its own that way.
@lru_cache(maxsize=2)
def _unpacked(steps: CompactSteps) -> list[PackedStep]:
    return list(steps.unpack())


@cache
def _field_type(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(ModelCall)[name])


def _parts(content: bytes) -> Iterator[bytes]:
    stream = BytesIO(content)
    while prefix := stream.read(_LENGTH.size):
        [length] = _LENGTH.unpack(prefix)
        yield stream.read(length)
