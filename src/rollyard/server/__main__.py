"""Runs the server until SIGINT or SIGTERM."""

import asyncio
import gc
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

import structlog
import uvloop
from prometheus_client import disable_created_metrics
from pydantic import ValidationError
from pydantic_settings import SettingsError

from rollyard.common.arrow import use_system_allocator
from rollyard.common.logs import log_as_json
from rollyard.local.network import bind, start_listening
from rollyard.schemas.errors import ErrorCode, RollyardError, explain
from rollyard.server import worker_metrics
from rollyard.server.app import create_app
from rollyard.server.http_server import HttpServer
from rollyard.server.services import Services
from rollyard.server.settings import Settings
from rollyard.server.workers import BAD_SETTINGS_EXIT_CODE, Supervisor, Worker, exit_when_stuck

# After this long without Redis, a server listens anyway, to answer health checks.
_JOINING_SECONDS = 5

log = structlog.get_logger()


async def _join(services: Services) -> None:
    """Wait for Redis, and become known to the other replicas."""
    while not services.ready:
        try:
            await services.store.prepare(services.settings.models)
            services.ready = True
        except RollyardError as error:
            if error.code != ErrorCode.UNAVAILABLE:
                raise
            log.warning("waiting_for_redis", error=str(error))
            await asyncio.sleep(0.5)


async def _wait_to_join(joining: asyncio.Task[None], server: HttpServer) -> None:
    give_up_at = time.monotonic() + _JOINING_SECONDS
    while not joining.done() and not server.should_exit and time.monotonic() < give_up_at:
        await asyncio.wait([joining], timeout=0.1)


async def _maintain(services: Services, joining: asyncio.Task[None]) -> None:
    await joining
    log.info("ready")
    await services.maintain()


async def _wait_for_end_of(pipe: int) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(pipe)


async def _serve(settings: Settings, worker: Worker) -> None:
    services = Services(settings, worker)
    arrivals = services.store.replicas.arrivals
    arrivals.caught_up_at = worker.unattended_since
    server = HttpServer(create_app(services), services.stop, settings.drain_seconds, settings.lame_duck_seconds)

    def stop(*_: object) -> None:
        server.should_exit = True

    # The HTTP server raises its signal again once it has drained. By default that would end us while still listed
    # as alive, and every other replica's reports would wait out our term.
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    joining = asyncio.create_task(_join(services))
    background = [asyncio.create_task(_maintain(services, joining))]
    if worker.lifeline is not None:
        background.append(asyncio.create_task(_wait_for_end_of(worker.lifeline)))
        background.append(asyncio.create_task(worker_metrics.offer(worker)))
        background.append(asyncio.create_task(exit_when_stuck()))
    for task in background:
        task.add_done_callback(stop)
    # What the imports made lives for ever, so the collector need not walk it again.
    gc.freeze()
    # Calls in flight hold many objects and leave few cycles: at the default, collecting took a fifth of the CPU.
    gc.set_threshold(50_000, 10, 10)
    # While a thread expands or archives steps, the event loop waits this long for its turn, a dozen times a model call.
    sys.setswitchinterval(0.0005)
    try:
        if not worker.inherits_connections():
            # Until it has joined, no judge would ask this replica about a call that an attempt gave up on.
            await _wait_to_join(joining, server)
        if not server.should_exit:
            start_listening(worker.listener)
            arrivals.listener = worker.listener
            await server.serve([worker.listener])
    finally:
        ended = [task for task in background if not task.cancel()]
        await services.close()
    for task in ended:
        task.result()


def _run_worker(settings: Settings, worker: Worker) -> int:
    try:
        with suppress(KeyboardInterrupt):
            uvloop.run(_serve(settings, worker))
    except RollyardError as error:
        print(error, file=sys.stderr)
        return BAD_SETTINGS_EXIT_CODE
    return 0


def _run(settings: Settings) -> int:
    log_as_json(settings.log_level)
    listener = bind(settings.host, settings.port) if settings.fd is None else socket.socket(fileno=settings.fd)
    if settings.workers == 1:
        return _run_worker(settings, Worker(listener))
    # Or each worker's collector would write to, and so copy, all the memory that it shares with the others.
    gc.freeze()
    return Supervisor(listener, settings.workers, partial(_run_worker, settings)).run()


def main() -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    use_system_allocator()
    # Each model call in flight holds two sockets.
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        with suppress(KeyboardInterrupt):
            sys.exit(_run(Settings()))
    except (ValidationError, SettingsError, RollyardError) as error:
        message = f"bad server settings: {explain(error.errors())}" if isinstance(error, ValidationError) else error
        print(message, file=sys.stderr)
        sys.exit(BAD_SETTINGS_EXIT_CODE)


if __name__ == "__main__":
    main()
