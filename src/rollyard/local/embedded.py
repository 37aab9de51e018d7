"""The server of a data directory, for `RolloutStore.open`, `rollyard run` and `rollyard serve`."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rollyard.local.admin_key import AdminKey
from rollyard.local.children import Program, python_module
from rollyard.local.network import LOOPBACK, answers, bind, is_loopback, url_of
from rollyard.local.private import write_private
from rollyard.local.redis import embedded_redis, redis_service
from rollyard.local.sandbox import remove_abandoned
from rollyard.local.service import Service
from rollyard.schemas.errors import ErrorCode, RollyardError

_START_SECONDS = 60
_OUR_SETTINGS = {f"ROLLYARD_{name}" for name in ("HOST", "PORT", "FD", "REDIS_URL", "ADMIN_KEY", "SANDBOX_PROVIDER")}


@contextmanager
def embedded_server(data_dir: Path) -> Iterator[tuple[str, str | None]]:
    """The URL and admin key of the directory's server, which runs until its last user has left.

    Where there is no key file, as for a `serve` that was given no key, the key is $ROLLYARD_ADMIN_KEY or None.
    """
    admin_key = AdminKey(data_dir)
    with _use_server(data_dir, LOOPBACK, 0, None, admin_key.choose):
        record = _read_record(data_dir)
        # A running server that the first release started has its key in the record.
        yield record["url"], record.get("key") or admin_key.read() or os.environ.get("ROLLYARD_ADMIN_KEY")


def serve(
    data_dir: Path, host: str, port: int, redis_url: str | None, key: str | None, on_ready: Callable[[str], None]
) -> None:
    """Run the directory's server until SIGINT or SIGTERM. Users who attached meanwhile keep it until they leave."""
    if not key and not is_loopback(host):
        raise RollyardError(f"set ROLLYARD_ADMIN_KEY to listen on {host}: without a key, only loopback is allowed")
    with _until_signalled(), _use_server(data_dir, host, port, redis_url, lambda: key or None) as started:
        url = _read_url(data_dir)
        if not started:
            message = f"{data_dir} is in use by the server at {url}: use that one, or another data directory"
            raise RollyardError(message, ErrorCode.CONFLICT)
        on_ready(url)
        while True:
            check_alive(data_dir)
            time.sleep(0.5)


def check_alive(data_dir: Path) -> None:
    """Raise, with the end of its log, if the directory's server or Redis has died."""
    if data_dir.exists():
        redis_service(data_dir).check()
        _server_service(data_dir).check()


def _server_service(data_dir: Path) -> Service:
    return Service(data_dir, "server")


@contextmanager
def _use_server(
    data_dir: Path, host: str, port: int, redis_url: str | None, choose_key: Callable[[], str | None]
) -> Iterator[bool]:
    server = _server_service(data_dir)
    redis = redis_service(data_dir)

    @contextmanager
    def prepare() -> Iterator[Program]:
        with bind(host, port) as listener, ExitStack() as held:
            files = [listener.fileno()]
            env = {name: value for name, value in os.environ.items() if name not in _OUR_SETTINGS}
            env["ROLLYARD_HOST"] = host
            env["ROLLYARD_FD"] = str(listener.fileno())
            if redis_url:
                env["ROLLYARD_REDIS_URL"] = redis_url
            else:
                env["ROLLYARD_REDIS_URL"] = held.enter_context(embedded_redis(data_dir))
                env.pop("ROLLYARD_REDIS_PASSWORD", None)
                env.setdefault("ROLLYARD_ARCHIVE_URL", str(data_dir.absolute() / "archive"))
                # Not with another's Redis, whose sandboxes may be a cluster's.
                if is_loopback(host):
                    env["ROLLYARD_SANDBOX_PROVIDER"] = "local"
                # The server becomes Redis's user, so that they always stop in that order.
                files.append(held.enter_context(redis.claim()).fileno())
            if key := choose_key():
                env["ROLLYARD_ADMIN_KEY"] = key
            AdminKey(data_dir).keep(key)
            write_private(data_dir / "server.json", json.dumps({"url": url_of(listener)}))
            yield Program(python_module("rollyard.server"), env=env, files=files)

    def ready() -> bool:
        # The server itself would wait for Redis for ever.
        redis.check()
        return answers(_read_url(data_dir), "/readyz")

    try:
        with server.use(prepare, ready, _START_SECONDS) as started:
            yield started
    finally:
        redis.wait_if_unused()
        remove_abandoned()


def _read_url(data_dir: Path) -> str:
    return _read_record(data_dir)["url"]


def _read_record(data_dir: Path) -> dict[str, str]:
    record: dict[str, str] = json.loads((data_dir / "server.json").read_bytes())
    return record


@contextmanager
def _until_signalled() -> Iterator[None]:
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
