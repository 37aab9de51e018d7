"""The server of a data directory, for `RolloutStore.open`, `rollyard run` and `rollyard serve`."""

import json
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rollyard.local.children import Program, failure, open_private, python_module
from rollyard.local.network import LOOPBACK, answers, is_loopback, listen, url_of
from rollyard.local.redis import embedded_redis, redis_service
from rollyard.local.service import Service
from rollyard.schemas.errors import ErrorCode, RollyardError

_START_SECONDS = 60
_OUR_SETTINGS = ("ROLLYARD_HOST", "ROLLYARD_PORT", "ROLLYARD_FD", "ROLLYARD_REDIS_URL", "ROLLYARD_ADMIN_KEY")


class _Address(NamedTuple):
    url: str
    key: str | None


@contextmanager
def embedded_server(data_dir: Path) -> Iterator[tuple[str, str | None]]:
    """The URL and admin key of the directory's server, which runs until its last user has left.

    The key is None only when attaching to a `serve` that was given none.
    """
    with _use_server(data_dir, LOOPBACK, 0, None, lambda: _kept_key(data_dir)):
        yield _read_address(data_dir)


def serve(
    data_dir: Path, host: str, port: int, redis_url: str | None, key: str | None, on_ready: Callable[[str], None]
) -> None:
    """Run the directory's server until SIGINT or SIGTERM. Users who attached meanwhile keep it until they leave."""
    if not key and not is_loopback(host):
        raise RollyardError(f"set ROLLYARD_ADMIN_KEY to listen on {host}: without a key, only loopback is allowed")
    with _until_signalled(), _use_server(data_dir, host, port, redis_url, lambda: key or None) as started:
        url = _read_address(data_dir).url
        if not started:
            message = f"{data_dir} is in use by the server at {url}: use that one, or another data directory"
            raise RollyardError(message, ErrorCode.CONFLICT)
        on_ready(url)
        watched = [_server_service(data_dir)] if redis_url else [_server_service(data_dir), redis_service(data_dir)]
        while True:
            for service in watched:
                if not service.is_running():
                    raise failure(f"the embedded {service.name} stopped", service.log)
            time.sleep(0.5)


def _server_service(data_dir: Path) -> Service:
    return Service(data_dir, "server")


@contextmanager
def _use_server(
    data_dir: Path, host: str, port: int, redis_url: str | None, choose_key: Callable[[], str | None]
) -> Iterator[bool]:
    server, redis = _server_service(data_dir), redis_service(data_dir)

    @contextmanager
    def prepare() -> Iterator[Program]:
        with listen(host, port) as listener, ExitStack() as held:
            files = [listener.fileno()]
            env = {name: value for name, value in os.environ.items() if name not in _OUR_SETTINGS}
            env["ROLLYARD_HOST"] = host
            env["ROLLYARD_FD"] = str(listener.fileno())
            env["ROLLYARD_REDIS_URL"] = redis_url or held.enter_context(embedded_redis(data_dir))
            if not redis_url:
                env.pop("ROLLYARD_REDIS_PASSWORD", None)
                env.setdefault("ROLLYARD_ARCHIVE_URL", str(data_dir.absolute() / "archive"))
                # The server becomes Redis's user, so that they always stop in that order.
                files.append(held.enter_context(redis.claim()).fileno())
            if key := choose_key():
                env["ROLLYARD_ADMIN_KEY"] = key
            _write_private(data_dir / "server.json", json.dumps({"url": url_of(listener), "key": key}))
            yield Program(python_module("rollyard.server"), env=env, files=files)

    try:
        with server.use(prepare, lambda: answers(_read_address(data_dir).url, "/readyz"), _START_SECONDS) as started:
            yield started
    finally:
        redis.settle()


def _read_address(data_dir: Path) -> _Address:
    return _Address(**json.loads((data_dir / "server.json").read_bytes()))


def _kept_key(data_dir: Path) -> str:
    file = data_dir / "admin.key"
    if not file.exists() or not file.read_text().strip():
        _write_private(file, secrets.token_urlsafe(32))
    return file.read_text().strip()


def _write_private(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    try:
        with open_private(draft, "wb") as file:
            file.write(text.encode())
        draft.replace(path)
    except OSError as error:
        raise RollyardError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _until_signalled() -> Iterator[None]:
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
