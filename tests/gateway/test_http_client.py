"""The client for model servers, against a server that sends exactly the bytes that a test gives it."""

import asyncio
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from rollyard.gateway import http_client
from rollyard.gateway.endpoint import Endpoint, Unreachable
from rollyard.gateway.http_client import HttpClient
from tests.support.upstream import registered

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n"


@asynccontextmanager
async def serving(*replies, hangs_up=False, tls=None):
    """Each request gets the next of the replies."""
    waiting = list(replies)
    seen = SimpleNamespace(heads=[], connections=0, closed=asyncio.Event())

    async def answer(reader, writer):
        seen.connections += 1
        with closing(writer):
            try:
                while True:
                    seen.heads.append(await reader.readuntil(b"\r\n\r\n"))
                    await reader.readexactly(2 if seen.heads[-1].startswith(b"POST") else 0)
                    writer.write(waiting.pop(0))
                    if hangs_up:
                        return
            except (asyncio.IncompleteReadError, OSError):
                seen.closed.set()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        url = f"{'https' if tls else 'http'}://localhost:{server.sockets[0].getsockname()[1]}/v1"
        seen.url, seen.address = url, server.sockets[0].getsockname()
        seen.client = HttpClient(url)
        seen.send = lambda key=None: seen.client.request("POST", f"{url}/a b", key, b"{}")
        yield seen
        seen.client.close("the test is over")


async def read(server, key=None):
    with closing(await server.send(key)) as response:
        return await response.read()


@pytest.mark.parametrize("reply", [HELLO, CHUNKED + b"3\r\nllo\r\n0\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n" + HELLO])
async def test_requests_in_turn_share_a_connection(reply):
    async with serving(reply, reply) as server:
        assert [await read(server, "k"), await read(server)] == [b"hello", b"hello"]
    assert server.connections == 1
    assert server.heads[0].startswith(b"POST /v1/a%20b HTTP/1.1\r\n")
    assert [b"authorization: Bearer k\r\n" in head for head in server.heads] == [True, False]


@pytest.mark.parametrize("head", [OK, OK + b"connection: close\r\ncontent-length: 5\r\n"])
async def test_a_server_may_close_after_each_reply(head):
    async with serving(head + b"\r\nhello", head + b"\r\nagain", hangs_up=True) as server:
        assert [await read(server), await read(server)] == [b"hello", b"again"]


@pytest.mark.parametrize("reply", [b"", OK, HELLO[:-1], CHUNKED, b"SSH-2.0\r\n"])
async def test_a_reply_that_is_cut_short_or_is_not_http_is_an_error(reply):
    async with serving(reply, hangs_up=True) as server:
        with pytest.raises(ConnectionError):
            await read(server)


async def test_a_reply_too_many_is_not_given_to_the_next_request():
    async with serving(HELLO + HELLO.replace(b"hello", b"extra"), HELLO) as server:
        assert [await read(server), await read(server)] == [b"hello", b"hello"]
    assert server.connections == 2


async def test_giving_up_on_a_stream_closes_its_connection():
    async with serving(CHUNKED) as server:
        with closing(await server.send()) as response:
            assert await anext(response.stream()) == b"he"
        await server.closed.wait()


async def test_closing_the_client_fails_only_what_is_in_flight():
    async with serving(CHUNKED, HELLO) as server:
        response = await server.send()
        await response.read_head()
        server.client.close("it hung")
        with pytest.raises(ConnectionError, match="it hung"):
            await response.read()
        assert await read(server) == b"hello"


async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(http_client, "_IDLE_SECONDS", 0)
    async with serving(HELLO) as server:
        await read(server)
        await server.closed.wait()


def resolve_to(monkeypatch, *addresses):
    async def look_up(*_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address) for address in addresses]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)


async def test_connections_are_spread_over_a_names_addresses(monkeypatch):
    async with serving(HELLO, HELLO) as one, serving(HELLO, HELLO) as other:
        resolve_to(monkeypatch, one.address, other.address)
        assert await asyncio.gather(*(read(one) for _ in range(4))) == [b"hello"] * 4
    assert (one.connections, other.connections) == (2, 2)


async def test_an_address_that_never_answers_is_passed_over(monkeypatch):
    loop, silent = asyncio.get_running_loop(), ("127.0.0.1", 1)
    connect = loop.sock_connect

    async def connect_unless_silent(sock, address):
        await (asyncio.Event().wait() if address == silent else connect(sock, address))

    async with serving(HELLO) as server:
        resolve_to(monkeypatch, silent, server.address)
        monkeypatch.setattr(loop, "sock_connect", connect_unless_silent)
        assert await read(server) == b"hello"


async def test_a_listing_is_asked_for_again_if_its_connection_breaks_but_a_call_is_not():
    async with serving(b"", OK + b'\r\n{"data": [{"id": "base"}]}', b"", HELLO, hangs_up=True) as server:
        endpoint, model = Endpoint(server.url), registered(server.url)
        assert list(await endpoint.list_models(model)) == ["base"]
        with pytest.raises(Unreachable):
            await endpoint.post(model, server.url, b"{}")
    assert [head.split()[0] for head in server.heads] == [b"GET", b"GET", b"POST"]


async def test_an_event_may_be_longer_than_any_one_read():
    long = b"7" * 1_000_000
    async with serving(OK + b"\r\ndata: %b\r\n\r\ndata: 8\n\ndata: [DONE]\n\n" % long, hangs_up=True) as server:
        events = Endpoint(server.url).stream(registered(server.url), server.url, b"{}")
        assert [event async for event in events] == [long, b"8"]


async def test_a_key_with_a_line_break_is_not_sent():
    async with serving() as server:
        with pytest.raises(ConnectionError, match="line break"):
            await read(server, "k\r\nx-other: 1")
    assert server.connections == 0


async def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    both = tmp_path / "localhost.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=localhost"
    subprocess.run([*command.split(), "-keyout", both, "-out", both], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(both)
    async with serving(HELLO, tls=tls) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            await read(server)
        monkeypatch.setattr(http_client, "_tls_context", lambda: ssl.create_default_context(cafile=both))
        assert await read(server) == b"hello"
