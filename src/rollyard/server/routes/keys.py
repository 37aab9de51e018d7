"""Teams' keys."""

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.keys import TEAM_NAMESPACE, CreatedKey, KeySettings, TeamKey
from rollyard.server.access import ADMIN, InNamespace, Shared, Team, router

admin = router("keys", ADMIN, team="admin")


@admin.post("/keys")
async def create_key(settings: KeySettings, namespace: InNamespace, team: Team, shared: Shared) -> CreatedKey:
    """Make a key for one namespace. Only this reply holds it. A repeat makes another."""
    if not shared.settings.admin_key:
        message = "this server has no admin key, so every caller is its admin: start it with ROLLYARD_ADMIN_KEY"
        raise RollyardError(message, ErrorCode.CONFLICT)
    if namespace is None:
        raise RollyardError("a key is for one namespace: say which, as with `-n team-a`")
    if not TEAM_NAMESPACE.fullmatch(namespace):
        raise RollyardError("namespace: write up to 63 lower-case letters, digits and inner hyphens")
    created_by = (team.key_id or team.user) if team else None
    return await shared.store.team_keys.create(settings, namespace, created_by)


@admin.get("/keys")
async def list_keys(namespace: InNamespace, shared: Shared) -> list[TeamKey]:
    """Every team's keys, or those of a namespace, oldest first."""
    return await shared.store.team_keys.oldest_first(namespace)


@admin.delete("/keys/{key_id}", status_code=204)
async def revoke_key(key_id: str, namespace: InNamespace, shared: Shared) -> None:
    """End a key, with the workers' and viewing keys that were made from it. Every server refuses it within a second."""
    await shared.store.team_keys.revoke(key_id, namespace)
