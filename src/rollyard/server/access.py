"""Who may call a route. The key is checked before the body is read."""

import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection

from rollyard.common.viewer import viewer_key
from rollyard.gateway.http import parse_body, read_body
from rollyard.local.network import is_loopback
from rollyard.schemas.agent_lightning import ROOT as AGENT_LIGHTNING_ROOT
from rollyard.schemas.base import Namespace
from rollyard.schemas.errors import ErrorCode, ErrorReply, RollyardError
from rollyard.server.services import Services
from rollyard.store.jobs import credentials
from rollyard.store.jobs.credentials import Grant
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis.link import with_retries
from rollyard.store.sandboxes.keys import PREFIX as SANDBOX_KEY_PREFIX
from rollyard.store.sandboxes.records import check_usable
from rollyard.store.sandboxes.state import StoredSandbox

ADMIN = "admin"
READ = "read"
SANDBOX = "sandbox"

InNamespace = Annotated[Namespace | None, Query(description="The job's namespace. Another's jobs are not found.")]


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

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            await admit(request, self.scopes)
            if self.body_field:
                if SANDBOX in self.scopes:
                    # Nothing is left to check an ended sandbox's key against, so anybody may have made it up.
                    check_usable(request.state.sandbox[1])
                request = _ParsedRequest(request, await read_body(request.receive))
            return await handle(request)

        return guarded


def router(tag: str, *allowed: str) -> APIRouter:
    """Routes under /v1 that only keys of these scopes can call."""

    class Route(GuardedRoute):
        scopes = allowed

    problem: dict[str, Any] = {"model": ErrorReply, "description": "What was wrong"}
    return APIRouter(prefix="/v1", tags=[tag], route_class=Route, responses={"4XX": problem, "503": problem})


async def admit(request: HTTPConnection, scopes: Sequence[str]) -> None:
    scope, grant = await _identify(request)
    if scope not in scopes:
        message = f"this route needs a key of another kind: {' or '.join(scopes)}, not {scope}"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
    request.state.grant = grant


async def _identify(request: HTTPConnection) -> tuple[str, Grant | None]:
    """The caller's scope, and its grant if the key is for one job."""
    services: Services = request.app.state.services
    if not services.ready:
        raise RollyardError("the server is waiting for Redis", ErrorCode.UNAVAILABLE)
    key = request.headers.get("authorization", "").partition(" ")[2].strip()
    if not key and request.scope["path"].startswith(AGENT_LIGHTNING_ROOT):
        key = request.headers.get("x-api-key", "")
    admin_key = services.settings.admin_key
    for scope, known in ((READ, services.settings.read_key), (ADMIN, admin_key)):
        if known and hmac.compare_digest(key.encode("latin-1"), known.encode()):
            return scope, None
    if key.startswith(SANDBOX_KEY_PREFIX):
        request.state.sandbox = await with_retries(services.store.sandboxes.by_key, key)
        return SANDBOX, None
    if key.startswith(credentials.PREFIX):
        grant = await credentials.verify(services.store.jobs, key)
        return grant.scope, grant
    for known in (services.settings.read_key, admin_key):
        if known and hmac.compare_digest(key.encode("latin-1"), viewer_key(known).encode()):
            return READ, None
    if admin_key:
        problem = "this key is wrong" if key else "this server needs a key"
        raise RollyardError(f"{problem}: set ROLLYARD_ADMIN_KEY to the server's", ErrorCode.UNAUTHORIZED)
    # With no key to stop it, any web page that the user visits could otherwise reach this server.
    own_origin = f"{request.url.scheme}://{request.url.netloc}"
    if not is_loopback(request.url.hostname or "") or request.headers.get("origin", own_origin) != own_origin:
        raise RollyardError("a server without a key answers only to its own loopback address", ErrorCode.FORBIDDEN)
    return ADMIN, None


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def named_job(request: Request, job: str, namespace: InNamespace = None) -> StoredJob:
    grant: Grant | None = request.state.grant
    if grant is None:
        return await (await _services(request)).store.jobs.find(job, namespace)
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
