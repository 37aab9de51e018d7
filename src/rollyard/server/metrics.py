"""What a scrape returns: the counters of this server's processes, and gauges read from Redis."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import RollyardError
from rollyard.server import worker_metrics
from rollyard.server.workers import Worker
from rollyard.store.quotas.meter import Use
from rollyard.store.store import Store

# A scrape needs no key, so a flood of them must not reach Redis.
_FRESH_SECONDS = 1
# Well inside a scrape's timeout: in an outage of Redis the counters matter most.
_TIMEOUT_SECONDS = 2


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)


class Metrics:
    def __init__(self, store: Store, worker: Worker) -> None:
        self._store = store
        self._worker = worker
        self._gauges: list[GaugeMetricFamily] = []
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def scrape(self) -> bytes:
        async with self._reading:
            if time.monotonic() > self._read_at + _FRESH_SECONDS:
                self._gauges = await self._read()
                self._read_at = time.monotonic()
        return generate_latest(_Scrape([*await worker_metrics.gather(self._worker), *self._gauges]))

    async def _read(self) -> list[GaugeMetricFamily]:
        gauges: list[GaugeMetricFamily] = []
        with suppress(RollyardError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                gauges = [*await self._loads(), await self._sandboxes(), *await self._memory()]
                gauges += await self._namespaces()
        up = GaugeMetricFamily("rollyard_redis_up", "Whether all of Redis answers.", 1 if gauges else 0)
        return [*gauges, up]

    async def _loads(self) -> list[GaugeMetricFamily]:
        jobs = await self._store.statuses.active_loads()
        queued = GaugeMetricFamily("rollyard_rollouts_queued", "Rollouts that wait for an attempt.", labels=["stage"])
        running = GaugeMetricFamily("rollyard_rollouts_running", "Rollouts with a live attempt.", labels=["stage"])
        for stage in get_args(Stage):
            queued.add_metric([stage], sum(job[stage].queued for job in jobs))
            running.add_metric([stage], sum(job[stage].running for job in jobs))
        return [queued, running]

    async def _sandboxes(self) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily("rollyard_sandboxes", "Sandboxes, warm ones included.", labels=["state"])
        for state in ("queued", "starting", "running"):
            gauge.add_metric([state], await self._store.sandboxes.records.count(state))
        return gauge

    async def _namespaces(self) -> list[GaugeMetricFamily]:
        meter = self._store.meter
        memory = GaugeMetricFamily("rollyard_namespace_memory_bytes", "What its jobs hold in Redis.", labels=["team"])
        memory_limit = GaugeMetricFamily("rollyard_namespace_memory_limit_bytes", "Its quota, if set.", labels=["team"])
        jobs = GaugeMetricFamily("rollyard_namespace_jobs", "Its jobs, finished ones included.", labels=["team"])
        jobs_limit = GaugeMetricFamily("rollyard_namespace_jobs_limit", "Its quota of jobs, if set.", labels=["team"])
        # The label is not `namespace`, which Prometheus sets to the server's own.
        for namespace, use in (dict.fromkeys(meter.quotas.namespaces, Use()) | await meter.measure()).items():
            quota = meter.quotas.of(namespace)
            memory.add_metric([namespace], use.memory)
            jobs.add_metric([namespace], use.jobs)
            if quota.memory is not None:
                memory_limit.add_metric([namespace], quota.memory)
            if quota.jobs is not None:
                jobs_limit.add_metric([namespace], quota.jobs)
        return [memory, memory_limit, jobs, jobs_limit]

    async def _memory(self) -> list[GaugeMetricFamily]:
        used = GaugeMetricFamily("rollyard_redis_memory_bytes", "Memory that Redis uses.", labels=["shard"])
        limit = GaugeMetricFamily("rollyard_redis_memory_limit_bytes", "Its maxmemory, if set.", labels=["shard"])
        for shard, memory in enumerate(await self._store.link.memory()):
            used.add_metric([str(shard)], memory["used_memory"])
            if memory.get("maxmemory"):
                limit.add_metric([str(shard)], memory["maxmemory"])
        return [used, limit]
