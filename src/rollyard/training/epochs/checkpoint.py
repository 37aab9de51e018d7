"""What a feeder saves, and whether another may resume from it."""

from typing import Literal

from pydantic import ValidationError

from rollyard.schemas.base import Request
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.training.epochs.schedule import Plan, Progress


class Run(Request):
    """What stays the same through every resume."""

    job_id: str
    consumer: str
    dataset_digest: str
    plan: Plan


class Checkpoint(Request):
    format: Literal[1] = 1
    run: Run
    progress: Progress
    consumer_checkpoint: str
    """From `store.checkpoint`."""


def read_checkpoint(text: str, run: Run) -> Checkpoint:
    try:
        checkpoint = Checkpoint.model_validate_json(text)
    except ValidationError as error:
        problem = explain(error.errors())
        raise RollyardError(f"checkpoint must be the text that TaskFeeder.checkpoint() gave: {problem}") from None
    if differences := _differences(checkpoint.run, run):
        advice = "Resume with what the run began with, or begin another run in a new job"
        raise RollyardError(f"the checkpoint was made with {'; '.join(differences)}. {advice}", ErrorCode.CONFLICT)
    return checkpoint


def _differences(saved: Run, given: Run) -> list[str]:
    differences = []
    if saved.job_id != given.job_id:
        differences.append(f"job {saved.job_id}, not {given.job_id}")
    if saved.consumer != given.consumer:
        differences.append(f"consumer {saved.consumer}, not {given.consumer}")
    if saved.dataset_digest != given.dataset_digest:
        differences.append("another data set, or its rows in another order")
    settings = given.plan.model_dump(mode="json")
    for name, value in saved.plan.model_dump(mode="json").items():
        if value != settings[name]:
            differences.append(f"{name}={value}, not {settings[name]}")
    return differences
