"""What alike failures have in common. Pure."""

import re
from typing import NamedTuple

from rollyard.schemas.base import JsonObject

_CAUSE_CHARACTERS = 200
_EXCEPTION = re.compile(r"^((?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception))(?::.*)?$", re.MULTILINE)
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
    text = text[:_CAUSE_CHARACTERS]
    exceptions = list(_EXCEPTION.finditer(log)) if error["kind"] in ("agent", "verifier") else []
    if not exceptions:
        return Cause(text, log.strip().rpartition("\n")[2])
    line, name = exceptions[-1].group(0, 1)
    return Cause(f"{text} after {name}" if " exited with code " in text else text, line.strip())
