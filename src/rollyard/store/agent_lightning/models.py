"""The trainer's pauses and registrations, as weight updates.

The trainer never names a version. It resumes after loading weights and registers its engines only then, so the resume
commits the version: a call that is answered between the two must not carry the old one.
"""

import time
import uuid
from typing import NamedTuple

import orjson

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import Model, UpdateEnd, UpdateHold
from rollyard.store.models.registry import Registry
from rollyard.store.models.weights import Updates
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.wakes import Wakes

_CHANGE = Script("agent_lightning/change_pause")
# The trainer gives a registration 120 s, and repeats one that is refused.
_DRAIN_ROUNDS, _ROUND_SECONDS = 4, 25


class Pause(NamedTuple):
    """A model's last. It is not a job's, so that a trainer which starts again with a new job can end it."""

    id: str = ""
    """Its weight update's. Empty if there is no pause."""
    reason: str = ""
    seconds_left: float = 0
    """0 once it has lapsed, or been resumed."""
    resumed: bool = False
    version: int | None = None
    """What the resume committed."""


class TrainerModels:
    def __init__(self, link: Link, wakes: Wakes, registry: Registry, updates: Updates) -> None:
        self._link = link
        self._wakes = wakes
        self._registry = registry
        self._updates = updates

    async def pause(self, model: str, reason: str, seconds: int) -> None:
        """A repeat does not lengthen it."""
        await self._change(model, "begin", uuid.uuid4().hex, reason, seconds * 1000)

    async def drain(self, model: str) -> tuple[Pause, bool]:
        """The pause, and whether a call may still be in flight under it. This is what takes its hold."""
        pause = await self._change(model, "read")
        if not pause.seconds_left:
            return pause, False
        # Nobody renews this hold, so it is taken for all of the time that is left.
        updates = Updates(self._link, self._wakes, pause.seconds_left)
        drained = await _hold_unless_ended(updates, model, pause.id)
        if drained is None:
            return await self._change(model, "resume", pause.id, ""), False
        return pause, not drained

    async def resume(self, model: str) -> None:
        """Commits a version if the pause had drained, since only then can the trainer have loaded weights."""
        pause = await self._change(model, "read")
        if not pause.id or pause.resumed:
            return
        version = None
        if await _hold_unless_ended(self._updates, model, pause.id):
            version = (await self._updates.current(model)).version + 1
        await self._updates.release(model, pause.id, UpdateEnd(version=version))
        await self._change(model, "resume", pause.id, version or "")

    async def with_old_settings(self, asked: Model) -> Model:
        """A registration gives the model its endpoints, and keeps the rest."""
        old = await self._registry.get(asked.full_name, read_since=time.monotonic())
        return old.model_copy(update={"endpoints": asked.endpoints}) if old else asked

    async def register(self, model: Model) -> int:
        """Returns its version."""
        old = await self._registry.get(model.full_name, read_since=time.monotonic())
        pause = await self._change(model.full_name, "read")
        version = (await self._updates.current(model.full_name)).version
        if pause.seconds_left:
            await self._registry.put(model)
            return version
        if pause.version != version or model != old:
            version = await self._register_as_new_version(model)
        await self._change(model.full_name, "forget", pause.id)
        return version

    async def _register_as_new_version(self, model: Model) -> int:
        update_id = uuid.uuid4().hex
        end = UpdateEnd()
        try:
            for _ in range(_DRAIN_ROUNDS):
                if await self._updates.hold(model.full_name, update_id, UpdateHold(wait_seconds=_ROUND_SECONDS)):
                    await self._registry.put(model)
                    version = (await self._updates.current(model.full_name)).version + 1
                    end = UpdateEnd(version=version)
                    return version
        finally:
            await self._updates.release(model.full_name, update_id, end)
        message = f"model {model.full_name} still has calls in flight, or another update holds it; register again"
        raise RollyardError(message, ErrorCode.UNAVAILABLE)

    async def _change(self, model: str, action: str, *arguments: str | int) -> Pause:
        return Pause(**orjson.loads(await self._link.run(_CHANGE, keys.REGISTRY_TAG, model, action, *arguments)))


async def _hold_unless_ended(updates: Updates, model: str, update_id: str) -> bool | None:
    """None if a resume has ended the update, and has yet to say so or was cut off before it could."""
    try:
        return await updates.hold(model, update_id, UpdateHold())
    except RollyardError as error:
        if error.code != ErrorCode.CONFLICT:
            raise
        return None
