"""The HTTP server, and its settings."""

import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

_BACKLOG = 4096
_FRAME_BYTES = 1 << 20
# Longer than clients keep an idle connection, so that it is never we who close one under a request.
_KEEP_ALIVE_SECONDS = 620


class HttpServer(uvicorn.Server):
    """`serve([listener])` runs until SIGINT, SIGTERM or `should_exit`. It then calls `on_stop`, and drains."""

    def __init__(
        self, app: ASGIApp, on_stop: Callable[[], None], drain_seconds: int = 20, lame_duck_seconds: int = 0
    ) -> None:
        config = uvicorn.Config(
            app,
            backlog=_BACKLOG,
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=_FRAME_BYTES,
            ws_per_message_deflate=False,
            # A tunnel that is held up by its port reads no answer to a ping.
            ws_ping_timeout=None,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_lame_duck=lame_duck_seconds,
            timeout_graceful_shutdown=drain_seconds,
        )
        super().__init__(config)
        self._on_stop = on_stop

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        await super().shutdown(sockets)
