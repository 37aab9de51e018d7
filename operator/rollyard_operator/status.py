"""Pure: a RolloutJob's next status, and the Events that the change calls for."""

from datetime import datetime
from typing import Literal, NamedTuple

from rollyard.schemas.jobs import Job, Phase
from rollyard.schemas.status import Condition, ConditionType, JobStatus, RolloutCounts
from rollyard_operator.problems import Problem, displayable


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def job_status(old: JobStatus, job: Job, problem: Problem | None, *, loaded: bool, now: datetime) -> JobStatus:
    counts = job.counts
    error = job.last_error
    if job.phase == "Cancelled":
        problem = Problem("Cancelled", job.message or "the job was cancelled on the server")
    elif job.phase == "Failed":
        # A job that could not run keeps the reason that the operator gave.
        if problem is None or problem.message != job.message:
            problem = Problem(job.reason or "JobFailed", job.message or "no rollout succeeded")
    elif job.phase in ("Complete", "Suspended"):
        problem = None
    elif problem is None and job.message:
        problem = Problem("Waiting", job.message)
    observed = {
        "job_id": job.job_id,
        "progress": f"{counts.finished}/{counts.total}",
        "counts": RolloutCounts(**counts.model_dump()),
        "kept": job.kept if job.spec.keep_successes_of else None,
        "mean_reward": None if job.mean_reward is None else float(f"{job.mean_reward:.4g}"),
        "last_error": displayable(f"{error.kind}: {error.message}") if error else None,
        "completion_time": job.finished_at.replace(microsecond=0) if job.finished_at else None,
    }
    return with_phase(old.model_copy(update=observed), job.phase, problem, loaded=loaded, now=now)


def with_phase(old: JobStatus, phase: Phase, problem: Problem | None, *, loaded: bool, now: datetime) -> JobStatus:
    """Also for a job that the server cannot tell us about."""
    now = now.replace(microsecond=0)
    failed = phase in ("Failed", "Cancelled")
    over = failed or phase == "Complete"
    if problem:
        problem = Problem(problem.reason, displayable(problem.message))
    since = {(condition.type, condition.status): condition.last_transition_time for condition in old.conditions or []}

    def condition(kind: ConditionType, holds: bool, cause: Problem | None = None) -> Condition:
        status: Literal["True", "False"] = "True" if holds else "False"
        if holds and cause:
            reason = cause.reason
            message = cause.message
        else:
            reason = kind if holds else f"Not{kind}"
            message = ""
        changed = since.get((kind, status), now)
        return Condition(type=kind, status=status, reason=reason, message=message, last_transition_time=changed)

    return old.model_copy(
        update={
            "phase": phase,
            "reason": problem.reason if problem else None,
            "message": problem.message if problem else None,
            "completion_time": old.completion_time or (now if over else None),
            "conditions": [
                condition("Complete", phase == "Complete"),
                condition("Failed", failed, problem),
                condition("Suspended", phase == "Suspended"),
                condition("Stalled", problem is not None and not over, problem),
                condition("TasksLoaded", loaded),
            ],
        }
    )


def events(old: JobStatus, new: JobStatus) -> list[Event]:
    def became(condition: ConditionType) -> bool:
        return new.holds(condition) and not old.holds(condition)

    found = []
    if new.job_id and not old.job_id:
        found.append(Event("Normal", "Created", f"created job {new.job_id} on the server"))
    if became("TasksLoaded") and new.counts and new.counts.total:
        found.append(Event("Normal", "TasksLoaded", f"added {new.counts.total} rollouts"))
    if became("Suspended"):
        found.append(Event("Normal", "Suspended", "no more attempts will start"))
    if old.holds("Suspended") and new.phase in ("Pending", "Running"):
        found.append(Event("Normal", "Resumed", "attempts can start again"))
    if new.last_error and new.last_error != old.last_error:
        found.append(Event("Warning", "AttemptFailed", new.last_error))
    if new.reason and (new.reason != old.reason or became("Failed")):
        found.append(Event("Warning", new.reason, new.message or ""))
    if became("Complete") and new.counts:
        found.append(Event("Normal", "Complete", f"{new.counts.succeeded} of {new.counts.total} rollouts succeeded"))
    return found
