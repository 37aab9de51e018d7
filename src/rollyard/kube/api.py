"""The API server in plain dictionaries: the client's typed models would drop fields of a user's pod template."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import orjson
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from rollyard.client.loop import LoopThread
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError

GROUP = "rollyard.dev"
VERSION = "v1alpha1"
PLURAL = "rolloutjobs"
_TIMEOUT_SECONDS = 20
_CODES = {status: code for code, status in HTTP_STATUS.items()} | {400: ErrorCode.INVALID, 422: ErrorCode.INVALID}


class KubeError(RollyardError):
    """`reason` is the API server's own word, such as AlreadyExists."""

    def __init__(self, message: str, code: ErrorCode, reason: str = "") -> None:
        super().__init__(message, code)
        self.reason = reason


def route(plural: str, namespace: str | None, *rest: str) -> str:
    """The path of RolloutJobs or of a core resource. No namespace means all of them."""
    root = f"/apis/{GROUP}/{VERSION}" if plural == PLURAL else "/api/v1"
    parts = ("namespaces", namespace, plural, *rest) if namespace else (plural, *rest)
    return root + "".join("/" + quote(part, safe="") for part in parts)


class Cluster:
    """`namespace` is the one that was asked for, or else the context's own."""

    def __init__(self, configuration: Configuration, namespace: str) -> None:
        self._client: Any = ApiClient(configuration)
        self.namespace = namespace

    async def close(self) -> None:
        await self._client.close()

    async def get(self, path: str, **query: Any) -> JsonObject:
        return _parsed(await self.request("GET", path, query=query))

    async def items(self, path: str, **query: Any) -> list[JsonObject]:
        return list((await self.get(path, **query))["items"])

    async def create(self, path: str, body: JsonObject) -> JsonObject:
        return _parsed(await self.request("POST", path, body, {"fieldValidation": "Strict"}))

    async def patch(self, path: str, body: JsonObject) -> JsonObject:
        return _parsed(await self.request("PATCH", path, body))

    async def delete(self, path: str, uid: str, grace_seconds: int | None = None) -> None:
        """Does nothing if the object is gone, or if another has taken its name."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            await self.request("DELETE", path, options | {"gracePeriodSeconds": grace_seconds})
        except KubeError as error:
            if error.code not in (ErrorCode.NOT_FOUND, ErrorCode.CONFLICT):
                raise

    async def request(
        self, method: str, path: str, body: JsonObject | None = None, query: Mapping[str, Any] | None = None
    ) -> bytes:
        url, headers = await self._address(path, query or {})
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_SECONDS)
            content: bytes = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"cannot reach Kubernetes at {self._client.configuration.host}: {str(error) or 'timed out'}"
            raise KubeError(message, ErrorCode.UNAVAILABLE) from None
        if response.status < 300:
            return content
        try:
            status = _parsed(content)
        except ValueError:
            status = {}
        message = status.get("message") or f"Kubernetes answered {response.status} to {method} {path}"
        raise KubeError(message, _CODES.get(response.status, ErrorCode.UNAVAILABLE), status.get("reason", ""))

    @asynccontextmanager
    async def websocket(self, path: str, **query: Any) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        url, headers = await self._address(path, query)
        rest = self._client.rest_client
        async with (
            aiohttp.ClientSession(trust_env=True) as session,
            session.ws_connect(
                url,
                headers=headers,
                protocols=["v4.channel.k8s.io"],
                ssl=rest.ssl_context,
                server_hostname=self._client.configuration.tls_server_name,
                proxy=rest.proxy,
            ) as socket,
        ):
            yield socket

    async def _address(self, path: str, query: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        _, url, headers, *_ = await self._client.param_serialize("GET", path, auth_settings=["BearerToken"])
        if query:
            url += "?" + urlencode(query)
        return url, headers


def _parsed(content: bytes) -> JsonObject:
    return dict(orjson.loads(content))


def in_cluster() -> Cluster:
    configuration = Configuration()
    config.load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    return Cluster(configuration, "")


async def from_kubeconfig(context: str | None, namespace: str | None) -> Cluster:
    configuration = Configuration()
    try:
        loader = await config.load_kube_config(  # type: ignore[no-untyped-call]
            context=context, client_configuration=configuration, persist_config=False
        )
        return Cluster(configuration, namespace or loader.current_context["context"].get("namespace") or "default")
    except Exception as error:  # The loader lets through whatever a bad file or a credential plugin raises.
        which = f"context {context!r}" if context else "current context"
        raise RollyardError(f"cannot use the kubeconfig's {which}: {error}", ErrorCode.NOT_FOUND) from None


@contextmanager
def blocking_cluster(context: str | None, namespace: str | None) -> Iterator[tuple[Cluster, LoopThread]]:
    loop = LoopThread()
    cluster = None
    try:
        cluster = loop.wait(from_kubeconfig(context, namespace))
        yield cluster, loop
    finally:
        loop.close(cluster.close if cluster else None)
