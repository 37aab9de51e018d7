"""The FastAPI application."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rollyard.gateway.app import Gateway
from rollyard.schemas.agent_lightning import ROOT as AGENT_LIGHTNING_ROOT
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.server.readiness import check_ready
from rollyard.server.replies import error_reply
from rollyard.server.routes import (
    agent_lightning,
    attempt,
    by_task,
    consumers,
    containers,
    dashboard,
    images,
    jobs,
    keys,
    registry,
    rollouts,
    runners,
    sandboxes,
)
from rollyard.server.services import Services
from rollyard.server.shortcuts import Shortcuts
from rollyard.store.servers.roles import Role

log = structlog.get_logger()

_EVERY_ROLES_PATHS = ("/healthz", "/readyz", "/metrics")
_ROUTERS = (
    runners.runner,
    containers.runner,
    attempt.own,
    sandboxes.own,
    sandboxes.starter,
    sandboxes.provider,
    jobs.admin,
    jobs.trainer,
    jobs.reader,
    jobs.uploader,
    jobs.watcher,
    rollouts.trainer,
    rollouts.reader,
    by_task.reader,
    runners.trainer,
    images.admin,
    consumers.trainer,
    registry.admin,
    registry.reader,
    keys.admin,
    dashboard.pages,
)


class _Application(FastAPI):
    gateway: Gateway
    roles: Collection[Role]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Model calls skip routing and middleware, which would cost more than recording them.
        role: Role = "gateway" if self.gateway.serves(scope["path"]) else "api"
        if role not in self.roles and scope["path"] not in _EVERY_ROLES_PATHS:
            message = f"this server's ROLLYARD_ROLES leaves out `{role}`: send the request to one that has that role"
            await error_reply(ErrorCode.NOT_FOUND, message)(scope, receive, send)
        elif role == "gateway":
            await self.gateway(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        return document


def create_app(services: Services) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts, so only /openapi.json is served.
    app = _Application(title="Rollyard", version=version("rollyard"), docs_url=None, redoc_url=None)
    app.gateway = Gateway(services.store, services.upstream, services.renderers, services.memory)
    app.roles = services.settings.roles
    app.state.services = services
    app.add_middleware(Shortcuts)
    for router in _ROUTERS:
        app.include_router(router)
    for router in (agent_lightning.trainer, agent_lightning.trainer_or_agent):
        # The protocol is another project's, which has its own document.
        app.include_router(router, include_in_schema=False)
    for kind in (RollyardError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _problem)

    @app.get("/healthz", tags=["health"], openapi_extra={"security": []})
    async def health() -> str:
        """The process is alive."""
        return "ok"

    @app.get("/readyz", tags=["health"], openapi_extra={"security": []})
    async def readiness(last_resort: bool = False) -> str:
        """The server can write to Redis. A Redis that is only full counts as writable.

        With `last_resort`, which is for load balancers, it also passes while none of its peers can write either.
        """
        await check_ready(services, last_resort=last_resort)
        return "ok"

    @app.get("/metrics", tags=["health"], response_class=PlainTextResponse, openapi_extra={"security": []})
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(await services.metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _problem(request: Request, error: Exception) -> Response:
    status = None
    if isinstance(error, RollyardError):
        code = error.code
        message = str(error)
    elif isinstance(error, RequestValidationError):
        problems = [{**problem, "loc": problem["loc"][1:] or problem["loc"]} for problem in error.errors()]
        code = ErrorCode.INVALID
        message = explain(problems)
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = f"{error.detail}: {request.method} {request.url.path}"
        code = ErrorCode.NOT_FOUND if status == 404 else ErrorCode.INVALID
    else:
        code = ErrorCode.INTERNAL
        message = "the server failed; its log has the cause"
    if request.scope["path"].startswith(AGENT_LIGHTNING_ROOT):
        # Its clients show only a refusal's status.
        log.warning("agent_lightning_refused", method=request.method, path=request.scope["path"], reason=message)
    reply = error_reply(code, message, status)
    if isinstance(error, HTTPException):
        reply.headers.update(error.headers or {})
    return reply
