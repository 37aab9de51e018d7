"""Callers that each wait for a reply before the next call, and the check that all of it was recorded."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
import orjson

from benchmarks.gateway.contenders import Attempt, Proxy
from benchmarks.gateway.workload import SHAPES, Call
from rollyard.schemas.errors import RollyardError

_TIMEOUT_SECONDS = 300
# As the SDKs do. Otherwise a busy server cannot tell whether a caller was still waiting, and reruns its attempt.
_HEADERS = {"content-type": "application/json", "x-stainless-read-timeout": str(_TIMEOUT_SECONDS)}

_conversations = itertools.count()


@dataclass
class Caller:
    attempt: Attempt
    calls: list[Call]
    seconds: list[float] = field(default_factory=list)
    """How long each answered call took."""
    abandoned_after: float | None = None
    """How long the call that was cut off had waited."""
    replies: list[bytes] | None = None
    """Kept by one caller in each load."""
    starts_after: float = 0

    async def run(self, session: aiohttp.ClientSession) -> None:
        headers = _HEADERS | {"authorization": f"Bearer {self.attempt.key}"}
        if self.starts_after:
            await asyncio.sleep(self.starts_after)
        for call in self.calls:
            body = call.request()
            started = time.monotonic()
            try:
                async with session.post(self.attempt.url, data=body, headers=headers) as response:
                    reply = await response.read()
            except asyncio.CancelledError:
                self.abandoned_after = time.monotonic() - started
                raise
            except (aiohttp.ClientError, TimeoutError) as error:
                raise RollyardError(f"a call to {self.attempt.url} failed: {error!r}") from None
            if response.status != 200:
                raise RollyardError(f"{self.attempt.url} answered {response.status}: {reply[:500]!r}")
            self.seconds.append(time.monotonic() - started)
            if self.replies is not None:
                self.replies.append(reply)


def plan(part: str, attempts: Sequence[Attempt], conversations_each: int) -> list[Caller]:
    callers = []
    for attempt in attempts:
        numbers = itertools.islice(_conversations, conversations_each)
        callers.append(Caller(attempt, [Call(part, n, turn) for n in numbers for turn in range(SHAPES[part].turns)]))
    random.choice(callers).replies = []
    return callers


async def drive(callers: Sequence[Caller], at_once: int, cut_off_seconds: float | None = None) -> None:
    waiting = iter(callers)

    async def take_turns() -> None:
        for caller in waiting:
            await caller.run(session)

    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        tasks = [asyncio.create_task(take_turns()) for _ in range(at_once)]
        try:
            done, _ = await asyncio.wait(tasks, timeout=cut_off_seconds, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def check(proxy: Proxy, callers: Sequence[Caller]) -> None:
    """Every answered call is on record once, trainable, with the model's tokens; one rollout is compared whole."""
    for caller in callers:
        where = f"rollout {caller.attempt.rollout_id}"
        answered = len(caller.seconds)
        records = await proxy.read(caller.attempt)
        # A call that was cut off may or may not have been recorded.
        most = answered if caller.abandoned_after is None else answered + 1
        if not answered <= len(records) <= most:
            raise RollyardError(f"{where} has {len(records)} calls on record, but {answered} were answered")
        for position, (call, record) in enumerate(zip(caller.calls[:answered], records, strict=False)):
            if not record.trainable:
                raise RollyardError(f"call {position} of {where} is not trainable")
            if record.tokens != call.tokens():
                raise RollyardError(f"call {position} of {where} has other token ids or logprobs than the model gave")
            if caller.replies is None:
                continue
            if record.request != proxy.as_recorded(orjson.loads(call.request())):
                raise RollyardError(f"call {position} of {where} has another request than the caller sent")
            if record.response != orjson.loads(caller.replies[position]):
                raise RollyardError(f"call {position} of {where} has another response than the caller received")
