"""When a model call may have found no server, and so left no record. Pure. Times are Redis's milliseconds."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

TERM_SECONDS = 5
"""A replica that has been silent for this long is taken for dead."""

Address = Literal["api", "gateway"]
"""Where a replica takes model calls: beside the API, or at a separate gateway. Neither stands in for the other."""


class Lifespan(NamedTuple):
    """The time in which a replica took connections."""

    replica: str
    joined: int
    last_heard: int
    fate: Literal["serving", "stopped", "died"]
    address: Address = "api"


class Outage(NamedTuple):
    start: float
    end: float
    total: bool
    """No replica was serving. Otherwise one had died, and calls may still have been routed to it."""


def parse_lifespan(text: str, last_heard: int, alive: set[str]) -> Lifespan:
    """From what `sync_replica.lua` stores."""
    replica, joined, *rest, fate = text.split()
    address: Address = "gateway" if rest == ["gateway"] else "api"
    if fate == "stopped":
        return Lifespan(replica, int(joined), last_heard, "stopped", address)
    return Lifespan(replica, int(joined), last_heard, "serving" if replica in alive else "died", address)


def with_gateway_expected(lifespans: list[Lifespan], now: int) -> list[Lifespan]:
    """Adds the two ends between which a separate gateway should have served, so that any time without it is a gap."""
    return [*lifespans, Lifespan("", 0, 0, "stopped", "gateway"), Lifespan("", now, now, "stopped", "gateway")]


def outages(lifespans: Sequence[Lifespan]) -> list[Outage]:
    """Which address an attempt calls is not known, so those of both count."""
    beside_api = [lifespan for lifespan in lifespans if lifespan.address == "api"]
    separate = [lifespan for lifespan in lifespans if lifespan.address == "gateway"]
    return _outages_at_one_address(beside_api) + _outages_at_one_address(separate)


def _outages_at_one_address(lifespans: Sequence[Lifespan]) -> list[Outage]:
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
