"""An SDK's retry joins or replays the call that it repeats, whichever replica took that one."""

import asyncio
from typing import Literal, NamedTuple

from rollyard.schemas.base import JsonObject
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.steps.call import Call
from rollyard.store.store import Store

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25


class Change(NamedTuple):
    action: Literal["claim", "replace", "doubt"]
    call: Call


def match(calls: list[Call], dead: set[str]) -> list[Change]:
    """Which earlier call of the same request a retry repeats, and what to do with it. `dead` holds replicas."""
    unusable = [call for call in calls if call.failed or call.owner in dead]
    usable = [call for call in calls if call not in unusable]

    # Each call whose caller is known to have left is owed one retry, so any of them will do.
    for call in usable:
        if call.caller is None:
            return [Change("claim", call)]

    if unusable:
        latest = max(unusable, key=_last_change)
        changes = []
        if latest.failed:
            # Its caller may have stopped retrying and begun again, in which case this retry is that of a later call.
            changes = [Change("doubt", call) for call in usable if call.started > _last_change(latest)]
        return [*changes, Change("replace", latest)]

    # Each of the rest was sent its reply, or is still waiting for it, and any of them could have lost its connection.
    if len(usable) == 1:
        return [Change("claim", usable[0])]
    return [Change("doubt", call) for call in usable]


def _last_change(call: Call) -> int:
    return call.ended or call.started


async def claim(store: Store, attempt: AttemptId, digest: str, caller: str) -> str | None:
    """The name of the call that is now this retry's, or None if it needs a call of its own."""
    while True:
        calls = await store.calls.of_request(attempt, digest)
        owners = {call.owner for call in calls if call.owner}
        dead = {owner for owner in owners if not await with_retries(store.replicas.is_alive, owner)}
        changes = match(calls, dead)
        made = [await store.calls.change(attempt, call.name, action, call.caller, caller) for action, call in changes]
        if all(made):
            return next((call.name for action, call in changes if action == "claim"), None)


async def outcome(store: Store, attempt: AttemptId, digest: str, name: str) -> JsonObject | None:
    """The claimed call's step once it is stored, or None if its replica died first."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        call = next((call for call in await store.calls.of_request(attempt, digest) if call.name == name), None)
        if call is None:
            return None
        if entry := call.entry:
            return await with_retries(store.calls.stored_step, attempt, entry)
        if not await with_retries(store.replicas.is_listed, call.owner or ""):
            await store.calls.change(attempt, name, "replace", call.caller)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
