"""Who may call a route. The key is checked before the body is read."""

import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection

from rollyard.common.viewer import ONLY_READ_HEADER, TEAM_KEY_PREFIX, VIEWER_PREFIX, viewer_key
from rollyard.gateway.http import parse_body, read_body
from rollyard.local.network import is_loopback
from rollyard.schemas.agent_lightning import ROOT as AGENT_LIGHTNING_ROOT
from rollyard.schemas.base import Namespace
from rollyard.schemas.errors import ErrorCode, ErrorReply, RollyardError
from rollyard.schemas.keys import TEAM_ROLES, TeamCaller, TeamRole
from rollyard.server.services import Services
from rollyard.store.jobs import credentials
from rollyard.store.jobs.credentials import Grant
from rollyard.store.jobs.lifecycle import StoredJob, missing_job
from rollyard.store.redis.link import with_retries
from rollyard.store.sandboxes.keys import PREFIX as SANDBOX_KEY_PREFIX
from rollyard.store.sandboxes.records import check_usable
from rollyard.store.sandboxes.state import StoredSandbox

ADMIN = "admin"
READ = "read"
SANDBOX = "sandbox"


class _ParsedRequest(Request):
    """A request whose body we have read ourselves: bounded in size, and as JSON that loses no digits."""

    def __init__(self, request: Request, body: bytes) -> None:
        # Every body is JSON, whatever curl calls it.
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._body = body
        self._json = parse_body(body) if body else None


class GuardedRoute(APIRoute):
    scopes: ClassVar[Sequence[str]]
    team_role: ClassVar[TeamRole | None]

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            await admit(request, self.scopes, self.team_role)
            if self.body_field:
                if SANDBOX in self.scopes:
                    # Nothing is left to check an ended sandbox's key against, so anybody may have made it up.
                    check_usable(request.state.sandbox[1])
                request = _ParsedRequest(request, await read_body(request.receive))
            return await handle(request)

        return guarded


def router(tag: str, *allowed: str, team: TeamRole | None = None) -> APIRouter:
    """Routes under /v1 that only keys of these scopes can call, and teams' callers of the role `team` or a higher one.

    A route that admits teams must reach all that it touches through `NamedJob`, `find_job` or `InNamespace`.
    """

    class Route(GuardedRoute):
        scopes = allowed
        team_role = team

    problem: dict[str, Any] = {"model": ErrorReply, "description": "What was wrong"}
    return APIRouter(prefix="/v1", tags=[tag], route_class=Route, responses={"4XX": problem, "503": problem})


async def admit(request: HTTPConnection, scopes: Sequence[str], team_role: TeamRole | None = None) -> None:
    caller = await _identify(request)
    if not isinstance(caller, Grant) and ONLY_READ_HEADER in request.headers:
        caller = _as_reader(caller)
    if isinstance(caller, TeamCaller):
        _check_role(caller, team_role)
    else:
        scope = caller.scope if isinstance(caller, Grant) else caller
        if scope not in scopes:
            message = f"this route needs a key of another kind: {' or '.join(scopes)}, not {scope}"
            raise RollyardError(message, ErrorCode.FORBIDDEN)
    request.state.grant = caller if isinstance(caller, Grant) else None
    request.state.team = caller if isinstance(caller, TeamCaller) else None


def _as_reader(caller: str | TeamCaller) -> str | TeamCaller:
    if isinstance(caller, TeamCaller):
        return caller._replace(role="read")
    return READ if caller == ADMIN else caller


def _check_role(caller: TeamCaller, needed: TeamRole | None) -> None:
    if needed is None:
        raise RollyardError("this route is closed to teams, whatever their role", ErrorCode.FORBIDDEN)
    if TEAM_ROLES.index(caller.role) < TEAM_ROLES.index(needed):
        message = f"this needs the role {needed} in namespace {caller.namespace}, and yours is {caller.role}"
        raise RollyardError(message, ErrorCode.FORBIDDEN)


