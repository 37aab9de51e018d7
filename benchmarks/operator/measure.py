"""One job's life under an operator: its pods are created, idle, end one at a time, and outlive a restart."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from benchmarks.harness import PATIENCE_SECONDS, background, say
from benchmarks.operator.control_plane import NAMESPACE, POD_VARIABLES, ControlPlane
from benchmarks.operator.kubelet import REWARD, Kubelet
from benchmarks.scale.rig import KEY, Rig, expect
from rollyard import AsyncRolloutStore
from rollyard.kube.api import GROUP, PLURAL, VERSION, Cluster, route
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard_operator.sandboxes.manifests import DAEMON_PORT

KINDS = ("attempts", "images", "pool", "sandboxes")
HEADER = ["Kind", "Pods", "Phase", "Seconds", "Operator CPU", "Server and Redis CPU", "Peak MiB", "API requests"]
_TASK = {"question": "A task of about the usual length. " * 30}
_SECONDS_BETWEEN_ENDINGS = 0.2


@dataclass(frozen=True)
class Case:
    kind: str
    pods: int
    idle_seconds: float
    endings: int
    source: Path | None
    """Another checkout, whose operator to run."""

    def spec(self) -> JsonObject:
        config = {"command": ["agent"], "timeoutSeconds": 3600}
        common = {"image": "agent", "config": config, "tasks": {"keepOpen": True}, "parallelism": self.pods}
        own: dict[str, JsonObject] = {
            "attempts": {"isolation": "Pod"},
            "images": {"isolation": "Pod", "tasks": {"keepOpen": True, "imageField": "image"}},
            "pool": {"isolation": "Process", "pool": {"attemptsPerPod": 1, "replaceAfterAttempts": 1}},
            "sandboxes": {"isolation": "Pod", "sandboxes": {"warm": [{"image": "agent", "count": self.pods}]}},
        }
        return common | own[self.kind]

    @property
    def has_tasks(self) -> bool:
        return self.kind in ("attempts", "images")


class Measurement:
    def __init__(self, case: Case, plane: ControlPlane, rig: Rig, cluster: Cluster) -> None:
        self._case = case
        self._plane = plane
        self._rig = rig
        self._cluster = cluster
        self._kubelet = Kubelet(cluster)
        self._running: dict[str, None] = {}
        self._ended = 0
        self._rows: list[list[str]] = []

    async def run(self) -> list[list[str]]:
        following = asyncio.create_task(self._kubelet.follow())
        try:
            async with AsyncRolloutStore.connect(self._rig.url, key=KEY) as store, _sandbox_daemon():
                await self._phases(store)
        finally:
            following.cancel()
        return self._rows

    async def _phases(self, store: AsyncRolloutStore) -> None:
        case = self._case
        with self._operator() as operator:
            job_id = await self._create_job(store)
            with self._phase("creating, in all", operator):
                if case.has_tasks:
                    tasks = range(case.pods + case.endings + 1)
                    await store.add_tasks(job_id, (_TASK | {"image": f"agent:{number % 100}"} for number in tasks))
                await self._refill()
                await _until_quiet(operator)
            with self._phase("idle, each second", operator, case.idle_seconds):
                await asyncio.sleep(case.idle_seconds)
            with self._phase("each pod that ends", operator, case.endings):
                for _ in range(case.endings):
                    await self._end_one()
                    await asyncio.sleep(_SECONDS_BETWEEN_ENDINGS)
                await self._refill()
            operator.kill()
        await self._end_one()
        with self._operator() as operator, self._phase("restart, in all", operator):
            await self._refill()
            await _until_quiet(operator)

        expect(len(self._kubelet.seen), case.pods + self._ended, "the number of pods that were ever created")
        expect(self._kubelet.present.keys() == self._running.keys(), True, "whether only the running pods are left")
        if case.has_tasks:
            job = await store.get_job(job_id)
            found = (job.counts.succeeded, job.counts.running, job.mean_reward)
            expect(found, (self._ended, case.pods, REWARD), "(succeeded, running, mean reward)")

    async def _create_job(self, store: AsyncRolloutStore) -> str:
        head = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "RolloutJob", "metadata": {"name": "benchmark"}}
        await self._cluster.create(route(PLURAL, NAMESPACE), head | {"spec": self._case.spec()})
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (jobs := await store.list_jobs()):
                await asyncio.sleep(0.05)
        return jobs[0].job_id

    async def _end_one(self) -> None:
        name = next(iter(self._running))
        del self._running[name]
        self._ended += 1
        await self._kubelet.end(name)

    async def _refill(self) -> None:
        """Wait until every pod that has ended is gone and replaced, and start the new ones."""
        kubelet, pods = self._kubelet, self._case.pods
        await _until(lambda: len(kubelet.seen) >= pods + self._ended and len(kubelet.present) == pods, "the pods")
        new = [name for name in kubelet.present if name not in self._running]
        await kubelet.start(new)
        self._running |= dict.fromkeys(new)

    @contextmanager
    def _operator(self) -> Iterator[subprocess.Popen[str]]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLYARD_")} | POD_VARIABLES
        env |= {"ROLLYARD_URL": self._rig.url, "ROLLYARD_ADMIN_KEY": KEY, "ROLLYARD_PLATFORM_IMAGE": "platform"}
        env |= {"ROLLYARD_NAMESPACES": f'["{NAMESPACE}"]', "ROLLYARD_LOG_LEVEL": "warning"}
        if source := self._case.source:
            env["PYTHONPATH"] = f"{source / 'operator'}:{source / 'src'}"
        with background([sys.executable, "-m", "rollyard_operator"], env=env, stdout=sys.stderr) as operator:
            yield operator

    @contextmanager
    def _phase(self, name: str, operator: subprocess.Popen[str], count: float = 1) -> Iterator[None]:
        """Adds a row, whose costs are divided by `count`."""
        requests, began = self._plane.operator_requests(), time.monotonic()
        own_cpu, server_cpu = _cpu_seconds(operator), sum(self._rig.cpu_seconds())
        yield
        seconds = time.monotonic() - began
        costs = [_cpu_seconds(operator) - own_cpu, sum(self._rig.cpu_seconds()) - server_cpu]
        requests = self._plane.operator_requests() - requests
        row = [self._case.kind, f"{self._case.pods:,}", name, f"{seconds:.1f}"]
        row += [f"{cost / count * 1000:,.1f} ms" for cost in costs]
        row.append(f"{_peak_mib(operator):.0f}")
        row.append(", ".join(f"{round(made / count, 2):g} {what}" for what, made in requests.most_common()) or "none")
        say(" | ".join(row))
        self._rows.append(row)


@asynccontextmanager
async def _sandbox_daemon() -> AsyncIterator[None]:
    """Answers the operator's health check for every sandbox, since all have the same address."""

    async def health(_: web.BaseRequest) -> web.Response:
        return web.Response(status=204)

    runner = web.ServerRunner(web.Server(health))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", DAEMON_PORT, backlog=4096).start()
    try:
        yield
    finally:
        await runner.cleanup()


async def _until(check: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not check():
        if time.monotonic() > deadline:
            raise RollyardError(f"gave up waiting for {what} after {PATIENCE_SECONDS} s")
        await asyncio.sleep(0.05)


async def _until_quiet(operator: subprocess.Popen[str]) -> None:
    """Or for 20 s, since an older operator may never be."""
    for _ in range(40):
        before = _cpu_seconds(operator)
        await asyncio.sleep(0.5)
        if _cpu_seconds(operator) - before < 0.02:
            return


def _cpu_seconds(process: subprocess.Popen[str]) -> float:
    """From the scheduler's own count, since ticks are too coarse for an idle process."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def _peak_mib(process: subprocess.Popen[str]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
