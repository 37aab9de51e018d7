"""Running the app, in the foreground or beside other work."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from rollyard.devmodel.app import create_app
from rollyard.devmodel.engine import Engine


def create_server(engine: Engine) -> uvicorn.Server:
    # Idle connections outlast a client's pool, so that the server never closes one as a request sets out on it.
    config = uvicorn.Config(
        create_app(engine), log_config=None, access_log=False, timeout_keep_alive=120, timeout_graceful_shutdown=1
    )
    return uvicorn.Server(config)


@contextmanager
def serve_in_thread(engine: Engine) -> Iterator[str]:
    """Serve on a free loopback port for the length of the block, and give the base URL, which ends in /v1."""
    server = create_server(engine)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), name="devmodel", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
