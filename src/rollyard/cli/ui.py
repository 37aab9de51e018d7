"""`rollyard ui`."""

import asyncio
import os
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from urllib.parse import quote, urlsplit

from rollyard.cli.jobs import is_rollout_id
from rollyard.cli.output import note, report
from rollyard.cli.server import PATIENCE, Server
from rollyard.client.blocking import RolloutStore
from rollyard.local.network import listen, url_of
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.viewer import viewer_key

# One port for every run keeps saved links working.
_USUAL_PORT = 8471


def open_dashboard(server: Server, name: str | None, port: int | None, browse: bool, as_json: bool) -> None:
    with server.locate() as (url, key):
        with RolloutStore.connect(url, key=key, patience=PATIENCE) as store:
            page = f"/ui/#/{_view(server, store, name)}" + (f"?key={viewer_key(key)}" if key else "")
        if server.url:
            _announce(url.rstrip("/") + page, browse, as_json)
            return
        with _listen(port) as listener, suppress(KeyboardInterrupt):
            _announce(url_of(listener) + page, browse, as_json)
            note("Ctrl-C closes it.")
            asyncio.run(_relay(listener, url))


def _view(server: Server, store: RolloutStore, name: str | None) -> str:
    """Asks the server, so that a wrong name or key is an error here and not an empty page."""
    if name is None:
        store.list_models()
        return ""
    if is_rollout_id(name):
        return f"rollouts/{store.get_rollout(name).id}"
    server.wait_for_operator(name)
    return f"jobs/{quote(store.get_job(name).job_id)}"


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(RollyardError):
            return listen(port=_USUAL_PORT)
    return listen(port=port or 0)


def _announce(link: str, browse: bool, as_json: bool) -> None:
    report(as_json, {"url": link}, f"The dashboard is at {link}")
    # With no display, a text browser would take over the terminal.
    has_display = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    if browse and (os.environ.get("BROWSER") or (has_display and sys.stdout.isatty())):
        # Some browsers' commands return only when the window closes.
        opening = threading.Thread(target=webbrowser.open, args=(link,), daemon=True)
        opening.start()
        opening.join(timeout=2)


async def _relay(listener: socket.socket, url: str) -> None:
    target = urlsplit(url)

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            replies, requests = await asyncio.open_connection(target.hostname, target.port)
            await asyncio.gather(pipe(reader, requests), pipe(replies, writer))
        writer.close()

    # Not `serve_forever`, which on Ctrl-C would wait for the browser to close its connections.
    await asyncio.start_server(serve, sock=listener)
    await asyncio.Event().wait()
