"""The one place that decides what an attempt's ending means for its rollout. Pure.

An attempt is scored only if it had a fair run. The table in docs/concepts.md is the specification.
"""

import re
import signal
from typing import Literal, NamedTuple

from rollyard.common import advice
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.records import FailureKind
from rollyard.schemas.results import read_result
from rollyard.schemas.spec import JobSpec
from rollyard.store.attempts.facts import Facts
from rollyard.store.attempts.fairness import hindrance
from rollyard.store.quotas.messages import AT_CEILING
from rollyard.store.sandboxes.state import SandboxFault
from rollyard.store.steps.call import Call

Outcome = Literal["passed", "failed", "lost", "restart", "unrunnable", "released"]

LOG_CHARACTERS = 8192
_ERROR_LOG_CHARACTERS = 2000
_SIGNALS = {-member.value: member.name for member in signal.Signals}
_KILLED = (128 + signal.SIGKILL, -signal.SIGKILL)
# A team's key, a sandbox's or one that `credentials.issue` made, or the end of one at the point where a log was cut.
_KEY = re.compile(
    r"ryk-[0-9a-f]{12}\.[0-9a-f]{32,40}|ry-[a-z]{1,20}\.[-0-9a-f]{32,36}(?:\.[0-9a-z]+){0,4}|"
    r"\A[-.0-9a-z]{0,120}\.[0-9a-f]{32}\b"
)


class Verdict(NamedTuple):
    outcome: Outcome
    """`failed` spends the stage's maxAttempts, `lost` spends maxLostAttempts, and `released` spends nothing.
    `restart` is `lost` and starts again from the agent. `unrunnable` fails the rollout at once."""
    ending: JsonObject
    reward: float | None = None
    fair: bool = False
    """Whatever came of the attempt was its own doing."""
    advice: str = ""


def judge(facts: Facts, spec: JobSpec) -> Verdict:
    report = facts.report
    if report.ending == "released":
        return Verdict("released", _details(facts))
    if fault := facts.sandbox_fault:
        return _failure(facts, _after_sandbox_fault(fault, facts.stage, spec), "infrastructure", fault.cause)
    if report.ending == "lost":
        return _failure(facts, "lost", "infrastructure", report.message or "the attempt was lost")
    if report.ending == "unrunnable":
        return _failure(facts, "unrunnable", "infrastructure", report.message or "its task cannot run")
    if facts.over_quota:
        return _failure(facts, "lost", "infrastructure", AT_CEILING)
    has_model = bool(spec.model_of(facts.stage))
    if unfair := hindrance(facts, _timeout_seconds(facts, spec), has_model=has_model):
        return _failure(facts, "lost", unfair.kind, unfair.cause, unfair.advice)
    if refusal := _fatal_refusal(facts, spec):
        return _failure(facts, "failed", "model", refusal, advice.for_refusal(refusal))
    return _own_ending(facts, spec)


def _timeout_seconds(facts: Facts, spec: JobSpec) -> int:
    return facts.report.timeout_seconds or spec.program(facts.stage).timeout_seconds


def _after_sandbox_fault(fault: SandboxFault, stage: Stage, spec: JobSpec) -> Outcome:
    if fault.refused:
        return "unrunnable"
    return "restart" if stage == "verifier" and spec.shares_container else "lost"


def _fatal_refusal(facts: Facts, spec: JobSpec) -> str | None:
    """Once the policy has answered, its refusal can be of what it brought about, such as a full context."""
    if not facts.calls and not facts.capped:
        return None
    policy = spec.model.name if spec.model else None
    was_answered = any(_was_answered(call) and not call.auxiliary for call in facts.calls)
    for call in sorted(facts.calls, key=lambda call: call.started):
        if not call.failed or call.faulted:
            continue
        refusal = call.problem or "its model call was refused"
        is_another_models = call.auxiliary not in (None, policy)
        if is_another_models or not was_answered or advice.is_wrong_setup(refusal):
            return refusal
    if facts.capped and not was_answered:
        return "the limit on an attempt's steps refused its first model call"
    return None


def _was_answered(call: Call) -> bool:
    return bool(call.entry and (call.policys_mistake or not call.failed))


def _own_ending(facts: Facts, spec: JobSpec) -> Verdict:
    report, stage = facts.report, facts.stage
    result, bad_result, notes = read_result(report.result if report.result and report.result.strip() else facts.posted)
    recorded: JsonObject = {}
    if result:
        recorded["result"] = result.model_dump(exclude_defaults=True)
    if notes:
        recorded["notes"] = notes

    kind: FailureKind = stage
    if report.ending == "timeout":
        kind = "timeout" if stage == "agent" else stage
        cause: str | None = f"the {stage} ran past its timeout of {_timeout_seconds(facts, spec)} s"
        recorded["stop_reason"] = "timeout"
    else:
        cause = report.message or _exit_cause(stage, report.exit_code) or bad_result
        recorded["stop_reason"] = "limit" if facts.capped else "crashed" if cause else "completed"
    if not cause:
        return Verdict("passed", _details(facts) | recorded, result.reward if result else None, fair=True)

    if stage == "agent" and spec.model and all(call.auxiliary for call in facts.calls):
        failure = _failure(facts, "failed", kind, cause, advice.NEVER_BEGAN)
        return failure._replace(ending=failure.ending | recorded)
    # With onFailure: Verify the attempt keeps its error, and its episode goes on to be scored.
    could_not_start = report.run_seconds is None and report.message
    is_verified = stage == "agent" and not could_not_start and spec.config.on_failure == "Verify"
    failure = _failure(facts, "passed" if is_verified else "failed", kind, cause)
    return failure._replace(ending=failure.ending | recorded, fair=True)


def _failure(facts: Facts, outcome: Outcome, kind: FailureKind, cause: str, cure: str = "") -> Verdict:
    ending = _details(facts)
    lines = (without_keys(cause), cure, ending.get("log", "")[-_ERROR_LOG_CHARACTERS:])
    message = "\n".join(line for line in lines if line).rstrip()
    return Verdict(outcome, ending | {"error": {"kind": kind, "message": message}}, advice=cure)


def _details(facts: Facts) -> JsonObject:
    report = facts.report
    log = report.log and without_keys(report.log)[-LOG_CHARACTERS:]
    details = {"exit_code": report.exit_code, "log": log, "run_seconds": report.run_seconds}
    return {name: value for name, value in details.items() if value not in (None, "")}


def without_keys(log: str) -> str:
    """A program that prints its environment prints its keys, and more people may read a log than may hold those."""
    return _KEY.sub("[key]", log)


def _exit_cause(stage: Stage, code: int | None) -> str | None:
    if code == 0:
        return None
    cause = (
        f"the {stage} was killed by {_SIGNALS[code]}" if code in _SIGNALS else f"the {stage} exited with code {code}"
    )
    if code in _KILLED:
        return f"{cause}: it was killed from outside (SIGKILL), most often for using too much memory"
    return cause
