"""A job, for a person to read."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rollyard.cli.harbor import Miss, oracle_misses
from rollyard.cli.output import say_json, say_table
from rollyard.client.blocking import RolloutStore
from rollyard.schemas.base import JsonObject
from rollyard.schemas.jobs import Consumer, Job, Usage
from rollyard.schemas.records import Failure
from rollyard.schemas.summary import Summary
from rollyard.sequences.breaks import describe_counts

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


def say_job(
    store: RolloutStore, job: Job, as_json: bool, json_only: JsonObject | None = None, **more: str | None
) -> int:
    """`more` adds rows to the summary, and keys to its JSON. Returns the exit code of a command that waited for it."""
    summary = store.get_summary(job.job_id)
    misses = oracle_misses(store, job) if job.spec.tasks.oracle else None
    if as_json:
        figures = summary.model_dump(mode="json", include={"failures", "pass_at_k"})
        if misses is not None:
            figures["oracle_misses"] = [miss._asdict() for miss in misses]
        say_json(job.model_dump(mode="json") | figures | (json_only or {}) | more)
    else:
        rows = list(_job_rows(job, summary))
        if misses is not None:
            rows += _oracle_rows(job, misses)
        rows += [(key.capitalize(), value) for key, value in more.items() if value]
        say_table(rows)
    return 0 if job.phase == "Complete" and job.counts.succeeded == job.counts.total and not misses else 1


def _job_rows(job: Job, summary: Summary) -> Iterator[tuple[str, str]]:
    counts = job.counts
    yield "Job", job_text(job)
    if job.spec.rescore_of:
        yield "Rescore of", job.spec.rescore_of
    while_open = "still copying episodes" if job.spec.rescore_of else "open for tasks"
    yield "Phase", job.phase if job.closed or job.finished else f"{job.phase}, {while_open}"
    if job.unattended_since:
        yield "Runner", "none: nothing is running it. Repeat the command that started it, with --resume,"
        yield "", f"which continues the newest job named {job.name}"
    if job.message:
        yield "Message", job.message
    states = ", ".join(f"{count:,} {state}" for state in _STATES if (count := getattr(counts, state)))
    yield "Rollouts", f"{counts.total:,}: {states}" if states else "none"
    if job.spec.keep_successes_of:
        yield "Kept", f"{job.kept:,} of them from the earlier job {job.spec.keep_successes_of}"
    yield "Mean reward", f"{reward_text(job.mean_reward)} over {job.rewarded:,} rollouts" if job.rewarded else "none"
    yield from _pass_rows(summary)
    if job.usage.model_calls or job.usage.auxiliary_calls:
        yield "Tokens", _usage_text(job.usage)
    for position, line in enumerate(describe_counts(job.breaks)):
        yield "Breaks" if position == 0 else "", line
    yield "Time", duration_text(((job.finished_at or datetime.now(UTC)) - job.created_at).total_seconds())
    for name, consumer in job.consumers.items():
        yield f"Consumer {name}", _consumer_text(consumer)
    yield from _failure_rows(summary)
    if job.last_error and not summary.failures:
        yield "Last error", f"{job.last_error.kind}: {cut(cause(job.last_error))}"


def _oracle_rows(job: Job, misses: list[Miss]) -> Iterator[tuple[str, str]]:
    ended = job.counts.finished
    yield "Oracle", f"{ended - len(misses):,} of {ended:,} scored 1{'' if job.finished else ' so far'}"
    for miss in misses:
        yield "", f"{miss.task_id} {cut(miss.outcome)} ({miss.rollout_id})"
    if misses:
        yield "", "`rollyard logs ROLLOUT` shows what its solution and its tests printed"


def _pass_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    only_train = list(summary.pass_at_k) == ["train"]
    for position, (split, rates) in enumerate(summary.pass_at_k.items()):
        title = "Solved" if position == 0 else ""
        figures = ", ".join(f"pass@{k} {rate:.3f}" for k, rate in rates.items())
        yield title, figures if only_train else f"{figures} ({split})"


def _usage_text(usage: Usage) -> str:
    tokens = f"{usage.prompt_tokens:,} prompt, {usage.completion_tokens:,} completion"
    untrainable = f" ({usage.untrainable_calls:,} not trainable)" if usage.untrainable_calls else ""
    others = f"; {usage.auxiliary_calls:,} auxiliary calls" if usage.auxiliary_calls else ""
    return f"{tokens}, in {usage.model_calls:,} model calls{untrainable}{others}"


def _consumer_text(consumer: Consumer) -> str:
    parts = [f"{consumer.acknowledged:,} groups acknowledged, {consumer.held:,} held, {consumer.ready:,} ready"]
    parts += [f"{count:,} dropped ({reason})" for reason, count in consumer.dropped.items()]
    parts += [f"{count:,} run again ({reason})" for reason, count in consumer.rerun.items()]
    parts += [f"{count:,} given up ({reason})" for reason, count in consumer.given_up.items()]
    if consumer.skipped:
        parts.append(f"{consumer.skipped:,} reruns skipped")
    parts += [f"{count:,} rollouts left out ({reason})" for reason, count in consumer.left_out.items()]
    text = ", ".join(parts)
    return f"{text}; its cap holds collection back" if consumer.at_cap else text


def _failure_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    for position, failure in enumerate(summary.failures[:_CAUSES_SHOWN]):
        title = "Failures" if position == 0 else ""
        yield title, f"{failure.count:,} x {failure.kind}: {cut(failure.cause)}"
        particulars = "" if failure.message in failure.cause else failure.message
        detail = failure.log_line or particulars
        log = f": {cut(detail)}" if detail else ""
        yield "", f"  such as {failure.example}{log}"
    if rest := summary.failures[_CAUSES_SHOWN:]:
        yield "", f"{sum(failure.count for failure in rest):,} with other causes"


def cut(text: str) -> str:
    return text if len(text) <= _VALUE_CHARS else text[:_VALUE_CHARS] + "..."
