"""What alike failures have in common. Pure."""

import re
from typing import NamedTuple

from rollyard.schemas.base import JsonObject

_CAUSE_CHARACTERS = 200
# Python's follows an indented traceback, whatever its name. In other languages only the name tells.
_AFTER_TRACEBACK = re.compile(r"^  File .*\n(?: .*\n){0,20}(?P<line>(?P<name>[A-Za-z_][\w.<>]{0,100})(?::.*)?)$", re.M)
_BY_NAME = re.compile(r"^(?P<line>(?P<name>(?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception))(?::.*)?)$", re.M)
_MEASUREMENT = re.compile(r"(?<=[ (])(?<!status )[0-9]+(\.[0-9]+)?\b")
_OWN_WORDS = (
    (re.compile(r"\bpod \S+-[0-9a-f]{12}\b"), "its pod"),
    (re.compile(r"^(the \w+ raised [\w.]+).*"), r"\1"),
    (re.compile(r" for [0-9.]+ s(?=, which)"), ""),
)


class Cause(NamedTuple):
    text: str
    log_line: str


def cause_of(error: JsonObject) -> Cause:
    """Every Python crash exits with code 1, so the type of the log's last exception tells those apart."""
    text, _, log = error["message"].partition("\n")
    for pattern, replacement in _OWN_WORDS:
        text = pattern.sub(replacement, text)
    if error["kind"] == "model":
        # Waits and counts of tokens differ from task to task.
        return Cause(_MEASUREMENT.sub("N", text)[:_CAUSE_CHARACTERS], text)
    text = text[:_CAUSE_CHARACTERS]
    exceptions = list(_AFTER_TRACEBACK.finditer(log)) or list(_BY_NAME.finditer(log))
    if not exceptions or error["kind"] not in ("agent", "verifier"):
        return Cause(text, log.strip().rpartition("\n")[2])
    line, name = exceptions[-1].group("line", "name")
    if " exited with code " in text:
        text = f"{text} after {name}"
    return Cause(text, line.strip())
