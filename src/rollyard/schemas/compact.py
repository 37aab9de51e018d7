"""Records whose steps stay in their stored form: how they travel, and how they become models.

A compact reply is a series of parts, each after its length as 4 little-endian bytes. The first is the route's usual
JSON, with every `steps` empty. Then each record in turn has a JSON part that describes its entries, and those entries.
"""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from io import BytesIO
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter

from rollyard.common import jsontext
from rollyard.common.deltas import CompactSteps, Numbers, PackedStep
from rollyard.schemas.deferred import defer, peek, source_of
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout, Step, any_truncated

MEDIA_TYPE = "application/vnd.rollyard.compact.v1"

_LENGTH = struct.Struct("<I")
_STEP: TypeAdapter[Step] = TypeAdapter(Step)
_LARGE_FIELDS = (
    "request",
    "response",
    "prompt_token_ids",
    "image_digests",
    "completion_token_ids",
    "completion_token_texts",
    "logprobs",
    "routed_experts",
)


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


def attach(record: Rollout | AttemptRecord, steps: CompactSteps) -> None:
    """Gives the record these steps, which are not opened until something looks at them."""
    names = {"steps"}
    if isinstance(record, Rollout) and not record.truncated:
        names.add("truncated")  # Of an attempt that was stored without the flag, only the steps tell.
    defer(record, names, _StoredAttempt(steps))


def opened(steps: CompactSteps) -> list[Step]:
    """The steps as models, whose large fields are not read until something looks at them."""
    models: list[Step] = _StoredAttempt(steps).read("steps")
    return models


def unopened_steps(record: Rollout | AttemptRecord) -> CompactSteps | None:
    """The stored form of the record's steps, as long as nothing has looked at them, and so might have changed them."""
    source = source_of(record, "steps")
    return source.steps if isinstance(source, _StoredAttempt) else None


def packed(call: ModelCall, name: str) -> PackedStep | None:
    """The call's stored form, as long as that is sure to hold the value of the field `name`."""
    source = source_of(call, name)
    return _unpacked(source.steps)[source.position] if isinstance(source, _StoredCall) else None


def numbers_of(call: ModelCall, name: str) -> Numbers | list[Any] | None:
    """One of the call's lists of token ids or logprobs, to measure or slice without expanding it."""
    step = packed(call, name)
    if step and (run := step.runs.get((name,))) and (numbers := run.numbers()):
        return numbers
    values: list[Any] | None = peek(call, name)
    return values


class _StoredAttempt(NamedTuple):
    steps: CompactSteps

    def read(self, name: str) -> Any:
        models = [self._model(position, step) for position, step in enumerate(_unpacked(self.steps))]
        return any_truncated(models) if name == "truncated" else models

    def _model(self, position: int, step: PackedStep) -> Step:
        small = {path: run.value() for path, run in step.runs.items() if path[0] not in _LARGE_FIELDS}
        text = jsontext.dumps(step.filled(small)) if small else step.outline
        # Fields that a newer server has added are ignored.
        model = _STEP.validate_json(text, extra="ignore")
        if isinstance(model, ModelCall):
            large = {name for name in _LARGE_FIELDS if (name,) in step.runs or getattr(model, name)}
            defer(model, large, _StoredCall(self.steps, position))
        return model


class _StoredCall(NamedTuple):
    steps: CompactSteps
    position: int

    def read(self, name: str) -> Any:
        return _field_type(name).validate_python(_unpacked(self.steps)[self.position].field(name))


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
