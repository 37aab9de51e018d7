"""A loopback TCP proxy that spreads connections over its targets, and can lose their replies."""

import asyncio
import random


class Proxy:
    def __init__(self, ports, seed):
        self.dropping = 0.0
        """The share of replies at which a connection is cut. By then the target has done what it was asked."""
        self.dropped = 0
        self.delay_seconds = 0
        """How long each reply is held."""
        self.dice = random.Random(seed)
        self.ports = ports
        self.ends = set()

    async def __aenter__(self):
        self._server = await asyncio.get_running_loop().create_server(lambda: _Caller(self), "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for end in list(self.ends):
            end.transport.abort()


class _End(asyncio.Protocol):
    def __init__(self, proxy, other=None):
        self.proxy, self.other = proxy, other

    def connection_made(self, transport):
        self.transport = transport
        self.proxy.ends.add(self)

    def data_received(self, data):
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def connection_lost(self, _):
        self.proxy.ends.discard(self)
        if self.other:
            self.other.transport.close()


class _Caller(_End):
    def connection_made(self, transport):
        super().connection_made(transport)
        self._early = []
        self._connecting = asyncio.create_task(self._connect())

    def data_received(self, data):
        if self.other:
            super().data_received(data)
        else:
            self._early.append(data)

    async def _connect(self):
        loop, proxy = asyncio.get_running_loop(), self.proxy
        for port in proxy.dice.sample(proxy.ports, len(proxy.ports)):
            try:
                transport, self.other = await loop.create_connection(lambda: _Target(proxy, self), "127.0.0.1", port)
            except OSError:
                continue
            self.data_received(b"".join(self._early))
            if self.transport.is_closing():
                transport.close()
            return
        self.transport.abort()


class _Target(_End):
    def data_received(self, data):
        if self.proxy.dropping and self.proxy.dice.random() < self.proxy.dropping:
            self.proxy.dropped += 1
            self.transport.abort()
        elif self.proxy.delay_seconds:
            asyncio.get_running_loop().call_later(self.proxy.delay_seconds, super().data_received, data)
        else:
            super().data_received(data)
