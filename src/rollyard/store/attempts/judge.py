"""What a runner's report means for its rollout. Pure."""

import re
import signal
from typing import Literal, NamedTuple

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.records import Failure, FailureKind
from rollyard.schemas.results import read_result
from rollyard.schemas.runner import Report
from rollyard.schemas.spec import JobSpec

Outcome = Literal["passed", "failed", "lost", "released"]

LOG_CHARACTERS = 8192
_ERROR_LOG_CHARACTERS = 2000
_SIGNALS = {-member.value: member.name for member in signal.Signals}
# A key that `credentials.issue` made, or the end of one at the point where a log was cut.
_KEY = re.compile(r"ry-[a-z]{1,20}\.[-0-9a-f]{36}(?:\.[0-9a-z]+){0,4}|\A[-.0-9a-z]{0,120}\.[0-9a-f]{32}\b")


class Verdict(NamedTuple):
    outcome: Outcome
    """`failed` spends the stage's maxAttempts, `lost` spends maxLostAttempts, and `released` spends nothing."""
    ending: JsonObject
    reward: float | None = None

    def encoded(self) -> tuple[str, bytes, bytes, str]:
        error = self.ending.get("error")
        reward = "" if self.reward is None else repr(self.reward)
        return self.outcome, jsontext.dumps(self.ending), jsontext.dumps(error) if error else b"", reward


def judge(report: Report, stage: Stage, spec: JobSpec, posted: bytes | None, excuse: Failure | None) -> Verdict:
    """`posted` is the result that the attempt sent over HTTP; `excuse` is a failure that was not its own."""
    redacted = {"log": without_keys(report.log), "message": without_keys(report.message or "")}
    report = report.model_copy(update=redacted)
    details = {"exit_code": report.exit_code, "log": report.log[-LOG_CHARACTERS:], "run_seconds": report.run_seconds}
    ending: JsonObject = {name: value for name, value in details.items() if value not in (None, "")}

    def failure(outcome: Outcome, kind: FailureKind, cause: str) -> Verdict:
        message = f"{cause}\n{report.log[-_ERROR_LOG_CHARACTERS:]}".rstrip()
        return Verdict(outcome, ending | {"error": {"kind": kind, "message": message}})

    if report.ending == "released":
        return Verdict("released", ending)
    if report.ending == "lost":
        return failure("lost", "infrastructure", report.message or "the attempt was lost")
    if excuse:
        # Even after exit code 0: an agent that swallowed the error would be scored for the model server's failure.
        return failure("lost", excuse.kind, excuse.message)

    result, cause, notes = read_result(report.result if report.result and report.result.strip() else posted)
    if result:
        ending["result"] = result.model_dump(exclude_defaults=True)
    if notes:
        ending["notes"] = notes
    # With onFailure: Verify the attempt keeps its error, and its episode, if one began, goes on to be scored.
    ran = report.run_seconds is not None or not report.message
    own_fault: Outcome = "passed" if stage == "agent" and ran and spec.config.on_failure == "Verify" else "failed"
    if report.ending == "timeout":
        ending["stop_reason"] = "timeout"
        cause = f"the {stage} ran past its timeout of {spec.program(stage).timeout_seconds} s"
        return failure(own_fault, "timeout" if stage == "agent" else stage, cause)
    if cause := report.message or _exit_cause(stage, report.exit_code) or cause:
        ending["stop_reason"] = "crashed"
        return failure(own_fault, stage, cause)
    ending["stop_reason"] = "completed"
    return Verdict("passed", ending, result.reward if result else None)


def without_keys(log: str) -> str:
    """A program that prints its environment prints its keys, and more people may read a log than may hold those."""
    return _KEY.sub("[key]", log)


def _exit_cause(stage: Stage, code: int | None) -> str | None:
    if code in _SIGNALS:
        return f"the {stage} was killed by {_SIGNALS[code]}"
    return None if code == 0 else f"the {stage} exited with code {code}"
