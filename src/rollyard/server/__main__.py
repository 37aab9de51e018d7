"""Runs the server until SIGINT or SIGTERM."""

import asyncio
import gc
import resource
import socket
import sys
from contextlib import suppress

import structlog
import uvloop
from prometheus_client import disable_created_metrics
from pydantic import ValidationError
from pydantic_settings import SettingsError

from rollyard.common.arrow import use_system_allocator
from rollyard.common.logs import log_as_json
from rollyard.local.network import listen
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.server.app import create_app
from rollyard.server.http_server import HttpServer
from rollyard.server.services import Services
from rollyard.server.settings import Settings

log = structlog.get_logger()


def _stop(services: Services) -> None:
    services.store.wakes.stop()
    services.daemons.stop()
    services.store.replicas.stop_serving()


async def _prepare(services: Services) -> None:
    """Wait for Redis while answering health checks, then keep up the store's background work."""
    while not services.ready:
        try:
            await services.store.prepare(services.settings.models)
            services.ready = True
        except RollyardError as error:
            if error.code != ErrorCode.UNAVAILABLE:
                raise
            log.warning("waiting_for_redis", error=str(error))
            await asyncio.sleep(0.5)
    log.info("ready")
    await services.maintain()


async def _serve(settings: Settings) -> None:
    log_as_json(settings.log_level)
    listener = listen(settings.host, settings.port) if settings.fd is None else socket.socket(fileno=settings.fd)
    services = Services(settings)
    services.store.replicas.arrivals.listener = listener
    server = HttpServer(create_app(services), on_stop=lambda: _stop(services))
    background = asyncio.create_task(_prepare(services))
    background.add_done_callback(lambda _: setattr(server, "should_exit", True))
    # What the imports made lives for ever, so the collector need not walk it again.
    gc.freeze()
    # Calls in flight hold many objects and leave few cycles: at the default, collecting took a fifth of the CPU.
    gc.set_threshold(50_000, 10, 10)
    # While a thread expands or archives steps, the event loop waits this long for its turn, a dozen times a model call.
    sys.setswitchinterval(0.0005)
    try:
        await server.serve([listener])
        if background.done():
            background.result()
    finally:
        background.cancel()
        await services.close()


def main() -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    use_system_allocator()
    # Each model call in flight holds two sockets.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        with suppress(KeyboardInterrupt):
            uvloop.run(_serve(Settings()))
    except (ValidationError, SettingsError, RollyardError) as error:
        message = f"bad server settings: {explain(error.errors())}" if isinstance(error, ValidationError) else error
        print(message, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
