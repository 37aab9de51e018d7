"""The API server in plain dictionaries: the client's typed models would drop fields of a user's pod template."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import aiohttp
import orjson

from rollyard.client.loop import LoopThread
from rollyard.kube.login import Login, kubeconfig_login, pod_login
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError

GROUP = "rollyard.dev"
VERSION = "v1alpha1"
PLURAL = "rolloutjobs"
_TIMEOUT_SECONDS = 20
_PAGE_SIZE = 250
_LIST_TRIES = 3
# Short, since a connection that has died without a word is noticed only once its watch should have ended.
_WATCH_SECONDS = 60
_CODES = {status: code for code, status in HTTP_STATUS.items()} | {400: ErrorCode.INVALID, 422: ErrorCode.INVALID}


class KubeError(RollyardError):
    """`reason` is the API server's own word, such as AlreadyExists."""

    def __init__(self, message: str, code: ErrorCode, reason: str = "") -> None:
        super().__init__(message, code)
        self.reason = reason


class VersionExpired(KubeError):
    """The API server no longer has the version that a page or a watch was to go on from. List again."""


class Listing(NamedTuple):
    items: list[JsonObject]
    version: str
    """A watch from here shows every later change."""


def route(plural: str, namespace: str | None, *rest: str) -> str:
    """The path of RolloutJobs or of a core resource. No namespace means all of them."""
    root = f"/apis/{GROUP}/{VERSION}" if plural == PLURAL else "/api/v1"
    parts = ("namespaces", namespace, plural, *rest) if namespace else (plural, *rest)
    return root + "".join("/" + quote(part, safe="") for part in parts)


class Cluster:
    """`namespace` is the one that was asked for, or else the context's own."""

    def __init__(self, login: Login, namespace: str) -> None:
        self.login = login
        self._session: aiohttp.ClientSession | None = None
        self.namespace = namespace

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def get(self, path: str, **query: Any) -> JsonObject:
        return _parsed(await self.request("GET", path, query=query))

    async def items(self, path: str, **query: Any) -> list[JsonObject]:
        return (await self.listing(path, lambda item: item, **query)).items

    async def listing(self, path: str, trim: Callable[[JsonObject], JsonObject], **query: Any) -> Listing:
        """Read a page at a time, keeping only what `trim` returns of each item."""
        for _ in range(_LIST_TRIES - 1):
            with suppress(VersionExpired):
                return await self._read_pages(path, trim, query)
        return await self._read_pages(path, trim, query)

    async def _read_pages(self, path: str, trim: Callable[[JsonObject], JsonObject], query: JsonObject) -> Listing:
        items: list[JsonObject] = []
        while True:
            page = await self.get(path, limit=_PAGE_SIZE, **query)
            items += map(trim, page["items"])
            if not (token := page["metadata"].get("continue")):
                return Listing(items, page["metadata"]["resourceVersion"])
            query = query | {"continue": token}

    async def watch(self, path: str, version: str, **query: Any) -> AsyncIterator[JsonObject]:
        """The events after `version`, bookmarks included, for about a minute."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        url = self._url(path, query | {"resourceVersion": version})
        credentials = await self.login.credentials()
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + _TIMEOUT_SECONDS, connect=_TIMEOUT_SECONDS)
        with self.reaching():
            # A session of its own, so that many watches cannot take all of the client's connections.
            async with (
                aiohttp.ClientSession(trust_env=True, timeout=timeout) as session,
                session.get(url, headers=await credentials.headers(), **credentials.connection) as response,
            ):
                if response.status >= 300:
                    raise _refusal(response.status, await response.read(), f"a watch of {path}")
                # A line can be longer than aiohttp's own reader of lines allows.
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for event in map(_parsed, lines):
                        if event["type"] == "ERROR":
                            status = event["object"]
                            raise _refusal(status.get("code", 500), orjson.dumps(status), f"a watch of {path}")
                        yield event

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
        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
            self._session = aiohttp.ClientSession(trust_env=True, timeout=timeout, headers={"User-Agent": "rollyard"})
        url = self._url(path, query or {})
        data = None if body is None else json.dumps(body)
        media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        for is_first_try in (True, False):
            credentials = await self.login.credentials()
            headers = await credentials.headers() | {"Content-Type": media_type}
            with self.reaching():
                response = await self._session.request(
                    method, url, data=data, headers=headers, **credentials.connection
                )
                content = await response.read()
            # A token may end before the time that it came with, or come with none.
            if not (
                is_first_try and response.status == HTTPStatus.UNAUTHORIZED and await self.login.replace(credentials)
            ):
                break
        if response.status >= 300:
            raise _refusal(response.status, content, f"{method} {path}")
        return content

    @asynccontextmanager
    async def websocket(self, path: str, **query: Any) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        credentials = await self.login.credentials()
        url = self._url(path, query)
        headers = await credentials.headers()
        async with (
            aiohttp.ClientSession(trust_env=True) as session,
            session.ws_connect(
                url, headers=headers, protocols=["v4.channel.k8s.io"], **credentials.connection
            ) as socket,
        ):
            yield socket

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"cannot reach Kubernetes at {self.login.host}: {str(error) or 'timed out'}"
            raise KubeError(message, ErrorCode.UNAVAILABLE) from None

    def _url(self, path: str, query: Mapping[str, Any]) -> str:
        return self.login.host + path + ("?" + urlencode(query) if query else "")


def _parsed(content: bytes) -> JsonObject:
    return dict(orjson.loads(content))


def _refusal(http_status: int, content: bytes, request: str) -> KubeError:
    try:
        status = _parsed(content)
    except ValueError:
        status = {}
    message = status.get("message") or f"Kubernetes answered {http_status} to {request}"
    if http_status == HTTPStatus.UNAUTHORIZED:
        message = f"Kubernetes does not accept these credentials ({message}): log in to the cluster again"
    if http_status == HTTPStatus.GONE:
        return VersionExpired(message, ErrorCode.UNAVAILABLE, status.get("reason", ""))
    return KubeError(message, _CODES.get(http_status, ErrorCode.UNAVAILABLE), status.get("reason", ""))


def in_cluster() -> Cluster:
    return Cluster(pod_login(), "")


async def from_kubeconfig(context: str | None, namespace: str | None) -> Cluster:
    login, own_namespace = await kubeconfig_login(context)
    return Cluster(login, namespace or own_namespace)


@contextmanager
def blocking_cluster(context: str | None, namespace: str | None) -> Iterator[tuple[Cluster, LoopThread]]:
    loop = LoopThread()
    cluster = None
    try:
        cluster = loop.wait(from_kubeconfig(context, namespace))
        yield cluster, loop
    finally:
        loop.close(cluster.close if cluster else None)
