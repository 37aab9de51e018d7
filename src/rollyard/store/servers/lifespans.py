"""When a model call may have found no server, and so left no record. Pure. Times are Redis's milliseconds."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

TERM_SECONDS = 5
"""A replica that has been silent for this long is taken for dead."""


class Lifespan(NamedTuple):
    """The time in which a replica took connections."""

    replica: str
    joined: int
    last_heard: int
    fate: Literal["serving", "stopped", "died"]


class Outage(NamedTuple):
    start: float
    end: float
    total: bool
    """No replica was serving. Otherwise one had died, and calls may still have been routed to it."""


def outages(lifespans: Sequence[Lifespan]) -> list[Outage]:
    """A replica that joins, or one that stops while another serves, makes none."""
    found = []
    served_until = None
    for lifespan in sorted(lifespans, key=lambda lifespan: lifespan.joined):
        if served_until is not None and lifespan.joined > served_until:
            found.append(Outage(served_until, lifespan.joined, total=True))
        end = math.inf if lifespan.fate == "serving" else lifespan.last_heard
        served_until = max(served_until or 0, end)

    starts = {outage.start for outage in found}
    for lifespan in lifespans:
        if lifespan.fate == "died" and lifespan.last_heard not in starts:
            found.append(Outage(lifespan.last_heard, lifespan.last_heard + TERM_SECONDS * 1000, total=False))
    return found
