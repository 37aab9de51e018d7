"""Starting and using sandboxes, and what their provider calls."""

from typing import Annotated

from fastapi import Path, Query, Request, Response, WebSocket

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import MAX_WAIT_SECONDS
from rollyard.schemas.sandboxes import (
    Exec,
    ExecResult,
    NewSandbox,
    SandboxReport,
    SandboxReports,
    SandboxState,
    WantedSandboxes,
)
from rollyard.server.access import (
    ADMIN,
    SANDBOX,
    Caller,
    InNamespace,
    KeyedSandbox,
    Shared,
    Team,
    admit,
    keyed_sandbox,
    router,
)
from rollyard.server.replies import FileReply, error_reply, json_reply
from rollyard.server.sandboxes import streams
from rollyard.server.services import Services
from rollyard.store.attempts.judge import without_keys
from rollyard.store.redis.link import with_retries
from rollyard.store.sandboxes.records import check_usable

starter = router("sandboxes", ADMIN, "attempt", team="train")
own = router("sandboxes", SANDBOX)
provider = router("sandboxes", ADMIN)

FilePath = Annotated[str, Query(description="Relative to the working directory.")]


@starter.post("/sandboxes")
async def start_sandbox(
    asked: NewSandbox,
    request: Request,
    caller: Caller,
    shared: Shared,
    team: Team,
    namespace: InNamespace,
) -> SandboxState:
    """Repeat the request until it is ready, and use the id and the key of the last reply."""
    settings, sandboxes = shared.settings, shared.store.sandboxes
    if settings.sandbox_provider == "local" and not settings.admin_key:
        message = "sandboxes run commands as the server's user, so the server needs a key: set ROLLYARD_ADMIN_KEY"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
    if settings.sandbox_provider == "local" and team:
        message = "this server's sandboxes run commands as its own user, so a team's key cannot start one"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
    if caller:
        starting = with_retries(sandboxes.start_for_attempt, caller.job, caller.attempt, asked)
    else:
        starting = sandboxes.start_for_client(asked, namespace, team.namespace if team else None)
    # A wait renews a client's lease, which must not outlast the client.
    return await streams.while_caller_stays(request.receive, starting)


@own.post(
    "/sandboxes/{sandbox_id}/commands", response_model=ExecResult, responses={204: {"description": "Still running"}}
)
async def run_command(command: Exec, sandbox: KeyedSandbox, shared: Shared) -> Response:
    result = await shared.daemons.run(check_usable(sandbox), command)
    return json_reply(result.model_dump_json().encode()) if result else Response(status_code=204)


@own.delete("/sandboxes/{sandbox_id}/commands", status_code=204)
@own.delete("/sandboxes/{sandbox_id}/processes", status_code=204)
async def kill(request: Request, sandbox: KeyedSandbox, shared: Shared) -> None:
    """Kill the command of an `id`, or after `grace_seconds` all processes."""
    async with shared.daemons.request(check_usable(sandbox), "DELETE", streams.target(request)):
        pass


@own.put("/sandboxes/{sandbox_id}/files", status_code=204)
async def upload(request: Request, sandbox: KeyedSandbox, shared: Shared, path: FilePath) -> None:
    """The body is a file, or with the type application/x-tar a folder."""
    await streams.upload(shared.daemons, check_usable(sandbox), request)


@own.get("/sandboxes/{sandbox_id}/files", response_class=FileReply)
async def download(request: Request, sandbox: KeyedSandbox, shared: Shared, path: FilePath) -> Response:
    """A file, or with the type application/x-tar a folder."""
    return streams.Download(shared.daemons, check_usable(sandbox), request)


@own.post("/sandboxes/{sandbox_id}/renew", status_code=204)
async def renew_sandbox(sandbox: KeyedSandbox, shared: Shared) -> None:
    await shared.store.sandboxes.records.renew(check_usable(sandbox)["id"])


@own.delete("/sandboxes/{sandbox_id}", status_code=204)
async def close_sandbox(
    sandbox: KeyedSandbox,
    shared: Shared,
    lost: Annotated[str | None, Query(description="Give it up as lost, for this reason.")] = None,
) -> None:
    if not sandbox:
        return
    records = shared.store.sandboxes.records
    if lost is not None:
        await with_retries(records.report, [SandboxReport(id=sandbox["id"], state="lost", message=without_keys(lost))])
    await with_retries(records.close, sandbox["id"])


@own.websocket("/sandboxes/{sandbox_id}/ports/{port}")
async def reach_port(socket: WebSocket, sandbox_id: str, port: Annotated[int, Path(ge=1, le=65535)]) -> None:
    services: Services = socket.app.state.services
    try:
        await admit(socket, [SANDBOX])
        sandbox = check_usable(await keyed_sandbox(socket, sandbox_id))
        await streams.tunnel(services.daemons, sandbox, port, socket)
    except RollyardError as error:
        await socket.send_denial_response(error_reply(error.code, str(error)))


@provider.get("/sandbox-pods")
async def list_wanted_sandboxes(
    shared: Shared,
    version: Annotated[str | None, Query(description="Wait while this is still the version.")] = None,
    wait_seconds: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
    changes: Annotated[
        bool, Query(description="Give only what has changed since `version`, if that is known.")
    ] = False,
) -> WantedSandboxes:
    _check_provider(shared)
    return await shared.store.sandboxes.wanted(version, wait_seconds, changes=changes)


@provider.post("/sandbox-pods", status_code=204)
async def report_sandboxes(batch: SandboxReports, shared: Shared) -> None:
    """A report of a sandbox that has ended changes nothing."""
    _check_provider(shared)
    await shared.store.sandboxes.records.report(batch.reports)


def _check_provider(shared: Services) -> None:
    if shared.settings.sandbox_provider == "local":
        raise RollyardError("this server starts its sandboxes itself, as local processes", ErrorCode.CONFLICT)
