"""A model server that answers in vLLM's shape and costs almost nothing. It runs in a process of its own."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import orjson
import uvloop
from aiohttp import web

from benchmarks.gateway.workload import MODEL, SHAPES, Call, stream
from benchmarks.harness import ROOT, accepts, background, free_port, wait_until
from rollyard.local.network import LOOPBACK
from rollyard.schemas.errors import RollyardError


class _Model:
    in_flight = 0
    peak = 0

    async def answer(self, request: web.BaseRequest) -> web.Response:
        match request.path:
            case "/v1/chat/completions":
                return await self._complete(Call.of(orjson.loads(await request.read())))
            case "/v1/models":
                return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})
            case "/peak":
                peak = self.peak
                self.peak = 0
                return web.json_response(peak)
        return web.Response(status=404)

    async def _complete(self, call: Call) -> web.Response:
        if seconds := SHAPES[call.part].model_seconds:
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            try:
                await asyncio.sleep(seconds)
            finally:
                self.in_flight -= 1
        return web.Response(body=call.reply(), content_type="application/json")


async def _serve(port: int) -> None:
    stream()
    # A collection over thousands of calls in flight would count as the proxy's delay.
    gc.set_threshold(1_000_000)
    handler = web.Server(_Model().answer, access_log=None)
    server = await asyncio.get_running_loop().create_server(handler, LOOPBACK, port, backlog=4096)
    await server.serve_forever()


@contextmanager
def running() -> Iterator[str]:
    """The server's URL. Its `/peak` gives the most slow calls that were in flight at once since it was last asked."""
    port = free_port()
    with background([sys.executable, "-m", __name__, str(port)], cwd=ROOT) as process:
        wait_until(lambda: process.poll() is not None or accepts(LOOPBACK, port), "the model server")
        if process.poll() is not None:
            raise RollyardError("the model server exited: see its output above")
        yield f"http://{LOOPBACK}:{port}"


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
