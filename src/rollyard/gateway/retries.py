"""An SDK's retry joins or replays the call that it repeats, whichever replica took that one."""

import asyncio
from typing import Literal

from rollyard.schemas.base import JsonObject
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.steps.model_calls import Call
from rollyard.store.store import Store

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25


def match(calls: list[Call], dead: set[str]) -> list[tuple[Literal["claim", "drop", "doubt"], Call]]:
    """Which earlier call of the same request a retry repeats, and what to do with it.

    Calls that are known to have left their caller without a reply are interchangeable, since each is owed one retry.
    Of the others, any could have had its reply lost on the way.
    """
    spent = [call for call in calls if call.failed or call.owner in dead]
    others = [call for call in calls if call not in spent]
    if left := [call for call in others if call.caller is None]:
        return [("claim", left[0])]
    if spent:
        # Its caller may have stopped retrying and begun again, in which case this retry is that of a later call.
        last = min(spent, key=lambda call: call.age_ms)
        later = [call for call in others if last.failed and call.age_ms < last.age_ms]
        return [*(("doubt", call) for call in later), ("drop", last)]
    return [("claim" if len(others) == 1 else "doubt", call) for call in others]


async def claim(store: Store, attempt: AttemptId, digest: str, caller: str) -> str | None:
    """The name of the call that is now this retry's, or None if it needs a call of its own."""
    while True:
        calls = await store.calls.find(attempt, digest)
        owners = {call.owner for call in calls if call.owner}
        dead = {owner for owner in owners if not await with_retries(store.replicas.is_alive, owner)}
        changes = match(calls, dead)
        if all([await store.calls.change(attempt, call.name, action, call.caller, caller) for action, call in changes]):
            return next((call.name for action, call in changes if action == "claim"), None)


async def outcome(store: Store, attempt: AttemptId, digest: str, name: str) -> JsonObject | None:
    """The claimed call's step once it is stored, or None if its replica died first."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        call = next((call for call in await store.calls.find(attempt, digest) if call.name == name), None)
        if call is None:
            return None
        if entry := call.entry:
            return await with_retries(store.calls.stored_step, attempt, entry)
        if not await with_retries(store.replicas.is_listed, call.owner or ""):
            await store.calls.change(attempt, name, "drop", call.caller)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
