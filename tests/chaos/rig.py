"""Real processes to break: workers and clients ─▶ proxy ─▶ two servers ─▶ proxy ─▶ Redis, and an archive."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.local.children import Program, owned
from rollyard.worker.contract import MAKING_WAY_EXIT_CODE
from tests.chaos.checker import Violation
from tests.chaos.proxy import Proxy
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess
from tests.support.upstream import ScriptedModel, until

LEASE_SECONDS = 3
_AGENT = Path(__file__).with_name("agent.py")
_CLEARING_SECONDS = 60


class Worker:
    """Like a warm pod: what it started ends with it, and it is replaced if it is killed or makes way."""

    def __init__(self, command, env, log):
        self._program, self.log = Program(command, env, log.parent, [], 2), log
        self._held = ExitStack()
        self._start()
        self._keeper = asyncio.create_task(self._keep())

    def _start(self):
        self.process = self._held.enter_context(owned(self._program, self.log))

    async def _keep(self):
        while True:
            await asyncio.sleep(0.1)
            if self.process.returncode in (128 + signal.SIGKILL, MAKING_WAY_EXIT_CODE):
                self._held.close()
                self._start()

    async def stop(self):
        self._keeper.cancel()
        await asyncio.to_thread(self._held.close)

    async def send(self, number):
        def sent():
            assert self.process.returncode != 1, self.log.read_text()
            child = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True).stdout.split()
            with suppress(IndexError, ProcessLookupError):
                os.kill(int(child[0]), number)
                return True

        await until(sent)


class Rig:
    def __init__(self, folder):
        self.folder, self.journal, self.archive = folder, folder / "journal", folder / "archive"
        self.jobs, self.workers = [], []

    @classmethod
    @asynccontextmanager
    async def running(cls, folder, seed, *, redis_flags=()):
        rig = cls(folder)
        rig.archive.mkdir()
        async with AsyncExitStack() as stack:
            rig.redis = stack.enter_context(RedisProcess(folder, *redis_flags))
            rig.back = await stack.enter_async_context(Proxy([rig.redis.port], seed))
            settings = {"lease_seconds": LEASE_SECONDS, "archive_url": rig.archive, "archive_after_seconds": 1}
            url = f"redis://127.0.0.1:{rig.back.port}"
            rig.servers = [ServerProcess(url, folder / f"server-{name}.log", **settings) for name in "ab"]
            for server in rig.servers:
                stack.callback(server.kill)
            await asyncio.gather(*(asyncio.to_thread(server.start) for server in rig.servers))
            rig.front = await stack.enter_async_context(Proxy([server.port for server in rig.servers], seed))
            # A reply that is lost on the way, and that the agent hides, cannot be known of. So theirs drops none.
            rig.reliable_front = await stack.enter_async_context(Proxy(rig.front.ports, seed))
            rig.url = f"http://127.0.0.1:{rig.front.port}"
            rig.store = await stack.enter_async_context(AsyncRolloutStore.connect(rig.url, key=ADMIN_KEY))
            rig.model = await stack.enter_async_context(ScriptedModel().serving())
            await rig.model.register(rig.store)
            stack.push_async_callback(lambda: asyncio.gather(*(worker.stop() for worker in rig.workers)))
            yield rig

    async def start_job(self, isolation, parallelism, samples):
        # The folder, so that `leftovers` can tell this run's processes.
        command, env = [sys.executable, str(_AGENT), str(self.folder)], {"CHAOS_JOURNAL": str(self.journal)}
        env["CHAOS_SWALLOWERS_URL"] = f"http://127.0.0.1:{self.reliable_front.port}/v1"
        program = {"command": command, "env": env, "maxAttempts": 1}
        spec = {
            "config": program | {"maxLostAttempts": 100},
            "verifier": program,
            "model": {"name": self.model.name},
            "tasks": {"keepOpen": True},
            "isolation": isolation,
            "parallelism": parallelism,
            "samplesPerTask": samples,
        }
        job_id = (await self.store.create_job(isolation.lower(), spec)).job_id
        self.jobs.append(job_id)
        env = env | {"ROLLYARD_URL": self.url, "ROLLYARD_JOB_ID": job_id, "ROLLYARD_SCRATCH": str(self.folder)}
        if isolation == "Process":
            command = [sys.executable, "-m", "rollyard.worker", str(self.folder)]
        for scope in ("runner",) if isolation == "Process" else ("agent", "agent", "verifier"):
            key = await RunnerClient(self.store, job_id).make_key(scope)
            log = self.folder / f"worker-{len(self.workers)}.log"
            self.workers.append(Worker(command, env | {"ROLLYARD_WORKER_KEY": key}, log))
        return job_id

    def archive_files(self):
        return [Path(folder, name) for folder, _, names in os.walk(self.archive) for name in names]

    def leftovers(self):
        """Whatever there is of the jobs. Workers are to end by themselves once their job has."""
        lines = subprocess.run(["ps", "-ww", "-eo", "args="], capture_output=True, text=True).stdout.splitlines()
        ours = (f"{_AGENT} {self.folder}", f"rollyard.worker {self.folder}")
        found = [f"process {line}" for line in lines if line.endswith(ours)]
        found += [f"key {key}" for job_id in self.jobs for key in self.redis.client.keys(f"*{job_id}*")]
        return found + [f"file {path}" for path in self.archive_files()]

    async def clear(self):
        """Deletes the jobs. Returns what outlived them, and the crashes that no fault caused."""
        for job_id in self.jobs:
            await self.store.delete_job(job_id)
        give_up_at = time.monotonic() + _CLEARING_SECONDS
        while (left := self.leftovers()) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.2)
        crashed = [server.log for server in self.servers if "Traceback" in server.log.read_text()]
        crashed += [worker.log for worker in self.workers if worker.process.returncode]
        errors = [Violation("errors", f"{log} shows a crash") for log in crashed]
        return [Violation("leftovers", each) for each in left] + errors
