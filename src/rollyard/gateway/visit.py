"""One caller's wait for a model call. The ledger learns that it came, and whether it stayed for the reply."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Receive, Send

from rollyard.common import jsontext
from rollyard.dialects.wire import OVERFLOW_CODE, code_and_message
from rollyard.gateway import retries
from rollyard.gateway.http import EventStream, Reply, send_reply, wait_until_caller_leaves
from rollyard.gateway.outcomes import Ask, Outcome
from rollyard.gateway.pipeline import Pipeline
from rollyard.schemas.errors import HTTP_STATUS, RollyardError
from rollyard.store.redis.keys import AttemptId
from rollyard.store.steps.call import Departure, is_too_late
from rollyard.store.steps.model_calls import Caller
from rollyard.store.store import Store

_ORPHAN_CHECK_SECONDS = 1
_FROZEN_SECONDS = 0.5
_KEEP_ALIVE_SECONDS = 5
_SHORTEST_KEEP_ALIVE_SECONDS = 0.1


def caller_of(headers: dict[bytes, bytes], waiting_since: float) -> Caller:
    """OpenAI's and Anthropic's SDKs say whether a request is a retry, and how long they will wait."""
    is_retry = headers.get(b"x-stainless-retry-count", b"0") != b"0"
    try:
        timeout = float(headers.get(b"x-stainless-read-timeout") or headers[b"x-stainless-timeout"])
    except (KeyError, ValueError):
        timeout = math.nan
    return Caller(os.urandom(6).hex(), is_retry, timeout if 0 < timeout < math.inf else None, waiting_since)


def _keep_alive_seconds(caller: Caller) -> float:
    if caller.timeout is None:
        return _KEEP_ALIVE_SECONDS
    return max(_SHORTEST_KEEP_ALIVE_SECONDS, min(_KEEP_ALIVE_SECONDS, caller.timeout / 3))


class Visit:
    def __init__(self, store: Store, pipeline: Pipeline, attempt: AttemptId, ask: Ask, digest: str, caller: Caller):
        self._store = store
        self._pipeline = pipeline
        self._attempt = attempt
        self._ask = ask
        self._digest = digest
        self._caller = caller
        self._answered_at = math.inf
        self._silent_since = caller.waiting_since
        self._call_name: str | None = None
        """The call in the ledger whose reply this caller is waiting for."""

    async def serve(self, receive: Receive, send: Send, on_recorded: Callable[[], None]) -> None:
        """`on_recorded` is called once the ledger knows of this caller."""
        work = asyncio.create_task(self._answer(on_recorded))
        left = asyncio.create_task(wait_until_caller_leaves(receive))
        stream = EventStream(send)
        try:
            await self._wait(work, left, stream)
            if left.done():
                await self._carry_on_alone(work)
                return
            outcome = self._outcome(work, stream)
            try:
                await self._reply(outcome, send, stream)
            except Exception:
                await self._leave("unserved")
                raise
        finally:
            work.cancel()
            left.cancel()
        if self._may_have_left_unnoticed():
            with self._store.replicas.arrivals.recording(str(self._attempt)), suppress(RollyardError):
                await self._leave("perhaps")

    async def _wait(self, work: asyncio.Task[Outcome], left: asyncio.Task[None], stream: EventStream) -> None:
        """Until either task is done. A streamed call is sent keep-alives meanwhile."""
        ask = self._ask
        pause = _keep_alive_seconds(self._caller) if ask.request.get("stream") else None
        while True:
            done, _ = await asyncio.wait((work, left), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return
            await stream.write(ask.dialect.keep_alive(ask.request))
            self._kept_alive()

    def _kept_alive(self) -> None:
        """The caller's timer starts again, unless it had run out."""
        now, timeout = time.monotonic(), self._caller.timeout
        if timeout is None or not is_too_late(now - self._silent_since, timeout):
            self._silent_since = now

    def _outcome(self, work: asyncio.Task[Outcome], stream: EventStream) -> Outcome:
        try:
            return work.result()
        except RollyardError as error:
            if not stream.has_begun:
                raise
            status = HTTP_STATUS[error.code]
            return Outcome(status, self._ask.dialect.error(status, error.code, str(error)))

    async def _answer(self, on_recorded: Callable[[], None]) -> Outcome:
        outcome = await self._outcome_of_earlier_call(on_recorded) if self._caller.retry else None
        if outcome is None:
            admission, past = await self._pipeline.admit(self._attempt, self._ask, self._digest, self._caller)
            self._call_name = admission.name
            on_recorded()
            outcome = await self._pipeline.run(self._ask, admission, past)
        self._answered_at = time.monotonic()
        return outcome

    async def _outcome_of_earlier_call(self, on_recorded: Callable[[], None]) -> Outcome | None:
        self._call_name = await retries.claim(self._store, self._attempt, self._digest, self._caller.id)
        if not self._call_name:
            return None
        on_recorded()
        step = await retries.outcome(self._store, self._attempt, self._digest, self._call_name)
        if not step:
            return None
        overflow = step["status"] == 400 and code_and_message(step["response"])[0] == OVERFLOW_CODE
        return Outcome(step["status"], step["response"], overflow=overflow)

    async def _reply(self, outcome: Outcome, send: Send, stream: EventStream) -> None:
        request, dialect = self._ask.request, self._ask.dialect
        is_streamed = request.get("stream")
        if outcome.overflow and stream.has_begun and not dialect.streams_overflow and self._call_name:
            await self._store.calls.change(self._attempt, self._call_name, "in_stream", self._caller.id)
        if is_streamed and outcome.status == 200:
            await stream.write(dialect.to_events(request, outcome.response), last=True)
        elif stream.has_begun or (is_streamed and outcome.overflow and dialect.streams_overflow):
            await stream.write(dialect.error_events(request, outcome.status, outcome.response), last=True)
        else:
            await send_reply(send, Reply(outcome.status, jsontext.dumps(outcome.response), outcome.retry_after))

    def _may_have_left_unnoticed(self) -> bool:
        """Once a reply has been sent, a closed connection no longer shows whether it was taken."""
        now, caller = time.monotonic(), self._caller
        if caller.timeout is None:
            return now - self._answered_at > _FROZEN_SECONDS
        return is_too_late(now - self._silent_since, caller.timeout)

    async def _carry_on_alone(self, work: asyncio.Task[Outcome]) -> None:
        """The caller has gone. Its call runs on for as long as its attempt does, since a retry may come for it."""
        how: Departure = "unanswered" if self._call_name else "unserved"
        with self._store.replicas.arrivals.recording(str(self._attempt)):
            while not self._call_name and not work.done():
                await asyncio.wait([work], timeout=0.01)
            await self._leave(how)
        while not work.done():
            await asyncio.wait([work], timeout=_ORPHAN_CHECK_SECONDS)
            # Repeated, since that finds out when the attempt is over, and the call may have become another.
            await self._leave(how)
        work.result()

    async def _leave(self, how: Departure) -> None:
        if self._call_name:
            await self._store.calls.change(self._attempt, self._call_name, "leave", self._caller.id, how)
