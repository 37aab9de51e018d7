"""A call from ids, on one endpoint, and the ways to stop it."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rollyard.common import jsontext
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, Refused, Served, parse_reply, without_key
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Model

T = TypeVar("T")

GRACE_SECONDS = 0.5
"""How long after an interrupt an engine has to hand over what it has sampled."""
_ABORT_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Call:
    endpoint: Endpoint
    model: Model
    served: Served
    interrupted: asyncio.Event

    async def post(self, route: str, body: JsonObject) -> Any:
        answer = await self.endpoint.post(self.model, self._url(route), jsontext.dumps(body))
        if answer.status != 200:
            raise Refused(answer)
        return parse_reply(answer.content)

    async def post_or_abort(self, route: str, body: JsonObject, abort_route: str, abort_body: JsonObject) -> Any:
        """The reply, which is partial if it was aborted. None if the engine did not act on the abort in time."""

        async def abort() -> None:
            await self.interrupted.wait()
            # Repeated, since an abort can overtake its request.
            while True:
                with suppress(ModelFailure, Refused):
                    await self.post(abort_route, abort_body)
                await asyncio.sleep(_ABORT_PAUSE_SECONDS)

        async def ask() -> Any:
            if (reply := await self.post(route, body)) is None:
                raise ValueError("it is not JSON")
            return reply

        aborting = asyncio.create_task(abort())
        try:
            return await unless_interrupted(ask(), self.interrupted, GRACE_SECONDS)
        finally:
            aborting.cancel()

    async def events(self, route: str, body: JsonObject) -> AsyncGenerator[Any]:
        """A streamed reply. Closing this closes the connection, which engines take as an abort."""
        async with aclosing(self.endpoint.stream(self.model, self._url(route), jsontext.dumps(body))) as stream:
            async for data in stream:
                event = parse_reply(data)
                if error := event.get("error"):
                    code = error.get("code") if isinstance(error, dict) else None
                    status = code if type(code) is int and 400 <= code < 600 else 500
                    raise Refused(Answer(status, without_key(self.model, data)))
                yield event

    def _url(self, route: str) -> str:
        if route.startswith("/v1/"):
            return self.endpoint.url + route.removeprefix("/v1")
        return self.endpoint.url.removesuffix("/v1") + route


async def unless_interrupted(work: Coroutine[Any, Any, T], interrupted: asyncio.Event, grace: float = 0) -> T | None:
    """The result of `work`. If it still runs `grace` seconds after an interrupt, it is cancelled, and gives None."""
    working = asyncio.create_task(work)
    waiting = asyncio.create_task(interrupted.wait())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        await asyncio.wait([working], timeout=grace)
    finally:
        waiting.cancel()
        working.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.result()
