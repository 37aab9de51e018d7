"""All that is known of an attempt when it ends. Times are milliseconds, by Redis's clock."""

from collections.abc import Sequence
from typing import NamedTuple

from rollyard.schemas.base import Stage
from rollyard.schemas.runner import Report
from rollyard.store.sandboxes.state import SandboxFault
from rollyard.store.servers.lifespans import Lifespan
from rollyard.store.steps.call import Call


class Facts(NamedTuple):
    stage: Stage
    report: Report
    """From its runner: how its program ended, and what became of its pod, its sidecars and its disk."""
    started: int
    reported: int
    posted: bytes | None = None
    """The result that it sent over HTTP."""
    held: int = 0
    """How long its clock was stopped for weight updates or for sandboxes to start."""
    capped: bool = False
    """A cap or a limit refused one of its model calls."""
    over_quota: bool = False
    """Its namespace's quota refused a model call or a post."""
    calls: Sequence[Call] = ()
    has_unrecorded_call: bool = False
    """A replica holds a call of its that is not among `calls`, or not as it now stands."""
    servers: Sequence[Lifespan] = ()
    sandbox_fault: SandboxFault | None = None
    """One of its sandboxes was lost, or did not start while it waited."""