async def _identify(request: HTTPConnection) -> str | Grant | TeamCaller:
    """A team's caller, the grant of a key that is for one job, or else the key's scope."""
    services: Services = request.app.state.services
    if not services.ready:
        raise RollyardError("the server is waiting for Redis", ErrorCode.UNAVAILABLE)
    key = request.headers.get("authorization", "").partition(" ")[2].strip()
    if not key:
        # Agent Lightning's clients use this header, and Kubernetes' proxy passes no Authorization on.
        key = request.headers.get("x-api-key", "")
    admin_key = services.settings.admin_key
    for scope, known in ((READ, services.settings.read_key), (ADMIN, admin_key)):
        if known and hmac.compare_digest(key.encode("latin-1"), known.encode()):
            return scope
    if key.startswith(SANDBOX_KEY_PREFIX):
        request.state.sandbox = await with_retries(services.store.sandboxes.by_key, key)
        return SANDBOX
    if key.removeprefix(VIEWER_PREFIX).startswith(TEAM_KEY_PREFIX):
        stored = await services.store.team_keys.verify(key)
        return TeamCaller(stored.namespace, stored.role, stored.id)
    if key.startswith(credentials.PREFIX):
        grant = await credentials.verify(services.store.jobs, key)
        if grant.made_by:
            await services.store.team_keys.check_not_revoked(grant.made_by)
        return grant
    for known in (services.settings.read_key, admin_key):
        if known and hmac.compare_digest(key.encode("latin-1"), viewer_key(known).encode()):
            return READ
    if services.reviews and (found := await services.reviews.identify(key, _asked_namespace(request))):
        return found
    if admin_key:
        problem = "this key is wrong" if key else "this server needs a key"
        other_way = ", or use a token that Kubernetes accepts" if services.reviews else ""
        raise RollyardError(f"{problem}: set ROLLYARD_ADMIN_KEY to the server's{other_way}", ErrorCode.UNAUTHORIZED)
    # With no key to stop it, any web page that the user visits could otherwise reach this server.
    own_origin = f"{request.url.scheme}://{request.url.netloc}"
    if not is_loopback(request.url.hostname or "") or request.headers.get("origin", own_origin) != own_origin:
        raise RollyardError("a server without a key answers only to its own loopback address", ErrorCode.FORBIDDEN)
    return ADMIN


def _asked_namespace(request: HTTPConnection) -> str | None:
    if request.scope["path"].startswith(AGENT_LIGHTNING_ROOT):
        return str(request.path_params.get("job", "")).rpartition("/")[0]
    return request.query_params.get("namespace")


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _team(request: Request) -> TeamCaller | None:
    team: TeamCaller | None = request.state.team
    return team


async def effective_namespace(
    request: Request,
    namespace: Annotated[
        Namespace | None, Query(description="What is in another namespace is not found. A team's key implies its own.")
    ] = None,
) -> str | None:
    """The namespace that was asked for. For a team's caller it is always its own."""
    team = await _team(request)
    if team is None:
        return namespace
    if namespace not in (None, team.namespace):
        raise RollyardError(f"this key is for namespace {team.namespace}, not {namespace}", ErrorCode.FORBIDDEN)
    return team.namespace


InNamespace = Annotated[str | None, Depends(effective_namespace)]


async def find_job(request: Request, name_or_id: str, namespace: str | None) -> StoredJob:
    """To a team's caller, a job outside its namespace is exactly as one that does not exist."""
    jobs = (await _services(request)).store.jobs
    namespace = await effective_namespace(request, namespace)
    if not request.state.team:
        return await jobs.find(name_or_id, namespace)
    try:
        found = await jobs.find(name_or_id, namespace)
    except RollyardError as error:
        # The store's message names the namespaces that do have such a job.
        raise missing_job(name_or_id) if error.code == ErrorCode.NOT_FOUND else error from None
    if found.namespace != namespace:
        raise missing_job(name_or_id)
    return found


async def named_job(request: Request, job: str, namespace: InNamespace = None) -> StoredJob:
    grant: Grant | None = request.state.grant
    if grant is None:
        return await find_job(request, job, namespace)
    if job not in (grant.job.id, grant.job.name):
        raise RollyardError("this key is for another job", ErrorCode.FORBIDDEN)
    grant.job.check_namespace(namespace)
    return grant.job


async def _grant(request: Request) -> Grant | None:
    grant: Grant | None = request.state.grant
    return grant


async def keyed_sandbox(request: HTTPConnection, sandbox_id: str) -> StoredSandbox | None:
    """The sandbox of the caller's key, or None if it has ended."""
    found: tuple[str, StoredSandbox | None] = request.state.sandbox
    keys_id, sandbox = found
    if keys_id != sandbox_id:
        raise RollyardError("this key is for another sandbox", ErrorCode.FORBIDDEN)
    return sandbox


KeyedSandbox = Annotated[StoredSandbox | None, Depends(keyed_sandbox)]
Shared = Annotated[Services, Depends(_services)]
NamedJob = Annotated[StoredJob, Depends(named_job)]
Caller = Annotated[Grant | None, Depends(_grant)]
Granted = Annotated[Grant, Depends(_grant)]
Team = Annotated[TeamCaller | None, Depends(_team)]
