"""The trainer's side of a weight update."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from rollyard.client.deadline import Deadline
from rollyard.client.transport import Transport, path
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import UpdateEnd, UpdateHold, UpdateState

_ABANDON_SECONDS = 5


@asynccontextmanager
async def updating(
    transport: Transport,
    model: str,
    end: UpdateEnd,
    timeout: float | None,
    query: Mapping[str, str | None],
    *,
    interrupt: bool,
) -> AsyncIterator[None]:
    route = path("registry", model, "updates", uuid.uuid4().hex)

    async def hold(wait: float = 0) -> UpdateState:
        asked = UpdateHold(wait_seconds=wait, interrupt=interrupt, **end.model_dump())
        return await transport.fetch(UpdateState, "PUT", route, asked, query)

    async def keep_holding(pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            # If the hold lapses, calls flow as untrainable, and the commit still counts.
            with suppress(RollyardError):
                await hold()

    deadline = Deadline(timeout)
    try:
        while not (state := await hold(deadline.wait_seconds)).ready:
            if deadline.passed:
                raise deadline.error(f"model {model} still has calls in flight, or another update")
        holding = asyncio.create_task(keep_holding(state.renew_seconds))
        try:
            yield
        finally:
            holding.cancel()
    except BaseException:
        # Only to release the calls sooner than the hold's lapse would.
        with suppress(RollyardError, TimeoutError):
            await asyncio.wait_for(transport.request("POST", f"{route}/end", UpdateEnd(), query), _ABANDON_SECONDS)
        raise
    await transport.request("POST", f"{route}/end", end, query)
