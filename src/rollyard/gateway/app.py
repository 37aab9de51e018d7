"""The gateway's routes: one HTTP request, from its key to its reply."""

import asyncio
import hashlib
import math
import os
import time
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from rollyard.common import jsontext
from rollyard.dialects import DIALECTS, Dialect, model_card, model_list
from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway import retries
from rollyard.gateway.http import Reply, parse_body, read_body, send_reply
from rollyard.gateway.pipeline import Ask, Outcome, Pipeline
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.schemas.spec import ModelUse
from rollyard.store.jobs import credentials
from rollyard.store.jobs.credentials import Grant
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.store import Store

# For a caller that does not say how long it will wait.
_USUAL_TIMEOUT_SECONDS = 60
_ORPHAN_CHECK_SECONDS = 1
_DIALECT_AT = {dialect.path: dialect for dialect in DIALECTS.values()}
_MODELS = "/v1/models"
# Below the dialects are routes such as /v1/messages/count_tokens, which are refused by name.
_OTHER_PATHS = (_MODELS, *(f"{path}/" for path in _DIALECT_AT))


@dataclass
class _Visit:
    attempt: AttemptId
    ask: Ask
    digest: str
    caller: str
    call_name: str | None = None
    """The call in the ledger whose reply this caller is waiting for."""


class Gateway:
    def __init__(self, store: Store, upstream: Upstream) -> None:
        self._store = store
        self._pipeline = Pipeline(store, upstream)

    @staticmethod
    def serves(path: str) -> bool:
        return path in _DIALECT_AT or path.startswith(_OTHER_PATHS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        dialect = _DIALECT_AT.get(path) or DIALECTS["messages" if b"anthropic-version" in headers else "chat"]
        try:
            grant, use = await self._identify(headers)
            if scope["method"] == "POST" and path in _DIALECT_AT:
                reply = await self._call(grant.attempt, use, dialect, headers, receive)
            elif scope["method"] == "GET" and path.startswith(_MODELS):
                await with_retries(self._store.reader.live, grant.attempt)
                reply = Reply(200, jsontext.dumps(model_list(use.name) if path == _MODELS else model_card(use.name)))
            else:
                raise RollyardError(f"{scope['method']} {path} is not supported by the gateway", ErrorCode.NOT_FOUND)
        except RollyardError as error:
            status = HTTP_STATUS[error.code]
            reply = Reply(status, jsontext.dumps(dialect.error(status, error.code, str(error))))
        await send_reply(send, reply)

    async def _identify(self, headers: dict[bytes, bytes]) -> tuple[Grant, ModelUse]:
        key = headers.get(b"x-api-key") or headers.get(b"authorization", b"").partition(b" ")[2]
        grant = await credentials.verify(self._store.jobs, key.decode("latin-1"))
        if grant.scope != "model" or not grant.job.spec.model:
            raise RollyardError("model calls need the attempt's OPENAI_API_KEY", ErrorCode.FORBIDDEN)
        return grant, grant.job.spec.model

    async def _call(
        self, attempt: AttemptId, use: ModelUse, dialect: Dialect, headers: dict[bytes, bytes], receive: Receive
    ) -> Reply:
        body = await read_body(receive)
        if not isinstance(request := parse_body(body), dict):
            raise RollyardError("the body must be a JSON object")
        try:
            ask = Ask(use, dialect, request, dialect.to_upstream(request))
        except MISSHAPEN as error:
            raise RollyardError(f"this is not a well-formed request for {dialect.path}: {error!r:.200}") from None

        digest = hashlib.blake2b(body, digest_size=8, person=dialect.name.encode()).hexdigest()
        visit, started = _Visit(attempt, ask, digest, os.urandom(6).hex()), time.monotonic()
        work = asyncio.create_task(self._answer(visit, headers.get(b"x-stainless-retry-count", b"0") != b"0"))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                await self._carry_on_alone(visit, work, time.monotonic() - started, _timeout(headers))
            outcome = await work
        finally:
            work.cancel()
            left.cancel()
        if outcome.status == 200 and request.get("stream"):
            return Reply(200, dialect.to_events(request, outcome.response), b"text/event-stream")
        return Reply(outcome.status, jsontext.dumps(outcome.response), retry_after=outcome.retry_after)

    async def _answer(self, visit: _Visit, is_retry: bool) -> Outcome:
        store, attempt = self._store, visit.attempt
        if is_retry:
            visit.call_name = await retries.claim(store, attempt, visit.digest, visit.caller)
            if visit.call_name and (step := await retries.outcome(store, attempt, visit.digest, visit.call_name)):
                return Outcome(step["status"], step["response"])
        admission = await store.calls.admit(attempt, visit.ask.use, visit.digest, visit.caller)
        visit.call_name = admission.name
        return await self._pipeline.run(visit.ask, admission)

    async def _carry_on_alone(self, visit: _Visit, work: asyncio.Task[Outcome], waited: float, timeout: float) -> None:
        """The caller has gone. Its call runs on for as long as its attempt does, since a retry may come for it."""
        # One that leaves sooner has cancelled the call by choice.
        fault = f"the model gave no reply in {waited:.0f} s, and the agent gave up" if waited > 0.9 * timeout else ""
        while True:
            done, name = work.done(), visit.call_name
            # Repeated, since that also finds out when the attempt is over.
            if name:
                await self._store.calls.change(visit.attempt, name, "leave", visit.caller, fault)
            if done:
                return
            await asyncio.wait([work], timeout=_ORPHAN_CHECK_SECONDS if name else 0.01)


def _timeout(headers: dict[bytes, bytes]) -> float:
    try:
        seconds = float(headers.get(b"x-stainless-read-timeout") or headers[b"x-stainless-timeout"])
    except (KeyError, ValueError):
        return _USUAL_TIMEOUT_SECONDS
    return seconds if math.isfinite(seconds) else _USUAL_TIMEOUT_SECONDS
