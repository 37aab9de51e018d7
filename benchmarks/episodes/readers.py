"""Each way of reading a job. One runs in a process of its own, so that the memory is its alone."""

import json
import os
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.episodes.memory import Rise
from benchmarks.scale.rig import KEY, expect
from rollyard import RolloutStore, exports
from rollyard.cli.transcript import say_rollout
from rollyard.common.arrow import use_system_allocator
from rollyard.training import TokenPipeline

Reader = Callable[[RolloutStore, str, str], object]
"""Takes a store, its server's URL and a job's id."""

_ALL_GROUPS = 4096


def download(url: str, accept: str = "application/json") -> int:
    """The size of the reply, which is not kept."""
    request = urllib.request.Request(url, headers={"authorization": f"Bearer {KEY}", "accept": accept})
    with urllib.request.urlopen(request) as reply:
        return sum(len(chunk) for chunk in iter(partial(reply.read, 1 << 20), b""))


def _train(store: RolloutStore, _: str, job: str) -> None:
    batch = store.take_groups(job, "trainer", _ALL_GROUPS)
    arrays = TokenPipeline()(batch.groups)
    expect(len(arrays), store.get_job(job).counts.total, "the count of rows")
    store.release(batch)


def _show(store: RolloutStore, _: str, job: str) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        say_rollout(store.get_rollout(f"{job}.0"), store.list_attempts(f"{job}.0"))


def _export(format_name: str, store: RolloutStore, _: str, job: str) -> None:
    use_system_allocator()
    with tempfile.TemporaryDirectory() as folder:
        exports.export(store.iter_rollouts(job), Path(folder, "out"), exports.FORMATS[format_name])


READERS: dict[str, Reader] = {
    "trainer": _train,
    "transcript": lambda _, url, job: download(f"{url}/v1/rollouts/{job}.0/transcript?tokens=true"),
    "show": _show,
    "json-route": lambda _, url, job: download(f"{url}/v1/rollouts/{job}.0"),
    **{f"export-{name}": partial(_export, name) for name in exports.FORMATS if name != "rllib"},
}


def main(name: str, url: str, short_job: str, job: str, least_seconds: str) -> None:
    """Reads `short_job`, to load all the code. Says so, waits for a line, and then reads `job` again and again."""
    with RolloutStore.connect(url, key=KEY, patience=5) as store:
        READERS[name](store, url, short_job)
        print("ready", flush=True)
        input()
        rise = Rise(os.getpid())
        cpu_before = time.process_time()
        started = time.monotonic()
        reads = 0
        while reads == 0 or time.monotonic() - started < float(least_seconds):
            READERS[name](store, url, job)
            reads += 1
        figures = {
            "reads": reads,
            "seconds": time.monotonic() - started,
            "cpu_seconds": time.process_time() - cpu_before,
            "mebibytes": rise.mebibytes(),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
