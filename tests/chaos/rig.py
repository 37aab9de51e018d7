"""Real processes to break: workers and clients ─▶ proxy ─▶ two servers ─▶ Redis in some topology, and an archive.

A provider runs sandboxes through the same proxy as the workers.
"""

import asyncio
import json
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
from rollyard.store.redis import keys
from rollyard.store.sandboxes.state import TAG
from rollyard.worker.contract import MAKING_WAY_EXIT_CODE
from tests.chaos.checker import Violation
from tests.chaos.engine import Engine
from tests.chaos.proxy import Proxy
from tests.chaos.topologies import SHARED_NODE, Single
from tests.support.provider import Provider
from tests.support.servers import ADMIN_KEY, ServerProcess
from tests.support.upstream import until

LEASE_SECONDS = 3
_AGENT = Path(__file__).with_name("agent.py")
_CLEARING_SECONDS = 60
_CLIENT = """
import sys, rollyard
store = rollyard.RolloutStore.connect(sys.argv[1], key=sys.argv[2])
sandbox = store.sandbox("tools")
print(sandbox.id, flush=True)
sys.stdin.read()
"""


class Worker:
    """Like a warm pod: what it started ends with it, and it is replaced if it is killed or makes way."""

    def __init__(self, command, env, log):
        self._program, self.log = Program(command, env, log.parent, grace_seconds=2), log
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
        self.hold, self.killed_sandboxes = folder / "hold", set()
        self.sandboxed = None
        """The `Workload` whose agents use sandboxes."""
        self.sandbox_owners = []
        """The workers that run those agents."""
        self.witness = None
        """The `Witness` with which a fault sees whether work goes on."""
        self.violations = []
        """Those that faults saw for themselves."""

    @classmethod
    @asynccontextmanager
    async def running(cls, folder, seed, *, topology=Single):
        rig = cls(folder)
        rig.archive.mkdir()
        rig.journal.touch()
        async with AsyncExitStack() as stack:
            rig.redis = await stack.enter_async_context(topology(folder, seed))
            await rig.redis.start()
            settings = {"lease_seconds": LEASE_SECONDS, "archive_url": rig.archive, "archive_after_seconds": 1}
            settings["sandboxes"] = json.dumps({"images": ["tools"]})
            settings |= rig.redis.settings
            rig.servers = [
                ServerProcess(rig.redis.url, folder / "server-a.log", **settings),
                ServerProcess(rig.redis.url, folder / "server-b.log", workers=2, **settings),
            ]
            for server in rig.servers:
                stack.callback(server.kill)
            await asyncio.gather(*(asyncio.to_thread(server.start) for server in rig.servers))
            rig.front = await stack.enter_async_context(Proxy([server.port for server in rig.servers], seed))
            rig.url = f"http://127.0.0.1:{rig.front.port}"
            rig.store = await stack.enter_async_context(AsyncRolloutStore.connect(rig.url, key=ADMIN_KEY))
            rig.provider = await stack.enter_async_context(Provider(rig.url))
            rig.engines = [await stack.enter_async_context(Engine().serving()) for _ in range(2)]
            rig.model = rig.engines[0]
            await rig.model.register(rig.store, endpoints=[engine.url for engine in rig.engines])
            stack.push_async_callback(lambda: asyncio.gather(*(worker.stop() for worker in rig.workers)))
            yield rig

    async def start_job(self, isolation, parallelism, samples, *, sandboxes=None, node=SHARED_NODE, agents=2):
        # The folder, so that `leftovers` can tell this run's processes.
        command, env = [sys.executable, str(_AGENT), str(self.folder)], {"CHAOS_JOURNAL": str(self.journal)}
        # No server can know that a proxy lost or held up a reply, if the agent hides it. So such agents use none.
        env["CHAOS_SWALLOWERS_SERVERS"] = " ".join(f"127.0.0.1:{server.port}" for server in self.servers)
        env["CHAOS_HOLD"] = str(self.hold)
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
        scopes = ("runner",) if isolation == "Process" else (*["agent"] * agents, "verifier")
        if sandboxes:
            # With no model an outage of the servers loses no attempt, so its commands have to get through one.
            spec |= {"sandboxes": sandboxes, "model": None}
            scopes = ("agent", "verifier")
        job_id = (await self.store.create_job(isolation.lower(), spec, job_id=self.redis.job_id_on(node))).job_id
        self.jobs.append(job_id)
        env = env | {"ROLLYARD_URL": self.url, "ROLLYARD_JOB_ID": job_id, "ROLLYARD_SCRATCH": str(self.folder)}
        if isolation == "Process":
            command = [sys.executable, "-m", "rollyard.worker", str(self.folder)]
        for scope in scopes:
            key = await RunnerClient(self.store, job_id).make_key(scope)
            log = self.folder / f"worker-{len(self.workers)}.log"
            self.workers.append(Worker(command, env | {"ROLLYARD_WORKER_KEY": key}, log))
            if sandboxes and scope == "agent":
                self.sandbox_owners.append(self.workers[-1])
        return job_id

    @asynccontextmanager
    async def holding_a_sandbox(self):
        """The id of a sandbox whose command cannot end until this is left."""
        await self.sandboxed.reach(lambda counts: counts.finished == counts.total)
        self.hold.touch()
        noted = self.journal.stat().st_size
        try:
            await self.sandboxed.feed()
            yield await self._wait_for(lambda: self._running_a_command(noted))
        finally:
            self.hold.unlink()

    async def start_client(self):
        """A process that holds a sandbox with the admin key."""
        client = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _CLIENT, self.url, ADMIN_KEY, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert await client.stdout.readline()
        return client

    async def left_sandboxes(self):
        """For when every owner has ended."""
        await self._wait_for(lambda: not self.provider.running)
        return set(self.provider.running)

    def _running_a_command(self, since):
        """`since` is a position in the journal."""
        with self.journal.open() as journal:
            journal.seek(since)
            notes = [json.loads(line) for line in journal.read().split("\n")[:-1] if '"sandbox"' in line]
        latest = notes[-1]["sandbox"] if notes and notes[-1]["sent"] >= self.hold.stat().st_mtime else None
        daemon = self.provider.running.get(latest)
        return latest if daemon and (daemon.log.parent / "work/runs").exists() else None

    async def _wait_for(self, condition):
        give_up_at = time.monotonic() + _CLEARING_SECONDS
        while not (found := condition()) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.1)
        return found

    def archive_files(self):
        return [Path(folder, name) for folder, _, names in os.walk(self.archive) for name in names]

    def leftovers(self):
        """Whatever there is of the jobs. Workers are to end by themselves once their job has."""
        lines = subprocess.run(["ps", "-ww", "-eo", "args="], capture_output=True, text=True).stdout.splitlines()
        ours = (f"{_AGENT} {self.folder}", f"rollyard.worker {self.folder}")
        found = [f"process {line}" for line in lines if line.endswith(ours)]
        found += [f"key {key}" for job_id in self.jobs for key in self.redis.client.keys(f"*{job_id}*")]
        for name in ("records", "faults"):
            found += [f"sandbox {each}" for each in self.redis.client.hkeys(keys.key(TAG, name))]
        return found + [f"file {path}" for path in self.archive_files()]

    async def clear(self):
        """Deletes the jobs. Returns what outlived them, and the crashes that no fault caused."""
        for job_id in self.jobs:
            await self.store.delete_job(job_id)
        await self._wait_for(lambda: not self.leftovers())
        left = self.leftovers()
        crashed = [server.log for server in self.servers if "Traceback" in server.log.read_text()]
        crashed += [worker.log for worker in self.workers if worker.process.returncode]
        errors = [Violation("errors", f"{log} shows a crash") for log in crashed]
        return [Violation("leftovers", each) for each in left] + errors
