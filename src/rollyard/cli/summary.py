"""A job, for a person to read."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rollyard.cli.output import say_json, say_table
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.jobs import Job
from rollyard.schemas.records import Failure
from rollyard.schemas.summary import Summary

_CAUSES_SHOWN = 5
_VALUE_CHARS = 400
_STATES = ("succeeded", "failed", "cancelled", "running", "queued")


def reward_text(reward: float | None) -> str:
    return "-" if reward is None else f"{reward:.4g}"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0):.1f} s"


def job_text(job: Job) -> str:
    where = f" in namespace {job.namespace}" if job.namespace else ""
    return f"{job.name} ({job.job_id}){where}"


def cause(failure: Failure) -> str:
    return failure.message.partition("\n")[0]


def say_job(store: RolloutStore, job: Job, as_json: bool, **more: str | None) -> None:
    """`more` adds rows to the summary, and keys to its JSON."""
    summary = store.get_summary(job.job_id)
    if as_json:
        say_json(
            job.model_dump(mode="json") | summary.model_dump(mode="json", include={"failures", "pass_at_k"}) | more
        )
    else:
        say_table([*_job_rows(job, summary), *((key.capitalize(), value) for key, value in more.items() if value)])


def exit_code(job: Job) -> int:
    return 0 if job.phase == "Complete" and job.counts.succeeded == job.counts.total else 1


def _job_rows(job: Job, summary: Summary) -> Iterator[tuple[str, str]]:
    counts, usage, failures = job.counts, job.usage, summary.failures
    yield "Job", job_text(job)
    yield "Phase", job.phase + ", open for tasks" * (not job.closed and not job.finished)
    if job.message:
        yield "Message", job.message
    states = ", ".join(f"{count:,} {state}" for state in _STATES if (count := getattr(counts, state)))
    yield "Rollouts", f"{counts.total:,}: {states}" if states else "none"
    yield "Mean reward", f"{reward_text(job.mean_reward)} over {job.rewarded:,} rollouts" if job.rewarded else "none"
    for position, (split, chances) in enumerate(summary.pass_at_k.items()):
        figures = ", ".join(f"pass@{k} {chance:.3f}" for k, chance in chances.items())
        yield "Solved" * (not position), figures + f" ({split})" * (list(summary.pass_at_k) != ["train"])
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
        yield "Failures" * (not position), f"{failure.count:,} x {failure.kind}: {cut(failure.cause)}"
        log = f": {cut(failure.log_line)}" * bool(failure.log_line)
        yield "", f"  such as {failure.example}{log}"
    if rest := failures[_CAUSES_SHOWN:]:
        yield "", f"{sum(failure.count for failure in rest):,} with other causes"
    if job.last_error and not failures:
        yield "Last error", f"{job.last_error.kind}: {cut(cause(job.last_error))}"


def cut(text: str) -> str:
    return text if len(text) <= _VALUE_CHARS else text[:_VALUE_CHARS] + "..."
