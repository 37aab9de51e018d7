"""The checks, for a person or a script to read."""

import textwrap

from rollyard.cli.doctor.checks import Check
from rollyard.cli.output import escaped, say, say_json
from rollyard.schemas.records import AttemptRecord

_COLUMNS = 100
_MARKS = {"ok": "ok", "warn": "WARN", "fail": "FAIL", "skip": "-"}
_INDENT = " " * 18
_MOST_LINES = 3


def say_report(job: str, task_id: str, checks: list[Check], attempts: list[AttemptRecord], as_json: bool) -> int:
    """Returns the exit code."""
    failed = [check.name for check in checks if check.status == "fail"]
    warned = [check.name for check in checks if check.status == "warn"]
    if as_json:
        say_json(
            {
                "job": job,
                "task_id": task_id,
                "fit": not failed,
                "checks": [check._asdict() for check in checks],
                "logs": {attempt.stage: attempt.log for attempt in attempts},
            }
        )
    else:
        for check in checks:
            _say_wrapped(f"{_MARKS[check.status]:<6}{check.name}", check.finding)
            for cure in check.cures:
                _say_wrapped("", f"> {cure}")
        say(_verdict(failed, warned))
    return 1 if failed else 0


def _say_wrapped(title: str, text: str) -> None:
    """What a model or an agent wrote is indented and cut short, so it cannot pass for a check or for the verdict."""
    wrapper = textwrap.TextWrapper(
        _COLUMNS,
        initial_indent=title.ljust(len(_INDENT)),
        subsequent_indent=_INDENT + "  ",
        break_on_hyphens=False,
        max_lines=_MOST_LINES,
        placeholder=" ...",
    )
    say(wrapper.fill(escaped(" ".join(text.split()))))


def _verdict(failed: list[str], warned: list[str]) -> str:
    if failed:
        return f"Not fit to train on: see {', '.join(failed)}."
    if warned:
        return f"Fit to train on, with warnings: see {', '.join(warned)}."
    return "Fit to train on."
