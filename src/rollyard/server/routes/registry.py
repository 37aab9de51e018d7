"""The model registry, and weight updates."""

from typing import Annotated

from fastapi import Path

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import Model, PolicyVersion, UpdateEnd, UpdateHold, UpdateState, full_name
from rollyard.server import team_models
from rollyard.server.access import ADMIN, READ, InNamespace, Shared, Team, router

admin = router("registry", ADMIN, team="train")
reader = router("registry", ADMIN, READ, team="read")
UpdateId = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$", description="Picked at random by the caller")]


@admin.post("/registry", status_code=204)
async def add_model(model: Model, team: Team, shared: Shared, namespace: InNamespace, check: bool = True) -> None:
    """Register a model, replacing one of the same name.

    With `check`, every endpoint must answer first, and the tokenizer must load.
    """
    if model.namespace and namespace and model.namespace != namespace:
        message = f"the model says namespace {model.namespace}, and the caller is in {namespace}"
        raise RollyardError(message, ErrorCode.FORBIDDEN if team else ErrorCode.INVALID)
    wanted, insists = model.namespace or namespace, bool(model.namespace)
    owner = await team_models.owner_of_entry(shared, model.name, wanted, team, insists=insists)
    model = model.model_copy(update={"namespace": owner})
    await team_models.check_entry(shared, model, team)
    if check:
        await shared.upstream.check(model)
        if model.tokenizer:
            await shared.renderers.get(model.tokenizer, {})
        # That takes a while, and a job may have started.
        await team_models.check_entry(shared, model, team)
    await shared.store.registry.put(model)


@reader.get("/registry")
async def list_models(shared: Shared, namespace: InNamespace) -> list[Model]:
    """The namespace's models, and the release's of other names, without their keys."""
    return [model.model_copy(update={"api_key": None}) for model in await shared.store.registry.all(namespace)]


@admin.delete("/registry/{name}", status_code=204)
async def remove_model(name: str, team: Team, shared: Shared, namespace: InNamespace) -> None:
    owner = await team_models.owner_of_entry(shared, name, namespace, team, insists=True)
    if owner and (found := await shared.store.registry.find(name, owner)) and not found.namespace:
        if team:
            raise team_models.not_yours(name)
        message = f"model {name} is the release's, not namespace {owner}'s; to remove it for all, give no namespace"
        raise RollyardError(message, ErrorCode.CONFLICT)
    await shared.store.registry.remove(name, owner)


@reader.get("/registry/{name}/version")
async def get_policy_version(name: str, shared: Shared, namespace: InNamespace) -> PolicyVersion:
    """The last version that was committed, or 0."""
    model = await _registered(name, namespace, shared)
    return PolicyVersion(version=(await shared.store.updates.current(model.full_name)).version)


@admin.put("/registry/{name}/updates/{update_id}")
async def hold_for_update(
    name: str, update_id: UpdateId, hold: UpdateHold, team: Team, shared: Shared, namespace: InNamespace
) -> UpdateState:
    """Begin or renew a weight update, and wait for the model's calls in flight to end."""
    model = await _to_update(name, namespace, team, shared)
    ready = await shared.store.updates.hold(model.full_name, update_id, hold)
    return UpdateState(ready=ready, renew_seconds=shared.store.attempts.beat_seconds)


@admin.post("/registry/{name}/updates/{update_id}/end", status_code=204)
async def end_update(
    name: str, update_id: UpdateId, end: UpdateEnd, team: Team, shared: Shared, namespace: InNamespace
) -> None:
    # The admin can end an update whose model has been removed meanwhile.
    model = await (_to_update(name, namespace, team, shared) if team else shared.store.registry.find(name, namespace))
    await shared.store.updates.release(model.full_name if model else full_name(name, namespace), update_id, end)


async def _registered(name: str, namespace: str | None, shared: Shared) -> Model:
    if model := await shared.store.registry.find(name, namespace):
        return model
    where = (
        f"in namespace {namespace} or for the release" if namespace else "for the release; a team's needs its namespace"
    )
    raise RollyardError(f"model {name!r} is not registered {where}", ErrorCode.NOT_FOUND)


async def _to_update(name: str, namespace: str | None, team: Team, shared: Shared) -> Model:
    model = await _registered(name, namespace, shared)
    if team and not model.namespace:
        raise team_models.not_yours(name)
    return model
