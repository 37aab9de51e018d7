"""What one server process is for."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from rollyard.store.servers.lifespans import Place

Role = Literal["api", "gateway", "upkeep"]


class Identity(NamedTuple):
    replica_id: str
    roles: Collection[Role]
    separate_gateway: bool
    """Agents are sent to processes that have the gateway and not the API."""
    replaces: str | None
    """A replica that is known to be dead, so that nobody need wait out its term."""
    place: Place | None
    """None if it is its server's only process."""
