"""Reaching the server with no right to its key. tests/e2e/test_identity.py does so through a real API server."""

import asyncio
from contextlib import ExitStack

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from rollyard.common.viewer import ONLY_READ_HEADER, viewer_key
from rollyard.kube.discovery import cluster_server
from rollyard.schemas.errors import RollyardError

ENTRY = "/api/v1/namespaces/kube-public/configmaps/rollyard.team-a"
PROXY = "/api/v1/namespaces/rl/services/rollyard-server:http/proxy"


async def echo(request):
    return web.Response(body=await request.read())


@pytest.fixture
async def connect(api_server):
    api_server.objects[ENTRY] = {"data": {"namespace": "rl", "service": "rollyard-server"}}
    api_server.behind_proxy = echo
    held = ExitStack()
    yield lambda: asyncio.to_thread(held.enter_context, cluster_server())
    await asyncio.to_thread(held.close)


async def send(url, key, headers=None, data=None):
    headers = {"authorization": f"Bearer {key}"} | (headers or {})
    async with aiohttp.request("POST", URL(url, encoded=True), headers=headers, data=data) as reply:
        return reply.status, await reply.read()


async def test_the_ports_key_is_exchanged_for_the_token_and_the_namespace(api_server, connect):
    url, key = await connect()
    body = bytes(range(256)) * 2000
    assert await send(f"{url}/v1/jobs?a=b%26c", key, {"Impersonate-User": "root"}, body) == (200, body)
    passed = api_server.requests[-1]
    assert (passed.path, dict(passed.query)) == (f"{PROXY}/v1/jobs", {"a": "b&c", "namespace": "team-a"})
    assert passed.headers["x-api-key"] == api_server.tokens[-1] != key
    assert "Impersonate-User" not in passed.headers
    assert ONLY_READ_HEADER not in passed.headers


async def test_a_browser_can_only_read_and_other_keys_get_no_token(api_server, connect):
    url, key = await connect()
    await send(f"{url}/v1/jobs", viewer_key(key))
    assert ONLY_READ_HEADER in api_server.requests[-1].headers
    for other in ("a-sandbox-key", ""):
        await send(f"{url}/v1/jobs", other)
        assert api_server.requests[-1].headers["x-api-key"] == other


@pytest.mark.parametrize("path", ["/../../secrets", "/v1/%2e%2e/%2E%2E/x", "/v1%2f..%2fx"])
async def test_no_path_leads_out_of_the_proxy(api_server, connect, path):
    url, key = await connect()
    before = len(api_server.requests)
    assert (await send(url + path, key))[0] == 404
    assert len(api_server.requests) == before


async def test_a_refused_token_is_renewed_for_the_next_try(api_server, connect):
    url, key = await connect()
    api_server.revoke()
    assert [(await send(f"{url}/v1/jobs", key))[0] for _ in range(2)] == [503, 200]


async def test_a_wrong_key_renews_nothing_and_a_token_that_stays_refused_is_not_an_outage(api_server, connect):
    async def refuse(_):
        return web.json_response({"error": {"code": "unauthorized", "message": "this key is wrong"}}, status=401)

    api_server.behind_proxy = refuse
    url, key = await connect()
    assert [(await send(f"{url}/v1/jobs", each))[0] for each in ("wrong", key, key, key)] == [401, 503, 401, 401]
    assert api_server.runs == 2


async def test_a_service_with_no_pod_is_an_outage(api_server, connect):
    async def no_pod(_):
        return web.json_response({"kind": "Status", "message": "no endpoints available"}, status=500)

    api_server.behind_proxy = no_pod
    url, key = await connect()
    code, content = await send(f"{url}/v1/jobs", key)
    assert code == 503
    assert b"no endpoints available" in content


async def test_half_a_reply_does_not_pass_for_a_whole_one(api_server, connect):
    async def cut(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(b"half")
        request.transport.close()
        return reply

    api_server.behind_proxy = cut
    url, key = await connect()
    with pytest.raises(aiohttp.ClientError):
        await send(f"{url}/v1/jobs", key)


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_websocket_passes_and_so_does_how_it_ended(api_server, connect, is_cut):
    async def answer_once(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_bytes(await socket.receive_bytes() + b"!")
        if is_cut:
            request.transport.close()
        return socket

    api_server.behind_proxy = answer_once
    url, _ = await connect()
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/v1/port") as socket:
        await socket.send_bytes(b"hello")
        assert await socket.receive_bytes() == b"hello!"
        assert (await socket.receive()).data == (1001 if is_cut else 1000)


async def test_a_kubeconfig_with_no_token_needs_a_key(api_server, connect, monkeypatch):
    api_server.write_kubeconfig({})
    with pytest.raises(RollyardError, match=r"client certificate.*kubectl create token"):
        await connect()
    monkeypatch.setenv("ROLLYARD_ADMIN_KEY", "a-teams-key")
    url, key = await connect()
    await send(f"{url}/v1/jobs", key)
    assert api_server.requests[-1].headers["x-api-key"] == "a-teams-key"


async def test_a_service_that_only_has_the_labels_gets_no_token(api_server, connect):
    del api_server.objects[ENTRY]
    metadata = {"namespace": "team-a", "name": "lookalike", "annotations": {"rollyard.dev/key-secret": "keys"}}
    listing = {"items": [{"metadata": metadata}], "metadata": {"resourceVersion": "1"}}
    api_server.objects["/api/v1/namespaces/team-a/services"] = listing
    with pytest.raises(RollyardError, match=r"kubernetesIdentity\.enabled"):
        await connect()
    assert not any("lookalike" in request.path for request in api_server.requests)
