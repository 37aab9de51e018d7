"""Jobs and rollouts, for a person to read."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rollyard.cli.output import say, say_json, say_table
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.jobs import Job
from rollyard.schemas.records import AttemptRecord, Failure, ModelCall, Rollout, Step

_CAUSES_SHOWN = 5
_CAUSES_COUNTED = 100
_VALUE_CHARS = 400
_STATES = ("succeeded", "failed", "cancelled", "running", "queued")


def reward_text(reward: float | None) -> str:
    return "-" if reward is None else f"{reward:.4g}"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0):.1f} s"


def cause(failure: Failure) -> str:
    return failure.message.partition("\n")[0]


def say_job(store: RolloutStore, job: Job, as_json: bool, **more: str | None) -> None:
    """`more` adds rows to the summary, and keys to its JSON."""
    failures = _failures(store, job)
    if as_json:
        say_json(job.model_dump(mode="json") | {"failures": failures} | more)
    else:
        say_table([*_job_rows(job, failures), *((key.capitalize(), value) for key, value in more.items() if value)])


def _failures(store: RolloutStore, job: Job) -> list[dict[str, Any]]:
    """Failed rollouts by cause, commonest first, each with one rollout to look at."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for rollout in store.iter_rollouts(job.job_id, steps=False) if job.counts.failed else ():
        if rollout.state == "failed" and rollout.error:
            key = kind, text = rollout.error.kind, cause(rollout.error)
            if key not in found and len(found) >= _CAUSES_COUNTED:
                key = kind, "other causes"
            entry = {"kind": kind, "cause": key[1], "count": 0, "example": rollout.id}
            entry["last_log_line"] = rollout.error.message.removeprefix(text).strip().rpartition("\n")[2]
            found.setdefault(key, entry)["count"] += 1
    return sorted(found.values(), key=lambda entry: -entry["count"])


def _job_rows(job: Job, failures: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    counts, usage = job.counts, job.usage
    yield "Job", f"{job.name} ({job.job_id})"
    yield "Phase", job.phase + ", open for tasks" * (not job.closed and not job.finished)
    if job.message:
        yield "Message", job.message
    states = ", ".join(f"{count:,} {state}" for state in _STATES if (count := getattr(counts, state)))
    yield "Rollouts", f"{counts.total:,}: {states}" if states else "none"
    yield "Mean reward", f"{reward_text(job.mean_reward)} over {job.rewarded:,} rollouts" if job.rewarded else "none"
    if usage.model_calls:
        untrainable = f" ({usage.untrainable_calls:,} not trainable)" * bool(usage.untrainable_calls)
        tokens = f"{usage.prompt_tokens:,} prompt, {usage.completion_tokens:,} completion"
        yield "Tokens", f"{tokens}, in {usage.model_calls:,} model calls{untrainable}"
    yield "Time", duration_text(((job.finished_at or datetime.now(UTC)) - job.created_at).total_seconds())
    for name, consumer in job.consumers.items():
        groups = f"{consumer.acknowledged:,} groups acknowledged, {consumer.held:,} held, {consumer.ready:,} ready"
        parts = [groups, *(f"{count:,} dropped ({reason})" for reason, count in consumer.dropped.items())]
        parts += (f"{count:,} rollouts left out ({reason})" for reason, count in consumer.left_out.items())
        yield f"Consumer {name}", ", ".join(parts) + "; its cap holds collection back" * consumer.at_cap
    for position, failure in enumerate(failures[:_CAUSES_SHOWN]):
        yield "Failures" * (not position), f"{failure['count']:,} x {failure['kind']}: {_cut(failure['cause'])}"
        log = f": {_cut(failure['last_log_line'])}" * bool(failure["last_log_line"])
        yield "", f"  such as {failure['example']}{log}"
    if rest := failures[_CAUSES_SHOWN:]:
        yield "", f"{sum(failure['count'] for failure in rest):,} with other causes"
    if job.last_error and not failures:
        yield "Last error", f"{job.last_error.kind}: {_cut(cause(job.last_error))}"


def say_rollout(rollout: Rollout, attempts: list[AttemptRecord]) -> None:
    rows = [
        ("Rollout", rollout.id),
        ("Job", rollout.job),
        ("Task", f"{rollout.task_id}, sample {rollout.sample}, {rollout.split}"),
        ("State", rollout.state),
        ("Reward", reward_text(rollout.reward)),
        ("Input", _brief(rollout.input)),
        ("Output", _brief(rollout.output)),
    ]
    if rollout.metrics:
        rows.append(("Metrics", _brief(rollout.metrics)))
    for attempt in attempts:
        outcome = cause(attempt.error) if attempt.error else "ended" if attempt.ended_at else "running"
        rows.append((f"{attempt.stage.capitalize()} attempt {attempt.attempt}", _cut(outcome)))
    rows += [(f"Step {number}", _step_text(step)) for number, step in enumerate(rollout.steps, 1)]
    say_table(rows)
    if rollout.error:
        say(f"\nError ({rollout.error.kind}): {rollout.error.message.rstrip()}")


def _step_text(step: Step) -> str:
    if not isinstance(step, ModelCall):
        return f"{step.kind} {_brief(step.model_dump(exclude={'kind'}, exclude_defaults=True))}"
    tokens = f"{len(step.prompt_token_ids or ())} + {len(step.completion_token_ids or ())} tokens"
    match step.response:
        case {"choices": [{"message": {"tool_calls": [_, *_]} as reply}, *_]}:
            said = reply
        case {"choices": [{"message": {"content": reply}}, *_]} | reply:
            said = reply
    return f"model_call, {tokens if step.trainable else f'not trainable ({step.untrainable_reason})'}: {_brief(said)}"


def _brief(value: Any) -> str:
    return _cut(json.dumps(value, ensure_ascii=False))


def _cut(text: str) -> str:
    return text if len(text) <= _VALUE_CHARS else text[:_VALUE_CHARS] + "..."
