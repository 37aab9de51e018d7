"""The trainer's side of a weight update."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rollyard.client.transport import Transport, path
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import UpdateEnd, UpdateHold, UpdateState

_POLL_SECONDS = 10
_ABANDON_SECONDS = 5


@asynccontextmanager
async def updating(transport: Transport, model: str, end: UpdateEnd, timeout: float | None) -> AsyncIterator[None]:
    route = path("registry", model, "updates", uuid.uuid4().hex)

    async def hold(wait: float = 0) -> UpdateState:
        return UpdateState.model_validate_json(await transport.request("PUT", route, UpdateHold(wait_seconds=wait)))

    async def keep_holding(pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            # If the hold lapses, calls flow as untrainable, and the commit still counts.
            with suppress(RollyardError):
                await hold()

    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    try:
        while not (state := await hold(min(_POLL_SECONDS, max(0, deadline - time.monotonic())))).ready:
            if time.monotonic() >= deadline:
                message = f"model {model} still has calls in flight, or another update, after {timeout} s"
                raise RollyardError(message, ErrorCode.TIMEOUT)
        holding = asyncio.create_task(keep_holding(state.renew_seconds))
        try:
            yield
        finally:
            holding.cancel()
    except BaseException:
        # Only to release the calls sooner than the hold's lapse would.
        with suppress(RollyardError, TimeoutError):
            await asyncio.wait_for(transport.request("POST", f"{route}/end", UpdateEnd()), _ABANDON_SECONDS)
        raise
    await transport.request("POST", f"{route}/end", end)
