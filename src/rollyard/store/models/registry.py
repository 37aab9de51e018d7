"""The model registry, which all server replicas share."""

import math
import time

from rollyard.schemas.registry import Model
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.shared_reads import SharedReads

_SEED = Script("models/seed_models")
_MODELS = keys.key(keys.REGISTRY_TAG, "models")
_CACHE_SECONDS = 0.25


class Registry:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._cache: dict[str, tuple[float, Model]] = {}
        self._reads = SharedReads(self._read)
        self._reads_of_names = SharedReads(self._read_names)
        self._names: set[bytes] = set()
        self._names_read_at = -math.inf

    async def seed(self, models: list[Model]) -> None:
        pairs = [part for model in models for part in (model.name, model.model_dump_json(exclude_defaults=True))]
        await self._link.run(_SEED, keys.REGISTRY_TAG, *pairs)

    async def put(self, model: Model) -> None:
        await self._link.call("HSET", _MODELS, model.name, model.model_dump_json(exclude_defaults=True))
        self._forget(model.name)

    async def remove(self, name: str) -> None:
        await self._link.call("HDEL", _MODELS, name)
        self._forget(name)

    async def get(self, name: str, *, read_since: float = 0) -> Model | None:
        """`read_since` is by `time.monotonic`."""
        read_at, model = self._cache.get(name, (-math.inf, None))
        since = max(time.monotonic() - _CACHE_SECONDS, read_since)
        return model if read_at > since else await self._reads.get(name, since=since)

    async def was_registered(self, name: str) -> bool:
        """A moment ago. Unlike `get`, it costs no trip to Redis for each name that is not."""
        if self._names_read_at <= (since := time.monotonic() - _CACHE_SECONDS):
            await self._reads_of_names.get(_MODELS, since=since)
        return name.encode() in self._names

    async def first_missing(self, names: list[str]) -> str | None:
        for name in names:
            if not await self.get(name):
                return name
        return None

    async def all(self) -> list[Model]:
        entries = await self._link.call("HVALS", _MODELS)
        return sorted(map(Model.model_validate_json, entries), key=lambda model: model.name)

    async def _read(self, name: str) -> Model | None:
        now = time.monotonic()
        if (entry := await self._link.call("HGET", _MODELS, name)) is None:
            return None
        model = Model.model_validate_json(entry)
        self._cache[name] = (now, model)
        return model

    async def _read_names(self, key: str) -> set[bytes]:
        now = time.monotonic()
        self._names = set(await self._link.call("HKEYS", key))
        self._names_read_at = now
        return self._names

    def _forget(self, name: str) -> None:
        self._reads.forget(name)
        self._reads_of_names.forget(_MODELS)
        self._cache.pop(name, None)
        self._names_read_at = -math.inf
