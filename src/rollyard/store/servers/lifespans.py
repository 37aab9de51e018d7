"""When a model call may have found no server, and so left no record. Pure. Times are Redis's milliseconds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

TERM_SECONDS = 5
"""A replica that has been silent for this long is taken for dead."""
# The workers of a server that is stopped do not all say so in the same moment.
_STOPPING_MS = 2000

Address = Literal["api", "gateway"]
"""Where a replica takes model calls: beside the API, or at a separate gateway. Neither stands in for the other."""


class Place(NamedTuple):
    """One of the sockets of a server with several workers. A worker's replacement has the same."""

    server: str
    number: int

    def __str__(self) -> str:
        return f"{self.server}/{self.number}"


class Lifespan(NamedTuple):
    """The time in which a replica took connections."""

    replica: str
    joined: int
    last_heard: int
    fate: Literal["serving", "stopped", "died"]
    address: Address = "api"
    place: Place | None = None

    @property
    def end(self) -> float:
        return math.inf if self.fate == "serving" else self.last_heard


class Outage(NamedTuple):
    start: float
    end: float
    total: bool
    """No replica was serving. Otherwise one was away, and calls may still have been routed to it."""


def parse_lifespan(text: str, last_heard: int, alive: set[str]) -> Lifespan:
    """From what `sync_replica.lua` stores."""
    replica, joined, *rest, fate = text.split()
    address: Address = "gateway" if "gateway" in rest else "api"
    place = None
    if len(rest) == 2:
        server, number = rest[1].split("/")
        place = Place(server, int(number))
    if fate == "stopped":
        return Lifespan(replica, int(joined), last_heard, "stopped", address, place)
    return Lifespan(replica, int(joined), last_heard, "serving" if replica in alive else "died", address, place)


def with_gateway_expected(lifespans: list[Lifespan], now: int) -> list[Lifespan]:
    """Adds the two ends between which a separate gateway should have served, so that any time without it is a gap."""
    return [*lifespans, Lifespan("", 0, 0, "stopped", "gateway"), Lifespan("", now, now, "stopped", "gateway")]


def outages(lifespans: Sequence[Lifespan]) -> list[Outage]:
    """Which address an attempt calls is not known, so those of both count."""
    beside_api = [lifespan for lifespan in lifespans if lifespan.address == "api"]
    separate = [lifespan for lifespan in lifespans if lifespan.address == "gateway"]
    found = _outages_at_one_address(beside_api) + _outages_at_one_address(separate)
    workers = defaultdict(list)
    for lifespan in lifespans:
        if lifespan.place:
            workers[lifespan.place.server].append(lifespan)
    for of_one_server in workers.values():
        found += _outages_of_workers(of_one_server)
    return found


def _outages_at_one_address(lifespans: Sequence[Lifespan]) -> list[Outage]:
    """A replica that joins, or one that stops while another serves, makes none."""
    found = []
    served_until = None
    for lifespan in sorted(lifespans, key=lambda lifespan: lifespan.joined):
        if served_until is not None and lifespan.joined > served_until:
            found.append(Outage(served_until, lifespan.joined, total=True))
        served_until = max(served_until or 0, lifespan.end)

    starts = {outage.start for outage in found}
    for lifespan in lifespans:
        if lifespan.fate == "died" and lifespan.last_heard not in starts:
            found.append(Outage(lifespan.last_heard, lifespan.last_heard + TERM_SECONDS * 1000, total=False))
    return found


def _outages_of_workers(workers: Sequence[Lifespan]) -> list[Outage]:
    """While a server runs, connections go on reaching the socket of a worker that has stalled, or drains alone."""
    server_last_heard = max(worker.last_heard for worker in workers)
    server_end = max(worker.end for worker in workers)
    found = []
    replaced_at: dict[Place | None, float] = {}
    for worker in sorted(workers, key=lambda worker: worker.joined, reverse=True):
        replaced = replaced_at.get(worker.place, math.inf)
        if min(replaced, server_last_heard) > worker.end + _STOPPING_MS:
            found.append(Outage(worker.end, min(replaced, server_end), total=False))
        replaced_at[worker.place] = worker.joined
    return found
