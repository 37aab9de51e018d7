"""What is known of one model call of a live attempt. Times are milliseconds, by Redis's clock."""

from dataclasses import dataclass, fields
from typing import Literal, Self

import orjson

_LEAST_MARGIN_SECONDS = 0.5
_MOST_MARGIN_SECONDS = 1

Departure = Literal["unserved", "unanswered", "perhaps"]
"""A caller left before its call had been sent on, or while the model had it, or may have as the reply was sent."""


@dataclass(frozen=True)
class Call:
    """The call's note, which the scripts write. They only record: what it means for the attempt is for the judge."""

    digest: str
    """Of its request. Calls that repeat one another have the same."""
    first_caller: str
    started: int
    """When its latest caller began to wait."""
    ended: int | None = None
    """When that wait ended, with an outcome or by the caller's leaving."""
    caller: str | None = None
    """The request that is waiting for the reply, or was sent it. None once that one has left."""
    left: Departure | None = None
    retry: bool = False
    """Its caller marked it as a retry."""
    timeout: float | None = None
    """The seconds that its caller said that it would wait."""
    auxiliary: str | None = None
    """The auxiliary model that it is for."""
    owner: str | None = None
    """The replica that sends it on, until it has an outcome."""
    replaced: bool = False
    """It failed or its replica died, and a retry has taken its place."""

    entry: int | None = None
    """Where its steps are stored, once it has an outcome."""
    failed: bool = False
    """The outcome is an error."""
    faulted: bool = False
    """The model server was at fault, and not the request."""
    policys_mistake: bool = False
    """The error is about what the policy wrote."""
    overflowed_in_stream: bool = False
    """It overflowed the context after a keep-alive, so its caller got an event where it may expect a 400."""
    problem: str = ""
    """The error or the fault, in words."""
    trainable: int = 0
    """How many of its steps are trainable as stored."""
    doubted: bool = False
    """A retry may have been its own, so its caller may not have received it."""

    @classmethod
    def parse(cls, note: str) -> Self:
        digest, first_caller, text = note.split("|", 2)
        # An attempt can outlive the release that wrote its notes.
        return cls(
            digest, first_caller, **{name: value for name, value in orjson.loads(text).items() if name in _NAMES}
        )

    @property
    def was_taken_over(self) -> bool:
        """By a retry, which shows that its first caller got no reply."""
        return self.caller not in (None, self.first_caller)

    @property
    def name(self) -> str:
        return f"{self.digest}|{self.first_caller}"


_NAMES = {field.name for field in fields(Call)}


def is_too_late(waited_seconds: float, timeout: float) -> bool:
    """A caller that gives up just as its reply is sent looks like one that took it, so a reply needs a margin.

    The margin covers the way here and back, which on a busy machine is no shorter for a caller with a short timeout.
    """
    margin = min(max(timeout / 10, _LEAST_MARGIN_SECONDS), _MOST_MARGIN_SECONDS, timeout / 2)
    return waited_seconds > timeout - margin
