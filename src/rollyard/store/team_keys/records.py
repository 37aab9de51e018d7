"""Making, checking and revoking teams' keys. Only a key's digest is stored, so Redis and its backups give none away."""

import hashlib
import hmac
import secrets
import time
from datetime import UTC, datetime

from rollyard.common.viewer import TEAM_KEY_PREFIX, viewer_key
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.keys import KEY_ID, MAX_KEYS_PER_NAMESPACE, CreatedKey, KeySettings, TeamKey, claimed_id
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, with_retries

_HASH = keys.key(keys.REGISTRY_TAG, "team_keys")
# This is how long another server process may go on accepting a key that has been revoked.
_CACHE_SECONDS = 1


class _StoredKey(TeamKey):
    digest: str
    viewer_digest: str

    def public(self) -> TeamKey:
        return TeamKey.model_validate(self.model_dump())


class TeamKeys:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._cache: dict[str, tuple[float, _StoredKey]] = {}

    async def create(self, settings: KeySettings, namespace: str, created_by: str | None) -> CreatedKey:
        if len(await self.oldest_first(namespace)) >= MAX_KEYS_PER_NAMESPACE:
            message = f"namespace {namespace} has {MAX_KEYS_PER_NAMESPACE} keys, which is the most: revoke some first"
            raise RollyardError(message, ErrorCode.CONFLICT)
        key_id = secrets.token_hex(6)
        key = f"{TEAM_KEY_PREFIX}{key_id}.{secrets.token_hex(16)}"
        stored = _StoredKey(
            id=key_id,
            name=settings.name,
            namespace=namespace,
            role=settings.role,
            created_at=datetime.now(UTC),
            created_by=created_by,
            digest=_digest(key),
            viewer_digest=_digest(viewer_key(key)),
        )
        await self._link.call("HSET", _HASH, key_id, stored.model_dump_json())
        return CreatedKey(key=key, **stored.public().model_dump())

    async def oldest_first(self, namespace: str | None) -> list[TeamKey]:
        """The keys of one namespace, or else all."""
        stored = map(_StoredKey.model_validate_json, await self._link.call("HVALS", _HASH))
        wanted = [each.public() for each in stored if namespace in (None, each.namespace)]
        return sorted(wanted, key=lambda each: each.created_at)

    async def revoke(self, key_id: str, namespace: str | None) -> None:
        stored = await self._by_id(key_id)
        if stored is None or namespace not in (None, stored.namespace):
            # What was given is not repeated, since it may be the key itself.
            message = "there is no key with that id; `rollyard key list` shows those there are"
            raise RollyardError(message, ErrorCode.NOT_FOUND)
        await self._link.call("HDEL", _HASH, key_id)
        self._cache.pop(key_id, None)

    async def verify(self, key: str) -> TeamKey:
        """A viewing key has the namespace of the key that it was derived from, and can only read."""
        if stored := await with_retries(self._by_id, claimed_id(key)):
            digest = _digest(key)
            if hmac.compare_digest(digest, stored.digest):
                return stored
            if hmac.compare_digest(digest, stored.viewer_digest):
                return stored.model_copy(update={"role": "read"})
        raise RollyardError("this key is wrong, or has been revoked", ErrorCode.UNAUTHORIZED)

    async def check_not_revoked(self, key_id: str) -> None:
        """For a key that was made from a team's, and ends with it."""
        if await with_retries(self._by_id, key_id) is None:
            raise RollyardError(f"this key was made with key {key_id}, which has been revoked", ErrorCode.UNAUTHORIZED)

    async def _by_id(self, key_id: str) -> _StoredKey | None:
        now = time.monotonic()
        expires, cached = self._cache.get(key_id, (now, None))
        if now < expires:
            return cached
        self._cache.pop(key_id, None)
        if not KEY_ID.fullmatch(key_id) or not (found := await self._link.call("HGET", _HASH, key_id)):
            return None
        stored = _StoredKey.model_validate_json(found)
        self._cache[key_id] = (now + _CACHE_SECONDS, stored)
        return stored


def _digest(key: str) -> str:
    """A key has 128 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(key.encode()).hexdigest()
