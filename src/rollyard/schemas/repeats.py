"""Model calls with what they repeat left out, in a form that needs only a JSON parser to restore."""

from itertools import accumulate
from typing import Any

from rollyard.common.deltas import Numbers, PackedStep, Run
from rollyard.schemas.base import JsonObject

DELTA_FIELDS = ("request", "response", "prompt_token_ids")


def repeat_more_than(steps: list[PackedStep], limit_bytes: int) -> bool:
    repeated = (sum(map(len, run.pieces[: run.shared])) for step in steps for run in step.runs.values())
    return any(total > limit_bytes for total in accumulate(repeated))


def without_repeats(step: PackedStep) -> JsonObject:
    """A model call gains `repeats`. Each says that the list or text at `to` lacks the start of the one at `from`."""
    values = {}
    repeats = []
    for path, run in step.runs.items():
        base = run.base
        if base and base.form == run.form and path[0] in DELTA_FIELDS and base.path[0] in DELTA_FIELDS:
            length, values[path] = _split(run)
            repeats.append({"from": [base.step, *base.path], "length": length, "to": path})
        else:
            values[path] = run.value()
    filled = step.filled(values)
    if filled["kind"] == "model_call":
        filled["repeats"] = repeats
    return filled


def _split(run: Run) -> tuple[int, Any]:
    """How many items or characters it shares with its base, and the rest."""
    if run.form == "items":
        return run.shared, run.items(run.shared)
    shared = run.pieces[: run.shared]
    if numbers := run.numbers():
        length = len(Numbers(run.form, shared))
        return length, list(numbers[length:])
    if run.form == "text":
        # The last block may end inside a character, which then belongs to the rest.
        length = len(b"".join(shared).decode(errors="ignore"))
        return length, run.value()[length:]
    return 0, run.value()
