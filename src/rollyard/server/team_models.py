"""Whose model a caller changes, and what a team's entry may hold."""

import time

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.keys import TeamCaller
from rollyard.schemas.registry import Model, full_name
from rollyard.server.services import Services

_MOST_MODELS = 100
_LARGEST_ENTRY_BYTES = 1 << 16


async def owner_of_entry(
    shared: Services, name: str, namespace: str | None, team: TeamCaller | None, *, insists: bool
) -> str | None:
    """The namespace whose entry is written or removed, or None for the release.

    Unless it `insists` on the namespace, the admin replaces the model that the name means there now.
    """
    if team or namespace is None:
        return namespace
    found = await shared.store.registry.find(name, namespace)
    if found and (found.namespace or not insists):
        return found.namespace
    # Commands name the release's own namespace just to find its server.
    settings = shared.settings
    return None if namespace in (settings.release_namespace, settings.default_namespace) else namespace


async def check_entry(shared: Services, model: Model, team: TeamCaller | None) -> None:
    """Before the server calls any of its endpoints or loads its tokenizer."""
    if model.namespace is None:
        return
    old = await shared.store.registry.get(model.full_name, read_since=time.monotonic())
    if team:
        await _check_teams_entry(shared, model, old)
    if not old and (job := await shared.store.bindings.job_on_releases(model.name, model.namespace)):
        raise RollyardError(
            f"job {job.name} in namespace {model.namespace} uses the release's model {model.name}, and would go on "
            "doing so; wait for it to finish, cancel it, or give this model another name",
            ErrorCode.CONFLICT,
        )


def not_yours(name: str) -> RollyardError:
    return RollyardError(
        f"model {name} is the release's: a team can call it, and only the release's admin can change it. "
        "To train a model, register one of your own before its job starts",
        ErrorCode.FORBIDDEN,
    )


async def _check_teams_entry(shared: Services, model: Model, old: Model | None) -> None:
    if model.api_key_env:
        raise RollyardError(
            "a team cannot set apiKeyEnv or move a model that has it, since that would send it one of the server's "
            "variables; give the key as apiKey, or ask the release's admin",
            ErrorCode.FORBIDDEN,
        )
    if len(model.model_dump_json().encode()) > _LARGEST_ENTRY_BYTES:
        raise RollyardError(f"a team's model must fit in {_LARGEST_ENTRY_BYTES:,} bytes of JSON")
    visible = await shared.store.registry.all(model.namespace)
    if not old and sum(other.namespace is not None for other in visible) >= _MOST_MODELS:
        raise RollyardError(f"a team can have {_MOST_MODELS} models; remove one", ErrorCode.CONFLICT)
    if model.tokenizer:
        # Any name may be a folder on the server, or a private repository that the server's token opens.
        approved = [*visible, await shared.store.registry.get(full_name(model.name, None))]
        allowed = {other.tokenizer for other in approved if other} | set(shared.settings.team_tokenizers)
        if model.tokenizer not in allowed:
            raise RollyardError(
                f"a team cannot have the server load the tokenizer {model.tokenizer[:200]!r}: use one that a listed "
                "model has, or ask the release's admin to add it to ROLLYARD_TEAM_TOKENIZERS",
                ErrorCode.FORBIDDEN,
            )
