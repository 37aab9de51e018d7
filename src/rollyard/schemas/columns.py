"""A rollout as one row of an Arrow table. Importing pyarrow is slow, so nothing else in `schemas` imports this.

Free-form JSON is kept as text, so any rollouts fit the one schema and integers of any size survive.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import accumulate

import pyarrow as pa
from pydantic import BaseModel

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import EnvStep, Event, ModelCall, Rollout, was_truncated
from rollyard.schemas.repeats import DELTA_FIELDS

_POLICY_SPAN = pa.struct({"start": pa.int64(), "end": pa.int64(), "version": pa.int64()})
_ROUTED_EXPERTS = pa.struct(
    {"start": pa.int64(), "shape": pa.list_(pa.int64()), "dtype": pa.string(), "data": pa.string()}
)
_STEP = pa.struct(
    {
        "kind": pa.string(),
        "dialect": pa.string(),
        "request": pa.string(),
        "response": pa.string(),
        "dropped_fields": pa.list_(pa.string()),
        "auxiliary": pa.string(),
        "status": pa.int64(),
        "choice": pa.int64(),
        "prompt_token_ids": pa.list_(pa.int64()),
        "image_digests": pa.list_(pa.string()),
        "completion_token_ids": pa.list_(pa.int64()),
        "completion_token_texts": pa.list_(pa.string()),
        "logprobs": pa.list_(pa.float64()),
        "logprobs_kind": pa.string(),
        "routed_experts": _ROUTED_EXPERTS,
        "policy_version": pa.int64(),
        "policy_versions": pa.list_(_POLICY_SPAN),
        "break_cause": pa.string(),
        "trainable": pa.bool_(),
        "untrainable_reason": pa.string(),
        "engine": pa.string(),
        "model": pa.string(),
        "sampling": pa.string(),
        "seconds": pa.float64(),
        "delta": pa.string(),
        "observation": pa.string(),
        "action": pa.string(),
        "reward": pa.float64(),
        "next_observation": pa.string(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
        "info": pa.string(),
        "name": pa.string(),
        "data": pa.string(),
    }
)
"""The fields of every kind of step. Those of the other kinds are null."""

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "job": pa.string(),
        "job_id": pa.string(),
        "namespace": pa.string(),
        "task_id": pa.string(),
        "group_id": pa.string(),
        "sample": pa.int64(),
        "split": pa.string(),
        "state": pa.string(),
        "attempt": pa.int64(),
        "stop_reason": pa.string(),
        "truncated": pa.bool_(),
        "error": pa.struct({"kind": pa.string(), "message": pa.string()}),
        "input": pa.string(),
        "output": pa.string(),
        "verifier_output": pa.string(),
        "reward": pa.float64(),
        "metrics": pa.string(),
        "artifacts": pa.string(),
        "policy_version": pa.int64(),
        "sequence": pa.int64(),
        "finished_at": pa.timestamp("us", "UTC"),
        "excluded": pa.string(),
        "kept_from": pa.string(),
        "steps": pa.list_(_STEP),
    }
)

_JSON_TEXT = frozenset(
    {"input", "output", "verifier_output", "metrics", "artifacts"}
    | {"request", "response", "sampling", "observation", "action", "next_observation", "info", "data"}
)


_NO_STEPS = pa.array([], _STEP)
_TOKENS_AT_ONCE = 10_000


def _defaults(model: type[BaseModel]) -> JsonObject:
    return {name: None if field.is_required() else field.default for name, field in model.model_fields.items()}


_ROLLOUT_FIELDS = _defaults(Rollout)
_STEP_FIELDS = {"model_call": _defaults(ModelCall), "env_step": _defaults(EnvStep), "event": _defaults(Event)}


def to_row(record: JsonObject) -> JsonObject:
    """A record in the API's shape, as a row for `to_batch`. A missing field takes its default.

    `finished_at` may be text or a datetime. `steps` may be an iterator, and may come from `without_repeats`.
    """
    row = _encoded(record, _ROLLOUT_FIELDS)
    arrays = []
    for steps in _few_at_a_time(map(_step_row, row["steps"] or ())):
        if any(step["kind"] == "model_call" and step["truncated"] and not step["auxiliary"] for step in steps):
            row["truncated"] = True
        arrays.append(_step_array(steps))
    row["steps"] = pa.concat_arrays(arrays) if arrays else _NO_STEPS
    if isinstance(row["finished_at"], str):
        row["finished_at"] = datetime.fromisoformat(row["finished_at"])
    return row


def to_batch(rows: list[JsonObject], schema: pa.Schema = SCHEMA) -> pa.RecordBatch:
    batch = pa.RecordBatch.from_pylist([row | {"steps": None} for row in rows], schema)
    arrays = [row["steps"] for row in rows]
    # Joining copies, even a single array.
    joined = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
    steps = pa.ListArray.from_arrays(list(accumulate(map(len, arrays), initial=0)), joined)
    return batch.set_column(schema.get_field_index("steps"), "steps", steps)


def _step_row(step: JsonObject) -> JsonObject:
    row = _encoded(step, _STEP_FIELDS[step["kind"]])
    if step["kind"] == "model_call" and "truncated" not in step:
        row["truncated"] = was_truncated(step["response"], row["choice"])
    if "repeats" in step:
        row["delta"] = jsontext.dumps({name: step[name] for name in (*DELTA_FIELDS, "repeats")}).decode()
        row |= dict.fromkeys(DELTA_FIELDS)
    return row


def _few_at_a_time(steps: Iterable[JsonObject]) -> Iterator[list[JsonObject]]:
    """In Python, token ids take five times the memory that they do in Arrow."""
    few = []
    tokens = 0
    for step in steps:
        few.append(step)
        tokens += len(step.get("prompt_token_ids") or ()) + len(step.get("completion_token_ids") or ())
        if tokens >= _TOKENS_AT_ONCE:
            yield few
            few = []
            tokens = 0
    if few:
        yield few


def _step_array(steps: list[JsonObject]) -> pa.Array:
    """An engine's nonsense, such as an id past 64 bits, is null in the array, and costs nothing else."""
    try:
        return pa.array(steps, _STEP)
    except (pa.ArrowException, OverflowError):
        return pa.array([_fitted(step) for step in steps], _STEP)


def _fitted(step: JsonObject) -> JsonObject:
    fitted = dict(step)
    for name, value in step.items():
        try:
            pa.scalar(value, _STEP.field(name).type)
        except (pa.ArrowException, OverflowError):
            fitted[name] = None
    return fitted


def _encoded(source: JsonObject, defaults: JsonObject) -> JsonObject:
    row = {}
    for name, default in defaults.items():
        value = source.get(name, default)
        row[name] = jsontext.dumps(value).decode() if name in _JSON_TEXT else value
    return row
