"""The two measurements. Every command's output is checked."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable

from benchmarks.harness import settle, wait_until
from benchmarks.rollouts.cluster import CONTEXT, Namespace
from rollyard import AsyncRolloutStore, RolloutStore, RollyardError
from rollyard.kube.api import Cluster, from_kubeconfig, route
from rollyard_operator.pod_parts import SANDBOX_LABEL

IMAGE = "python:3.12-slim"
WARM = 2
OURS = "Rollyard"
PEER = "Kubernetes exec API"
_COMMAND = "uname"
_OUTPUT = "Linux\n"
_STDOUT_CHANNEL = 1
_STATUS_CHANNEL = 3

Run = Callable[[], Awaitable[str]]


async def command_rates(url: str, key: str, namespace: Namespace, at_once: int, seconds: float) -> dict[str, float]:
    """Commands a second in one new sandbox, by way of each."""
    cluster = await from_kubeconfig(CONTEXT, namespace.name)
    try:
        async with AsyncRolloutStore.connect(url, key=key) as store, store.sandbox(IMAGE) as sandbox:
            await asyncio.to_thread(_wait_for_pods, namespace, WARM + 1)
            [pod] = await cluster.items(route("pods", namespace.name), labelSelector=f"{SANDBOX_LABEL}={sandbox.id}")

            async def ours() -> str:
                result = await sandbox.exec([_COMMAND])
                return result.stdout if result.exit_code == 0 else repr(result)

            async def peer() -> str:
                return await _kubernetes_exec(cluster, pod["metadata"]["name"])

            return {OURS: await _rate(ours, at_once, seconds), PEER: await _rate(peer, at_once, seconds)}
    finally:
        await cluster.close()


async def _kubernetes_exec(cluster: Cluster, pod: str) -> str:
    """The API takes a new WebSocket for each command. The first byte of a frame is its channel."""
    channels = dict.fromkeys(range(_STATUS_CHANNEL + 1), b"")
    path = route("pods", cluster.namespace, pod, "exec")
    async with cluster.websocket(path, command=_COMMAND, stdout="true", stderr="true") as socket:
        async for frame in socket:
            channels[frame.data[0]] += frame.data[1:]
            if channels[_STATUS_CHANNEL]:
                break
    status = json.loads(channels[_STATUS_CHANNEL] or "{}")
    return channels[_STDOUT_CHANNEL].decode() if status.get("status") == "Success" else repr(status)


async def _rate(run: Run, at_once: int, seconds: float) -> float:
    async def keep_running(until: float) -> int:
        count = 0
        while time.monotonic() < until:
            _check(await run())
            count += 1
        return count

    await keep_running(time.monotonic() + seconds / 10)
    await asyncio.to_thread(settle)
    started = time.monotonic()
    counts = await asyncio.gather(*(keep_running(started + seconds) for _ in range(at_once)))
    return sum(counts) / (time.monotonic() - started)


def warm_start(store: RolloutStore, namespace: Namespace) -> float:
    """Seconds from asking a full pool for a sandbox to the result of its first command."""
    warm = _wait_for_pods(namespace, WARM)
    settle()
    started = time.monotonic()
    with store.sandbox(IMAGE) as sandbox:
        result = sandbox.exec([_COMMAND])
        seconds = time.monotonic() - started
    _check(result.stdout)
    if sandbox.id not in warm:
        raise RollyardError(f"sandbox {sandbox.id} did not come from the warm pool")
    wait_until(lambda: not namespace.pods(f"{SANDBOX_LABEL}={sandbox.id}"), "the used sandbox to go", every=1)
    return seconds


def _wait_for_pods(namespace: Namespace, count: int) -> list[str]:
    """The ids of the sandboxes, once there are just that many and all of them run."""

    def running() -> list[str] | None:
        pods = namespace.get("pods", "--selector", SANDBOX_LABEL)["items"]
        if len(pods) != count or any(pod["status"]["phase"] != "Running" for pod in pods):
            return None
        return [pod["metadata"]["labels"][SANDBOX_LABEL] for pod in pods]

    return wait_until(running, f"{count} sandboxes to run", every=1)


def _check(output: str) -> None:
    if output != _OUTPUT:
        raise RollyardError(f"`{_COMMAND}` gave {output!r}")
