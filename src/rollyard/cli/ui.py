"""`rollyard ui`."""

import os
import socket
import sys
import threading
import time
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote, urlsplit

from rollyard.cli.jobs import is_rollout_id
from rollyard.cli.output import note, report
from rollyard.cli.server import PATIENCE, Server
from rollyard.client.blocking import RolloutStore
from rollyard.client.credentials import KeyFile, default_key
from rollyard.common.viewer import viewer_key
from rollyard.local.network import listen, url_of
from rollyard.schemas.errors import ErrorCode, RollyardError

# One port for every run keeps saved links working.
_USUAL_PORT = 8471


def open_dashboard(server: Server, name: str | None, port: int | None, browse: bool, as_json: bool) -> None:
    with server.locate() as (url, key):
        with RolloutStore(server.client(url, key)) as store:
            page = f"/ui/#/{_view(server, store, name)}"
        if viewing_key := _viewing_key(url, key):
            page += f"?key={viewing_key}"
        if server.url:
            _announce(url.rstrip("/") + page, browse, as_json)
            return
        listener = _listen(port)
        with suppress(KeyboardInterrupt):
            # This thread only waits: an interrupt that lands in busy code, such as a finalizer, can be lost.
            relay = _in_background(_relay, listener, url)
            _announce(url_of(listener) + page, browse, as_json)
            note("Ctrl-C closes it.")
            # A signal that a starting thread takes wakes nobody.
            while relay.is_alive():
                time.sleep(0.2)


def _viewing_key(url: str, key: str | None) -> str | None:
    own = key or default_key(url)
    if own is None:
        return None
    viewing_key = viewer_key(own.read() if isinstance(own, KeyFile) else own.strip())
    try:
        with RolloutStore.connect(url, key=viewing_key, patience=PATIENCE) as store:
            store.list_models()
    except RollyardError as error:
        if error.code != ErrorCode.UNAUTHORIZED:
            raise
        message = "no key for a browser can be derived from this one: use a team's key, or --context in place of --url"
        raise RollyardError(message, error.code) from None
    return viewing_key


def _view(server: Server, store: RolloutStore, name: str | None) -> str:
    """Asks the server, so that a wrong name or key is an error here and not an empty page."""
    if name is None:
        store.list_models()
        return f"namespaces/{quote(server.namespace, safe='')}" if server.namespace else ""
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
        _in_background(webbrowser.open, link).join(timeout=2)


def _in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _relay(listener: socket.socket, url: str) -> None:
    target = urlsplit(url)

    def pipe(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(browser: socket.socket) -> None:
        with suppress(OSError), browser, socket.create_connection((target.hostname, target.port or 80)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = _in_background(pipe, server, browser)
            pipe(browser, server)
            replies.join()

    while True:
        with suppress(ConnectionAbortedError):
            _in_background(serve, listener.accept()[0])
