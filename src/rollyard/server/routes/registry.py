"""The model registry, and weight updates."""

from typing import Annotated

from fastapi import Path

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import Model, PolicyVersion, UpdateEnd, UpdateHold, UpdateState
from rollyard.server.access import ADMIN, READ, Shared, router

admin = router("registry", ADMIN)
reader = router("registry", ADMIN, READ)
UpdateId = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$", description="Picked at random by the caller")]


@admin.post("/registry", status_code=204)
async def add_model(model: Model, shared: Shared, check: bool = True) -> None:
    """Register a model, replacing one of the same name.

    With `check`, every endpoint must answer first, and the tokenizer must load.
    """
    if check:
        await shared.upstream.check(model)
        if model.tokenizer:
            await shared.renderers.get(model.tokenizer, {})
    await shared.store.registry.put(model)


@reader.get("/registry")
async def list_models(shared: Shared) -> list[Model]:
    """Every model, without its key."""
    return [model.model_copy(update={"api_key": None}) for model in await shared.store.registry.all()]


@admin.delete("/registry/{name}", status_code=204)
async def remove_model(name: str, shared: Shared) -> None:
    await shared.store.registry.remove(name)


@reader.get("/registry/{name}/version")
async def get_policy_version(name: str, shared: Shared) -> PolicyVersion:
    """The last version that was committed, or 0."""
    await _registered(name, shared)
    return PolicyVersion(version=(await shared.store.updates.current(name)).version)


@admin.put("/registry/{name}/updates/{update_id}")
async def hold_for_update(name: str, update_id: UpdateId, hold: UpdateHold, shared: Shared) -> UpdateState:
    """Begin or renew a weight update, and wait for the model's calls in flight to end."""
    await _registered(name, shared)
    ready = await shared.store.updates.hold(name, update_id, hold)
    return UpdateState(ready=ready, renew_seconds=shared.store.attempts.beat_seconds)


@admin.post("/registry/{name}/updates/{update_id}/end", status_code=204)
async def end_update(name: str, update_id: UpdateId, end: UpdateEnd, shared: Shared) -> None:
    await shared.store.updates.release(name, update_id, end)


async def _registered(name: str, shared: Shared) -> None:
    if not await shared.store.registry.get(name):
        raise RollyardError(f"model {name!r} is not registered", ErrorCode.NOT_FOUND)
