"""Starts the pods' watch and the sandboxes' reconciler, and has kopf give each RolloutJob a controller."""

import asyncio
import itertools
import sys
from typing import Any

import kopf
import uvloop
from pydantic import ValidationError

from rollyard.client.asynchronous import AsyncRolloutStore
from rollyard.common.logs import log_as_json
from rollyard.kube.api import GROUP, PLURAL, VERSION, Cluster, in_cluster
from rollyard.schemas.errors import explain
from rollyard_operator import metrics
from rollyard_operator.controller import JobController
from rollyard_operator.ledger import Ledger
from rollyard_operator.pod_cache import PodCache
from rollyard_operator.sandboxes.reconciler import SandboxReconciler
from rollyard_operator.settings import Settings

# Short, so that an outage shows in the status. Every loop then tries again by itself.
_SERVER_PATIENCE_SECONDS = 5
_METRICS_PORT = 8081
_WATCH_RETRY_SECONDS = 3


def _handlers(settings: Settings, cluster: Cluster, store: AsyncRolloutStore) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    controllers: dict[str, tuple[JobController, asyncio.Task[None]]] = {}
    # Not through kopf, which lists every pod in one request.
    cache = PodCache(cluster, settings.namespaces)
    sandboxes = SandboxReconciler(settings, cluster, cache, store._transport)
    ledger = Ledger(cluster, store, settings)
    loops = [asyncio.create_task(loop) for loop in (cache.run(), sandboxes.run(), ledger.run(controllers))]
    metrics.serve(_METRICS_PORT, lambda: [(job.phase, job.pods.all()) for job, _ in list(controllers.values())])

    @kopf.on.login(registry=registry)
    async def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(event: kopf.RawEvent, **_: Any) -> None:
        resource: Any = event["object"]
        uid = resource["metadata"]["uid"]
        if uid not in controllers:
            controller = JobController(resource, settings, cluster, cache, store, ledger)
            task = asyncio.create_task(controller.run())
            task.add_done_callback(lambda _: controllers.pop(uid))
            controllers[uid] = controller, task
        controllers[uid][0].observe(resource, gone=event["type"] == "DELETED")

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        tasks = [*loops, *(task for _, task in controllers.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.watching.server_timeout = 600
    settings.networking.request_timeout = 30
    # kopf exits when a watch runs out of retries, as it would in a namespace that has been deleted.
    settings.networking.error_backoffs = itertools.repeat(_WATCH_RETRY_SECONDS)
    settings.posting.enabled = False
    settings.scanning.disabled = True
    return settings


async def _serve(settings: Settings) -> None:
    cluster = in_cluster()
    key = settings.admin_key.get_secret_value()
    try:
        async with AsyncRolloutStore.connect(settings.url, key=key, patience=_SERVER_PATIENCE_SECONDS) as store:
            await kopf.operator(
                registry=_handlers(settings, cluster, store),
                settings=_kopf_settings(),
                standalone=True,
                clusterwide=not settings.namespaces,
                namespaces=settings.namespaces,
                liveness_endpoint="http://0.0.0.0:8080/healthz",
            )
    finally:
        await cluster.close()


def main() -> None:
    try:
        settings = Settings()
    except ValidationError as error:
        sys.exit(f"bad ROLLYARD_ variables: {explain(error.errors())}")
    log_as_json(settings.log_level)
    uvloop.run(_serve(settings))


if __name__ == "__main__":
    main()
