"""Reading and changing sandboxes' records."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson
import structlog
from prometheus_client import Counter

from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.sandboxes import Container, SandboxReport
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.sandboxes.state import TAG, Owner, StoredSandbox

_TAKE = Script("sandboxes/take")
_RENEW = Script("sandboxes/renew")
_CLOSE = Script("sandboxes/close")
_REPORT = Script("sandboxes/report")
_READ_OWNER = Script("sandboxes/read_owner")
_READ_WANTED = Script("sandboxes/read_wanted")
_READ_CHANGES = Script("sandboxes/read_changes")
_END_OWNERS = Script("sandboxes/end_owners")
_EXPIRE = Script("sandboxes/expire")
_FILL_POOL = Script("sandboxes/fill_pool")

_BATCH = 200
_MESSAGE_CHARACTERS = 2000

log = structlog.get_logger()

_failed = Counter("rollyard_sandboxes_failed", "Sandboxes that were lost, or could never start.", ["outcome"])
_FAILED = {outcome: _failed.labels(outcome) for outcome in ("lost", "refused")}


def new_sandbox(owner: Owner, container: Container, namespace: str | None) -> StoredSandbox:
    sandbox = StoredSandbox(
        id=secrets.token_hex(16),
        state="starting",
        owner=str(owner),
        container=container.model_dump_json(exclude_defaults=True),
        signer=secrets.token_hex(32),
        secret=secrets.token_hex(32),
    )
    if namespace:
        sandbox["namespace"] = namespace
    return sandbox


def check_usable(sandbox: StoredSandbox | None) -> StoredSandbox:
    """Raise what the owner of one that is gone, lost or refused is to be told."""
    if sandbox is None:
        message = "this sandbox has ended: it was closed, its attempt is over, or its lease was not renewed"
        raise RollyardError(message, ErrorCode.SANDBOX_LOST)
    if sandbox["state"] == "lost":
        raise RollyardError(sandbox["message"], ErrorCode.SANDBOX_LOST)
    if sandbox["state"] == "refused":
        raise RollyardError(sandbox["message"])
    return sandbox


class Wanted(NamedTuple):
    version: str
    starting: list[StoredSandbox]
    running: list[str]
    ended: list[str] | None
    """None if the others are complete, and not only those that have changed."""


class Records:
    def __init__(self, link: Link, lease_seconds: float) -> None:
        self._link = link
        self.tick_seconds = min(1, lease_seconds / 12)
        self.renew_seconds = lease_seconds / 6
        # Less two ticks, so that a sandbox has gone, and not merely expired, when its lease is over.
        self._term_ms = int((lease_seconds - 2 * self.tick_seconds) * 1000)

    async def get(self, sandbox_id: str) -> StoredSandbox | None:
        return _parse(await self._link.call("HGET", keys.key(TAG, "records"), sandbox_id))

    async def take(self, asked: StoredSandbox, pool: Owner | None, limit: int, per_owner: int) -> StoredSandbox | None:
        """None if the owner has `per_owner` already. A limit of 0 is none."""
        queued = orjson.dumps(asked | {"state": "queued"})
        return _parse(await self._link.run(_TAKE, TAG, queued, str(pool or ""), limit, per_owner, self._term_ms))

    async def renew(self, sandbox_id: str) -> None:
        await self._link.run(_RENEW, TAG, sandbox_id, self._term_ms)

    async def close(self, sandbox_id: str) -> None:
        await self._link.run(_CLOSE, TAG, sandbox_id)

    async def report(self, reports: Sequence[SandboxReport]) -> None:
        for start in range(0, len(reports), _BATCH):
            batch = reports[start : start + _BATCH]
            arguments: list[str] = []
            for report in batch:
                message = report.message or ("no cause is known" if report.state in _FAILED else "")
                arguments += (report.id, report.state, report.address or "", message[:_MESSAGE_CHARACTERS])
            for report, changed in zip(batch, await self._link.run(_REPORT, TAG, *arguments), strict=True):
                if changed and report.state in _FAILED:
                    _FAILED[report.state].inc()
                    log.warning("sandbox_failed", sandbox=report.id, outcome=report.state, cause=report.message)

    async def of_owner(self, owner: Owner) -> tuple[list[str] | None, StoredSandbox | None]:
        """The kind and the message of its fault, and one of its sandboxes."""
        fault, sandbox = await self._link.run(_READ_OWNER, TAG, str(owner))
        return orjson.loads(fault) if fault else None, _parse(sandbox)

    async def version(self) -> str:
        version: bytes = await self._link.call("HGET", keys.key(TAG, "meta"), "version") or b"0"
        return version.decode()

    async def wanted(self, since: str | None = None) -> Wanted:
        """Only what has changed `since` that version, if it is recent enough."""
        if since and (changes := await self._link.run(_READ_CHANGES, TAG, since)):
            version, starting, running, ended = changes
            ended = [each.decode() for each in ended]
        else:
            version, starting, running = await self._link.run(_READ_WANTED, TAG)
            ended = None
        return Wanted(version.decode(), list(map(orjson.loads, starting)), [each.decode() for each in running], ended)

    async def owners(self) -> set[Owner]:
        """All that have a sandbox or a fault."""
        entries = await self._link.call("ZRANGEBYLEX", keys.key(TAG, "index"), "[owner|", "(owner}")
        names = {entry.split(b"|")[1] for entry in entries}
        names.update(await self._link.call("HKEYS", keys.key(TAG, "faults")))
        return {Owner.parse(name.decode()) for name in names}

    async def count(self, state: str) -> int:
        """Of those that are queued, starting or running."""
        return int(await self._link.call("ZLEXCOUNT", keys.key(TAG, "index"), f"[{state}|", f"({state}}}"))

    async def end_owners(self, owners: Iterable[Owner]) -> None:
        names = list(map(str, owners))
        for start in range(0, len(names), _BATCH):
            await self._link.run(_END_OWNERS, TAG, *names[start : start + _BATCH])

    async def expire(self) -> None:
        await self._link.run(_EXPIRE, TAG, self._term_ms, 5 * _BATCH)

    async def fill_pool(self, pool: Owner, size: int, image: str, namespace: str | None) -> None:
        new: list[bytes] = []
        while lacking := await self._link.run(_FILL_POOL, TAG, str(pool), size, *new):
            container = Container(image=image)
            new = [orjson.dumps(new_sandbox(pool, container, namespace)) for _ in range(min(lacking, _BATCH))]


def _parse(text: bytes | None) -> StoredSandbox | None:
    sandbox: StoredSandbox | None = orjson.loads(text) if text else None
    return sandbox
