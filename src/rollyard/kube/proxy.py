"""A loopback port that leads to the server through the API server's proxy, under the kubeconfig's identity.

The proxy needs a right to one Service, where a port-forward needs one to every pod of its namespace. Callers hold a key
made for this port alone, which is exchanged here for the current token. So no client and no browser holds the token.
"""

import asyncio
import hmac
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import aiohttp
import orjson
from aiohttp import web
from yarl import URL

from rollyard.common.viewer import ONLY_READ_HEADER, viewer_key
from rollyard.kube.api import Cluster, route
from rollyard.kube.login import Credentials
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, ErrorReply, Problem, RollyardError

# No other, since the API server would obey one such as Impersonate-User.
_REQUEST_HEADERS = ("accept", "accept-encoding", "content-type", "content-length", "if-none-match", "range")
_HOP_HEADERS = ("connection", "keep-alive", "transfer-encoding")
_LASTING_REFUSALS = {401: ErrorCode.UNAUTHORIZED, 403: ErrorCode.FORBIDDEN, 404: ErrorCode.NOT_FOUND}
_Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


@asynccontextmanager
async def proxy(cluster: Cluster, namespace: str, service: str) -> AsyncIterator[tuple[int, str]]:
    """Gives the port and its key."""
    async with aiohttp.ClientSession(
        trust_env=True,
        auto_decompress=False,
        skip_auto_headers=["accept-encoding"],
        timeout=aiohttp.ClientTimeout(sock_connect=20),
        connector=aiohttp.TCPConnector(limit=0),
    ) as session:
        relay = _Relay(cluster, session, route("services", namespace, service) + ":http/proxy")
        await relay.proof(await cluster.login.credentials())
        server = web.Server(relay.handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield runner.addresses[0][1], relay.key
        finally:
            await runner.cleanup()


class _Relay:
    def __init__(self, cluster: Cluster, session: aiohttp.ClientSession, root: str) -> None:
        self._cluster = cluster
        self._session = session
        self._root = cluster.login.host + root
        self.key = secrets.token_hex(24)

    async def proof(self, credentials: Credentials) -> str:
        """What tells the server who we are."""
        if proof := await credentials.token() or os.environ.get("ROLLYARD_ADMIN_KEY"):
            return proof
        message = (
            "this kubeconfig has a client certificate and no token, and only a token can show Rollyard's server who you"
            " are. Set ROLLYARD_ADMIN_KEY to a team's key, or to the output of"
            f" `kubectl create token SERVICE_ACCOUNT -n {self._cluster.namespace} --audience rollyard`"
        )
        raise RollyardError(message, ErrorCode.UNAUTHORIZED)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            with self._cluster.reaching():
                return await self._pass_on(request)
        except RollyardError as error:
            reply = ErrorReply(error=Problem(code=error.code, message=str(error)))
            return web.json_response(text=reply.model_dump_json(), status=HTTP_STATUS[error.code])

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        # Such a path could lead out of the proxy, to the rest of the API server.
        if not request.path.startswith("/") or ".." in request.path.split("/"):
            raise RollyardError(f"there is no route {request.path}", ErrorCode.NOT_FOUND)
        url = URL(self._root + request.rel_url.raw_path_qs, encoded=True)
        credentials = await self._cluster.login.credentials()
        headers = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
        headers |= await credentials.headers()
        key = request.headers.get("authorization", "").partition(" ")[2]
        is_viewer = _same(key, viewer_key(self.key))
        if is_viewer:
            headers[ONLY_READ_HEADER] = "true"
        is_ours = is_viewer or _same(key, self.key)
        if is_ours:
            key = await self.proof(credentials)
            if "namespace" not in url.query:
                url = url.extend_query(namespace=self._cluster.namespace)
        # The API server keeps Authorization to itself.
        headers["x-api-key"] = key
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await self._pass_on_websocket(request, url, headers, credentials)
        data = request.content if request.body_exists else None
        async with self._session.request(
            request.method, url, data=data, headers=headers, allow_redirects=False, **credentials.connection
        ) as answer:
            if answer.ok:
                return await _stream(request, answer)
            content = await answer.read()
        refusal = _refusal_by_kubernetes(answer.status, content)
        if refusal or is_ours:
            await self._replace_if_refused(answer.status, credentials)
        if refusal:
            raise refusal
        return web.Response(status=answer.status, body=content, headers=_end_to_end(answer.headers))

    async def _replace_if_refused(self, status: int, credentials: Credentials) -> None:
        if status == HTTPStatus.UNAUTHORIZED and await self._cluster.login.replace(credentials):
            # The body has been used up, so it is the caller who must send it again.
            raise RollyardError("the kubeconfig's token has just been renewed: try again", ErrorCode.UNAVAILABLE)

    async def _pass_on_websocket(
        self, request: web.BaseRequest, url: URL, headers: Mapping[str, str], credentials: Credentials
    ) -> web.StreamResponse:
        try:
            far = await self._session.ws_connect(url, headers=headers, **credentials.connection)
        except aiohttp.WSServerHandshakeError as error:
            await self._replace_if_refused(error.status, credentials)
            return web.Response(status=error.status)
        async with far:
            near = web.WebSocketResponse()
            await near.prepare(request)
            await asyncio.gather(_copy_messages(near, far), _copy_messages(far, near))
        return near


def _refusal_by_kubernetes(status: int, content: bytes) -> RollyardError | None:
    with suppress(ValueError, KeyError, TypeError):
        body = orjson.loads(content)
        if body["kind"] == "Status":
            message = f"Kubernetes did not pass the request to Rollyard's server: {body['message']}"
            return RollyardError(message, _LASTING_REFUSALS.get(status, ErrorCode.UNAVAILABLE))
    return None


async def _stream(request: web.BaseRequest, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    reply = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
    try:
        await reply.prepare(request)
        async for chunk in answer.content.iter_any():
            await reply.write(chunk)
    except (aiohttp.ClientError, OSError):
        # Half a reply must not pass for a whole one.
        if request.transport:
            request.transport.abort()
    return reply


async def _copy_messages(source: _Socket, sink: _Socket) -> None:
    with suppress(aiohttp.ClientError, OSError):
        async for message in source:
            if message.type == aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
            elif message.type == aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
    # The code says whether the connection was cut. The one for a lost connection cannot itself be sent.
    was_lost = source.close_code in (None, 0, aiohttp.WSCloseCode.ABNORMAL_CLOSURE)
    await sink.close(code=aiohttp.WSCloseCode.GOING_AWAY if was_lost else source.close_code or 0)


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_HEADERS}


def _same(given: str, key: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, key)
