"""Calls the busiest routes without FastAPI's routing and dependency resolution, which cost more than those routes do.

They are declared as any other, so FastAPI documents them, and serves a request for one that has a query.
"""

from collections.abc import Callable
from typing import Any, get_type_hints

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from rollyard.gateway.http import parse_body, read_body
from rollyard.schemas.errors import RollyardError, explain
from rollyard.server.access import Caller, Granted, GuardedRoute, NamedJob, Shared, admit, named_job
from rollyard.server.replies import error_reply
from rollyard.server.routes import attempt, runners

_ENDPOINTS = (
    runners.take_leases,
    runners.send_heartbeat,
    runners.report_endings,
    attempt.get_attempt,
    attempt.get_input,
    attempt.post_result,
)
_AT_HAND: dict[Any, Callable[[Request], Any]] = {
    Request: lambda request: request,
    Shared: lambda request: request.app.state.services,
    Caller: lambda request: request.state.grant,
    Granted: lambda request: request.state.grant,
}


class Shortcuts:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._shortcuts = {
            (method, _last_segment(route.path)): _Shortcut(route)
            for route in (*runners.runner.routes, *attempt.own.routes)
            if isinstance(route, GuardedRoute) and route.endpoint in _ENDPOINTS
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shortcut = self._shortcuts.get((scope.get("method", ""), _last_segment(scope["path"])))
        if not shortcut or scope["query_string"] or not (match := shortcut.route.path_regex.match(scope["path"])):
            await self._app(scope, receive, send)
            return
        try:
            reply = await shortcut.call(Request(scope, receive), match.groupdict())
        except RollyardError as error:
            reply = error_reply(error.code, str(error))
        await reply(scope, receive, send)


class _Shortcut:
    """Its endpoint takes the job, a body and what is `_AT_HAND`, and returns a `Response` or nothing."""

    def __init__(self, route: GuardedRoute) -> None:
        self.route = route
        parameters = get_type_hints(route.endpoint, include_extras=True)
        del parameters["return"]
        self._at_hand = {name: _AT_HAND[kind] for name, kind in parameters.items() if kind in _AT_HAND}
        self._job = next((name for name, kind in parameters.items() if kind == NamedJob), None)
        self._body = {name: kind for name, kind in parameters.items() if name not in (*self._at_hand, self._job)}

    async def call(self, request: Request, path: dict[str, str]) -> Response:
        await admit(request, self.route.scopes, self.route.team_role)
        arguments = {name: get(request) for name, get in self._at_hand.items()}
        if self._job:
            arguments[self._job] = await named_job(request, path["job"])
        for name, model in self._body.items():
            arguments[name] = _validated(model, await read_body(request.receive))
        reply: Response | None = await self.route.endpoint(**arguments)
        return reply or Response(status_code=204)


def _validated(model: type[BaseModel], body: bytes) -> BaseModel:
    if not body:
        raise RollyardError("body: is required")
    try:
        return model.model_validate(parse_body(body))
    except ValidationError as error:
        raise RollyardError(explain({**each, "loc": each["loc"] or ("body",)} for each in error.errors())) from None


def _last_segment(path: str) -> str:
    return path.rpartition("/")[2]
