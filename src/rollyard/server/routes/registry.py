"""The model registry."""

from rollyard.schemas.registry import Model
from rollyard.server.access import ADMIN, Shared, router

admin = router("registry", ADMIN)


@admin.post("/registry", status_code=204)
async def add_model(model: Model, shared: Shared, check: bool = True) -> None:
    """Register a model, replacing one of the same name. With `check`, every endpoint must answer first."""
    if check:
        await shared.upstream.check(model)
    await shared.store.registry.put(model)


@admin.get("/registry")
async def list_models(shared: Shared) -> list[Model]:
    """Every model, without its key."""
    return [model.model_copy(update={"api_key": None}) for model in await shared.store.registry.all()]


@admin.delete("/registry/{name}", status_code=204)
async def remove_model(name: str, shared: Shared) -> None:
    await shared.store.registry.remove(name)
