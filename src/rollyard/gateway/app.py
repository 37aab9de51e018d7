"""The gateway's routes: one HTTP request, from its key to its reply."""

import asyncio
import hashlib
import math
import os
import time
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from rollyard.gateway import retries
from rollyard.gateway.http import Reply, error_body, parse_body, read_body, send_reply
from rollyard.gateway.pipeline import Pipeline
from rollyard.gateway.upstream import Upstream
from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.store import credentials
from rollyard.store.credentials import Grant
from rollyard.store.store import Store

# For a caller that does not say how long it will wait.
_USUAL_TIMEOUT_SECONDS = 60
_ORPHAN_CHECK_SECONDS = 1


@dataclass
class _Visit:
    grant: Grant
    request: JsonObject
    digest: str
    caller: str
    call_name: str | None = None
    """The call in the ledger whose reply this caller is waiting for."""


class Gateway:
    paths = frozenset({"/v1/chat/completions"})

    def __init__(self, store: Store, upstream: Upstream) -> None:
        self._store = store
        self._pipeline = Pipeline(store, upstream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._handle(dict(scope["headers"]), receive)
        except RollyardError as error:
            reply = Reply(HTTP_STATUS[error.code], jsontext.dumps(error_body(str(error), error.code)))
        await send_reply(send, reply)

    async def _handle(self, headers: dict[bytes, bytes], receive: Receive) -> Reply:
        key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")[2]
        grant = await credentials.verify(self._store.jobs, key)
        if grant.scope != "model":
            raise RollyardError("model calls need the attempt's OPENAI_API_KEY", ErrorCode.FORBIDDEN)
        body = await read_body(receive)
        if not isinstance(request := parse_body(body), dict):
            raise RollyardError("the body must be a JSON object")
        if request.get("stream") or request.get("n") not in (None, 1):
            raise RollyardError("`stream` and `n` above 1 are not supported")

        visit = _Visit(grant, request, hashlib.blake2b(body, digest_size=8).hexdigest(), os.urandom(6).hex())
        started = time.monotonic()
        work = asyncio.create_task(self._answer(visit, headers.get(b"x-stainless-retry-count", b"0") != b"0"))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                await self._carry_on_alone(visit, work, time.monotonic() - started, _timeout(headers))
            step = await work
        finally:
            work.cancel()
            left.cancel()
        return Reply(step["status"], jsontext.dumps(step["response"]))

    async def _answer(self, visit: _Visit, is_retry: bool) -> JsonObject:
        store, attempt = self._store, visit.grant.attempt
        if is_retry:
            visit.call_name = await retries.claim(store, attempt, visit.digest, visit.caller)
            if visit.call_name and (step := await retries.outcome(store, attempt, visit.digest, visit.call_name)):
                return step
        admission = await store.calls.admit(attempt, visit.digest, visit.caller)
        visit.call_name = admission.name
        return await self._pipeline.run(visit.grant.job, admission, visit.request)

    async def _carry_on_alone(
        self, visit: _Visit, work: asyncio.Task[JsonObject], waited: float, timeout: float
    ) -> None:
        """The caller has gone. Its call runs on for as long as its attempt does, since a retry may come for it."""
        # One that leaves sooner has cancelled the call by choice.
        fault = f"the model gave no reply in {waited:.0f} s, and the agent gave up" if waited > 0.9 * timeout else ""
        while True:
            done, name = work.done(), visit.call_name
            # Repeated, since that also finds out when the attempt is over.
            if name:
                await self._store.calls.change(visit.grant.attempt, name, "leave", visit.caller, fault)
            if done:
                return
            await asyncio.wait([work], timeout=_ORPHAN_CHECK_SECONDS if name else 0.01)


def _timeout(headers: dict[bytes, bytes]) -> float:
    try:
        seconds = float(headers[b"x-stainless-read-timeout"])
    except (KeyError, ValueError):
        return _USUAL_TIMEOUT_SECONDS
    return seconds if math.isfinite(seconds) else _USUAL_TIMEOUT_SECONDS
