"""Finding a cluster's Rollyard server and its key from the kubeconfig."""

import base64
import json
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from rollyard.kube.api import Cluster, KubeError, blocking_cluster, route
from rollyard.kube.forward import forward
from rollyard.kube.proxy import proxy
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError

_SERVER = "app.kubernetes.io/name=rollyard,app.kubernetes.io/component=server"
_KEY_SECRET = "rollyard.dev/key-secret"
_NAMESPACES = "rollyard.dev/namespaces"
_KEY = "admin-key"
# Where the chart says which server has a namespace's jobs. Only those who run the cluster can write there.
_DIRECTORY = "kube-public"


@contextmanager
def cluster_server(context: str | None = None, namespace: str | None = None) -> Iterator[tuple[str, str]]:
    """A loopback URL and a key for the server in `namespace`, or else for the one that has its jobs.

    Whoever may read the admin key gets that. Anybody else acts under their Kubernetes identity, in that namespace.
    The URL lasts for the block, whatever becomes of the server's pods.
    """
    with blocking_cluster(context, namespace) as (cluster, loop):
        held = AsyncExitStack()
        try:
            port, key = loop.wait(_connect(cluster, held))
            yield f"http://127.0.0.1:{port}", key
        finally:
            loop.wait(held.aclose())


async def _connect(cluster: Cluster, held: AsyncExitStack) -> tuple[int, str]:
    published = await _published_service(cluster)
    try:
        service = await (cluster.get(route("services", *published)) if published else _find_service(cluster))
        key = await _read_key(cluster, service)
    except KubeError as error:
        if error.code != ErrorCode.FORBIDDEN:
            raise
        if not published:
            raise RollyardError(f"{error}. {_without_rights(cluster)}", error.code) from None
        # Never to a Service that was found by its labels: anybody with `edit` could make one, and collect tokens.
        return await held.enter_async_context(proxy(cluster, *published))
    listener = await forward(cluster, service)
    held.callback(listener.close)
    return listener.sockets[0].getsockname()[1], key


async def _published_service(cluster: Cluster) -> tuple[str, str] | None:
    """The namespace and name of the Service, if a release with `kubernetesIdentity` has this namespace's jobs."""
    for name in (f"rollyard.{cluster.namespace}", "rollyard"):
        try:
            entry = (await cluster.get(route("configmaps", _DIRECTORY, name))).get("data", {})
        except KubeError as error:
            if error.code not in (ErrorCode.FORBIDDEN, ErrorCode.NOT_FOUND):
                raise
            continue
        if "namespace" in entry and "service" in entry:
            return entry["namespace"], entry["service"]
    return None


def _without_rights(cluster: Cluster) -> str:
    return (
        f"To use your Kubernetes identity, the release that watches namespace {cluster.namespace} needs the chart's"
        " value kubernetesIdentity.enabled. Without it, pass --url and set ROLLYARD_ADMIN_KEY to a team's key"
    )


async def _find_service(cluster: Cluster) -> JsonObject:
    found = await cluster.items(route("services", cluster.namespace), labelSelector=_SERVER)
    searched = f"namespace {cluster.namespace}"
    advice = ""
    if not found:
        try:
            found = await cluster.items(route("services", None), labelSelector=_SERVER)
            searched = "the cluster"
        except KubeError as error:
            if error.code != ErrorCode.FORBIDDEN:
                raise
            advice = f". {_without_rights(cluster)}"
    if not found:
        message = f"no Rollyard server in {searched}: install the chart, or name another context or namespace"
        raise RollyardError(message + advice, ErrorCode.NOT_FOUND)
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
