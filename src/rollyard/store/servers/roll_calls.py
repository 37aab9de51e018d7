"""Asking every replica what it knows that Redis does not, before attempts are judged."""

import asyncio
from typing import NamedTuple

from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes, wait_and_clear
from rollyard.store.servers.arrivals import Arrivals
from rollyard.store.servers.lifespans import Lifespan, parse_lifespan, with_gateway_expected
from rollyard.store.servers.roles import Identity

_CALL_ROLL = Script("servers/call_roll")
_LATEST = keys.key(keys.REGISTRY_TAG, "roll_call")
# A message can be lost, and the end of a term sends none.
_RECHECK_SECONDS = 0.1


class Roll(NamedTuple):
    """What the replicas know that a call's own note does not say."""

    taken: int
    """When, by Redis's clock."""
    unrecorded: set[str]
    """Attempts with a call that has reached a replica, or been given up on, and that Redis has yet to hear of."""
    lifespans: list[Lifespan]


class RollCalls:
    def __init__(self, link: Link, wakes: Wakes, identity: Identity, arrivals: Arrivals) -> None:
        self._link = link
        self._identity = identity
        self._arrivals = arrivals
        self._answered = wakes.subscribe(keys.REGISTRY_TAG, "roll_answer")
        self._under_way = asyncio.Lock()
        self._next: asyncio.Task[Roll] | None = None
        self._latest_number = b"0"
        self._answer = "0"

    async def answer(self) -> str:
        """This replica's, to the latest roll call."""
        number = await self._link.call("GET", _LATEST) or b"0"
        if number != self._latest_number:
            self._answer = " ".join([number.decode(), *await self._arrivals.unrecorded()])
            self._latest_number = number
        return self._answer

    async def call(self) -> Roll:
        """All who ask during one roll call share the next, so more reports make no more work for the others."""
        self._next = self._next or asyncio.create_task(self._call_in_turn())
        return await asyncio.shield(self._next)

    async def _call_in_turn(self) -> Roll:
        async with self._under_way:
            self._next = None
            return await self._call()

    async def _call(self) -> Roll:
        own_id = self._identity.replica_id
        unrecorded = await self._arrivals.unrecorded()
        number = 0
        while True:
            self._answered.clear()
            now, number, replies, scored = await self._link.run(_CALL_ROLL, keys.REGISTRY_TAG, own_id, number)
            answers = {replica.decode(): answer.decode().split() for replica, answer in replies}
            if all(int(answer[0]) >= number for answer in answers.values()):
                break
            await wait_and_clear(self._answered, _RECHECK_SECONDS)
        for answer in answers.values():
            unrecorded.update(answer[1:])
        alive = {own_id, *answers}
        pairs = zip(scored[::2], scored[1::2], strict=True)
        lifespans = [parse_lifespan(text.decode(), int(score), alive) for text, score in pairs]
        if self._identity.separate_gateway:
            lifespans = with_gateway_expected(lifespans, now)
        return Roll(now, unrecorded, lifespans)
