"""The ways to run Redis under a `Rig`. Each has a `url` and `settings` for servers, and a `client`."""

import asyncio
from contextlib import AsyncExitStack

from tests.chaos.proxy import Proxy
from tests.support.replicated_redis import ReplicatedRedis
from tests.support.servers import RedisClusterProcesses, RedisProcess

SHARED_NODE, BUSY_NODE = 0, 2
"""Of a cluster: the node with the registry, the sandboxes and the small jobs, and the node with the large job."""


class Topology(AsyncExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.seed = folder, seed
        self.settings = {}

    def job_id_on(self, node):
        return None


class Single(Topology):
    """One Redis behind an address that can be moved to another, as a managed service has."""

    flags = ()

    async def start(self):
        self._started = 0
        self.primary = await self.start_another()
        self.proxy = await self.enter_async_context(Proxy([self.primary.port], self.seed))
        self.url = f"redis://127.0.0.1:{self.proxy.port}"

    async def start_another(self):
        self._started += 1
        (folder := self.folder / f"redis-{self._started}").mkdir()
        redis = RedisProcess(folder, "--repl-diskless-sync-delay", "0", *self.flags)
        self.callback(redis.kill)
        await asyncio.to_thread(redis.start)
        return redis

    @property
    def client(self):
        return self.primary.client


class Sentinel(Topology):
    """The chart's `redis.replicated`: a primary, two replicas and three Sentinels."""

    async def start(self):
        self.group = await asyncio.to_thread(self.enter_context, ReplicatedRedis(self.folder))
        self.url, self.settings = self.group.url, dict(self.group.settings)

    @property
    def client(self):
        return self.group.client


class Cluster(Topology):
    """Three nodes with no replicas."""

    async def start(self):
        cluster = await asyncio.to_thread(self.enter_context, RedisClusterProcesses(self.folder))
        self.url, self.client, self.nodes = cluster.url, cluster.client, cluster.nodes
        self._cluster = cluster

    def job_id_on(self, node):
        return self._cluster.job_id_on(node)


TOPOLOGIES = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}
