"""The model registry, which all server replicas share. Each namespace has a hash of its own, and so has the release.

Whatever else is kept of a model, such as the state of its weights, goes by its full name.
"""

import math
import time

from rollyard.schemas.registry import Model, full_name
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link
from rollyard.store.redis.scripts import Script
from rollyard.store.redis.shared_reads import SharedReads

_SEED = Script("models/seed_models")
_CACHE_SECONDS = 0.25


class Registry:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._cache: dict[str, tuple[float, Model]] = {}
        self._reads = SharedReads(self._read)
        self._reads_of_names = SharedReads(self._read_names)
        self._names: dict[str, tuple[float, set[bytes]]] = {}
        """By the key of their hash."""

    async def seed(self, models: list[Model]) -> None:
        pairs = [part for model in models for part in (model.name, model.model_dump_json(exclude_defaults=True))]
        await self._link.run(_SEED, keys.REGISTRY_TAG, *pairs)

    async def put(self, model: Model) -> None:
        await self._link.call("HSET", _hash(model.namespace), model.name, model.model_dump_json(exclude_defaults=True))
        self._forget(model.name, model.namespace)

    async def remove(self, name: str, namespace: str | None) -> None:
        await self._link.call("HDEL", _hash(namespace), name)
        self._forget(name, namespace)

    async def get(self, model: str, *, read_since: float = 0) -> Model | None:
        """By its full name. `read_since` is by `time.monotonic`."""
        read_at, found = self._cache.get(model, (-math.inf, None))
        since = max(time.monotonic() - _CACHE_SECONDS, read_since)
        return found if read_at > since else await self._reads.get(model, since=since)

    async def find(self, name: str, namespace: str | None) -> Model | None:
        """What a name means in a namespace just now: its own model, or else the release's."""
        now = time.monotonic()
        own = await self.get(full_name(name, namespace), read_since=now) if namespace else None
        return own or await self.get(name, read_since=now)

    async def was_registered(self, name: str, namespace: str | None = None) -> bool:
        """Whether `find` had one a moment ago. It costs no trip to Redis for each name that is not."""
        for key in {_hash(namespace), _hash(None)}:
            read_at, names = self._names.get(key, (-math.inf, set()))
            if read_at <= (since := time.monotonic() - _CACHE_SECONDS):
                names = await self._reads_of_names.get(key, since=since) or set()
            if name.encode() in names:
                return True
        return False

    async def all(self, namespace: str | None) -> list[Model]:
        """What `find` would give for each name."""
        models: dict[str, Model] = {}
        for key in dict.fromkeys([_hash(None), _hash(namespace)]):
            entries = map(Model.model_validate_json, await self._link.call("HVALS", key))
            models |= {model.name: model for model in entries}
        return sorted(models.values(), key=lambda model: model.name)

    async def _read(self, model: str) -> Model | None:
        now = time.monotonic()
        namespace, _, name = model.rpartition("/")
        if (entry := await self._link.call("HGET", _hash(namespace), name)) is None:
            self._cache.pop(model, None)
            return None
        found = Model.model_validate_json(entry)
        self._cache[model] = (now, found)
        return found

    async def _read_names(self, key: str) -> set[bytes]:
        now = time.monotonic()
        names = set(await self._link.call("HKEYS", key))
        self._names[key] = (now, names)
        return names

    def _forget(self, name: str, namespace: str | None) -> None:
        self._reads.forget(full_name(name, namespace))
        self._cache.pop(full_name(name, namespace), None)
        self._reads_of_names.forget(_hash(namespace))
        self._names.pop(_hash(namespace), None)


def _hash(namespace: str | None) -> str:
    return keys.key(keys.REGISTRY_TAG, f"models:{namespace}" if namespace else "models")
