"""`rollyard key`."""

from datetime import UTC, datetime

from rollyard.cli.output import note, report, say_json, say_table
from rollyard.cli.server import Server
from rollyard.cli.summary import duration_text
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.keys import TEAM_ROLES, claimed_id


def create(server: Server, name: str, role: str, as_json: bool) -> None:
    if role not in TEAM_ROLES:
        raise RollyardError(f"--role must be one of {', '.join(TEAM_ROLES)}, not {role!r}")
    with server.store() as store:
        made = store.create_key(name, role=role)
    note(f"Key {made.id} has the role {role} in namespace {made.namespace}. Keep it now: it is not shown again.")
    # Alone on stdout, so that a shell can take it.
    report(as_json, made.model_dump(mode="json"), made.key)


def list_keys(server: Server, as_json: bool) -> None:
    with server.store() as store:
        keys = store.list_keys()
    if as_json:
        say_json([key.model_dump(mode="json") for key in keys])
    elif keys:
        rows = [["NAME", "NAMESPACE", "ROLE", "AGE", "ID", "CREATED BY"]]
        for key in keys:
            age = duration_text((datetime.now(UTC) - key.created_at).total_seconds())
            rows.append([key.name, key.namespace, key.role, age, key.id, key.created_by or "-"])
        say_table(rows)
    else:
        note("No keys.")


def revoke(server: Server, id_or_key: str, as_json: bool) -> None:
    with server.store() as store:
        store.revoke_key(id_or_key)
    key_id = claimed_id(id_or_key)
    report(as_json, {"revoked": key_id}, f"Revoked key {key_id}.")
