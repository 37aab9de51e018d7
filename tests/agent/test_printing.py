"""What a session prints is its attempt's log."""

import subprocess
import sys

from rollyard.worker.programs import LOG_TAIL_BYTES

AGENT = """
import asyncio, logging, sys, threading
from concurrent.futures import ThreadPoolExecutor
import rollyard

logging.basicConfig(format="%(message)s")
shared_pool = ThreadPoolExecutor(1)
everyone = asyncio.Barrier(3)

class Talker(rollyard.Session):
    def __init__(self, name):
        self.name = name

    def setup(self):
        print("setup", self.name)
        thread = threading.Thread(target=print, args=["thread", self.name])
        thread.start()
        thread.join()

    async def in_a_task(self):
        print("task", self.name, file=sys.stderr)

    async def run(self):
        await everyone.wait()
        await asyncio.create_task(self.in_a_task())
        for pool in (shared_pool, None):
            await asyncio.get_running_loop().run_in_executor(pool, print, "pool", self.name)
        logging.warning("logged %s", self.name)
        await everyone.wait()
        if self.name == "loud":
            print("語" * 100_000, end="the end")
            raise KeyError("boom")
        return 1

class Talkers(rollyard.SessionFactory):
    def create(self, attempt):
        return Talker(attempt.input["name"])

rollyard.run_agent(Talkers())
"""


async def test_sessions_at_once_each_keep_their_own_output(run_job, admin):
    rollouts = await run_job(AGENT, [{"name": name} for name in ("a", "b", "loud")], parallelism=3)
    *quiet, loud = [(await admin.list_attempts(rollout.id))[0].log for rollout in rollouts]
    places = ("setup", "thread", "task", "pool", "pool", "logged")
    assert quiet == ["".join(f"{place} {name}\n" for place in places) for name in "ab"]
    assert "語the end\nTraceback" in loud
    assert loud.endswith("KeyError: 'boom'\n")
    assert len(loud.lstrip("\ufffd").encode()) <= LOG_TAIL_BYTES


def test_it_still_reaches_the_output_of_the_process():
    script = """
import sys
from rollyard.agent.printing import Log, keep_printing, session_log
keep_printing()
print("nobody's")
session_log.set(log := Log())
print("out")
print("err", file=sys.stderr)
assert log.text() == "out\\nerr\\n"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "nobody's\nout\n", "err\n")
