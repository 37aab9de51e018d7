"""A loopback port that leads to a Service."""

import asyncio
from contextlib import suppress

import aiohttp

from rollyard.kube.api import Cluster, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError

_DATA_CHANNEL = b"\x00"
_CHUNK_BYTES = 1 << 16


async def forward(cluster: Cluster, service: JsonObject) -> asyncio.Server:
    """Each connection looks for a pod afresh, so the port outlives the pods behind it."""
    path, port = await _backend(cluster, service)
    try:
        async with cluster.websocket(path, ports=port):
            pass
    except aiohttp.ClientError as error:
        message = f"cannot forward a port to the Rollyard server (this needs access to pods/portforward): {error}"
        raise RollyardError(message, ErrorCode.UNAVAILABLE) from None

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whatever goes wrong, the caller sees a closed connection and tries again.
        with suppress(RollyardError, aiohttp.ClientError, OSError, asyncio.CancelledError):
            path, port = await _backend(cluster, service)
            async with cluster.websocket(path, ports=port) as socket:
                await _relay(reader, writer, socket)
        writer.close()

    return await asyncio.start_server(serve, "127.0.0.1", 0)


async def _backend(cluster: Cluster, service: JsonObject) -> tuple[str, int]:
    namespace = service["metadata"]["namespace"]
    selector = ",".join(f"{label}={value}" for label, value in service["spec"]["selector"].items())
    target = service["spec"]["ports"][0]["targetPort"]
    for pod in await cluster.items(route("pods", namespace), labelSelector=selector):
        ready = any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))
        if ready and "deletionTimestamp" not in pod["metadata"]:
            return route("pods", namespace, pod["metadata"]["name"], "portforward"), _port_number(pod, target)
    message = f"the Rollyard server has no ready pod: see `kubectl get pods -n {namespace}`"
    raise RollyardError(message, ErrorCode.UNAVAILABLE)


def _port_number(pod: JsonObject, target: int | str) -> int:
    """A Service's `targetPort` is a number, or the name of one of the pod's ports."""
    if isinstance(target, int):
        return target
    for container in pod["spec"]["containers"]:
        for port in container.get("ports", []):
            if port.get("name") == target:
                return int(port["containerPort"])
    raise RollyardError(f"pod {pod['metadata']['name']} has no port named {target}", ErrorCode.UNAVAILABLE)


async def _relay(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, socket: aiohttp.ClientWebSocketResponse
) -> None:
    async def send() -> None:
        while data := await reader.read(_CHUNK_BYTES):
            await socket.send_bytes(_DATA_CHANNEL + data)

    async def receive() -> None:
        # A frame's first byte is its channel, data or errors. Each channel opens with a frame that names the port.
        opened = set()
        async for frame in socket:
            if frame.type != aiohttp.WSMsgType.BINARY:
                return
            channel = frame.data[:1]
            if channel not in opened:
                opened.add(channel)
            elif channel == _DATA_CHANNEL:
                writer.write(frame.data[1:])
                await writer.drain()
            else:
                return

    directions = [asyncio.create_task(send()), asyncio.create_task(receive())]
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
