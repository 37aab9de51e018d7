"""What the routes share within one server process."""

import asyncio
from typing import TYPE_CHECKING

from rollyard.gateway.conversation.memory import Memory
from rollyard.gateway.rendering import Renderers
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.spec import Sandboxes
from rollyard.server.metrics import Metrics
from rollyard.server.sandboxes.daemons import Daemons
from rollyard.server.sandboxes.local import LocalProvider
from rollyard.server.settings import Settings
from rollyard.server.workers import Worker
from rollyard.store.redis.link import Link
from rollyard.store.sandboxes.requests import Offer
from rollyard.store.servers.roles import Identity
from rollyard.store.store import Store
from rollyard.store.upkeep.archiver import Keeping

if TYPE_CHECKING:
    from rollyard.server.identity.reviews import Reviews


class Services:
    def __init__(self, settings: Settings, worker: Worker) -> None:
        self.settings = settings
        self._worker = worker
        separate_gateway = settings.separate_gateway or "gateway" not in settings.roles
        keeping = Keeping(settings.archive_url, settings.archive_after_seconds, settings.retention_seconds)
        is_local = settings.sandbox_provider == "local"
        offer = Offer(
            settings.sandboxes or Sandboxes(images=["*"] if is_local else []),
            isolated=not is_local,
            namespace=settings.sandbox_namespace or settings.default_namespace,
        )
        self.store = Store(
            Link(settings.redis_url, settings.redis_password, settings.replication()),
            settings.lease_seconds,
            keeping,
            settings.default_namespace,
            offer,
            Identity(worker.replica_id, settings.roles, separate_gateway, worker.replaces, worker.place),
            settings.quotas,
        )
        self.upstream = Upstream(self.store.placements)
        self.renderers = Renderers()
        self.memory = Memory()
        self.metrics = Metrics(self.store, worker)
        self.daemons = Daemons(self.store.sandboxes.records)
        self._local_provider = LocalProvider(self.store.sandboxes, self.daemons)
        self.reviews: Reviews | None = None
        if settings.identity_namespaces is not None:
            # Kubernetes' client is slow to import.
            from rollyard.server.identity import reviews

            self.reviews = reviews.from_pod(settings.identity_namespaces)
        self.ready = False

    async def maintain(self) -> None:
        """The work that is done in the background."""
        work = [self.store.maintain()]
        # Two providers would each start every sandbox.
        if self.settings.sandbox_provider == "local" and self._worker.number == 0:
            work.append(self._local_provider.run_forever())
        await asyncio.gather(*work)

    def stop(self) -> None:
        """The server takes no more connections, and is about to drain."""
        self.store.stop()
        self.daemons.stop()

    async def close(self) -> None:
        await self._local_provider.close()
        await self.daemons.close()
        await self.upstream.close()
        if self.reviews:
            await self.reviews.close()
        if self.ready:
            await self.store.leave()
        await self.store.link.close()
