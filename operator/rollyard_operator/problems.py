"""What stands in a job's way."""

import re
from typing import NamedTuple

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_CHARACTERS = 1000


class Problem(NamedTuple):
    reason: str
    """One word, as in a Kubernetes Event."""
    message: str


class CannotRun(Exception):
    """Waiting will not help, so the job fails."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)


def displayable(text: str) -> str:
    """Text for a status or an Event: no terminal codes, and only its two ends if it is long."""
    text = _CONTROL.sub("", text).strip()
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n...\n{text[-half:]}"
