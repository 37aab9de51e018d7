"""Finding a cluster's Rollyard server and its key from the kubeconfig."""

import asyncio
import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager

from rollyard.kube.api import Cluster, KubeError, blocking_cluster, route
from rollyard.kube.forward import forward
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError

_SERVER = "app.kubernetes.io/name=rollyard,app.kubernetes.io/component=server"
_KEY_SECRET = "rollyard.dev/key-secret"
_NAMESPACES = "rollyard.dev/namespaces"
_KEY = "admin-key"


@contextmanager
def cluster_server(context: str | None = None, namespace: str | None = None) -> Iterator[tuple[str, str]]:
    """A loopback URL and the admin key of the server in `namespace`, or else of the one that has its jobs."""
    with blocking_cluster(context, namespace) as (cluster, loop):
        service = loop.wait(_find_service(cluster))
        key = loop.wait(_read_key(cluster, service))
        listener = loop.wait(forward(cluster, service))
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", key
        finally:
            loop.wait(_close(listener))


async def _close(listener: asyncio.Server) -> None:
    listener.close()


async def _find_service(cluster: Cluster) -> JsonObject:
    found = await cluster.items(route("services", cluster.namespace), labelSelector=_SERVER)
    searched = f"namespace {cluster.namespace}"
    if not found:
        try:
            found = await cluster.items(route("services", None), labelSelector=_SERVER)
            searched = "the cluster"
        except KubeError as error:
            if error.code != ErrorCode.FORBIDDEN:
                raise
    if not found:
        message = f"no Rollyard server in {searched}: install the chart, or name another context or namespace"
        raise RollyardError(message, ErrorCode.NOT_FOUND)
    found = [service for service in found if _watches(service, cluster.namespace)] or found
    if len(found) > 1:
        names = ", ".join("{namespace}/{name}".format_map(service["metadata"]) for service in found)
        raise RollyardError(f"several Rollyard servers in {searched} ({names}): name a namespace that has one")
    return found[0]


def _watches(service: JsonObject, namespace: str) -> bool:
    """Whether the release's operator runs the namespace's jobs. An empty list means every namespace."""
    listed = service["metadata"].get("annotations", {}).get(_NAMESPACES)
    if listed is None:
        return False
    namespaces = json.loads(listed)
    return not namespaces or namespace in namespaces


async def _read_key(cluster: Cluster, service: JsonObject) -> str:
    metadata = service["metadata"]
    name = metadata.get("annotations", {}).get(_KEY_SECRET)
    if not name:
        raise RollyardError(f"Service {metadata['name']} lacks the annotation {_KEY_SECRET}, which names its key")
    data = (await cluster.get(route("secrets", metadata["namespace"], name))).get("data", {})
    if _KEY not in data:
        raise RollyardError(f"Secret {name} in namespace {metadata['namespace']} has no {_KEY}")
    return base64.b64decode(data[_KEY]).decode().strip()
