"""Time trivial rollouts on the test cluster, and print the results as Markdown. See docs/benchmarks.md."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TypeVar

from benchmarks import peer
from benchmarks.harness import hardware, positive, run, run_benchmark, say, settle
from benchmarks.rollouts import bare, cluster, lightning, release, report
from rollyard.schemas.spec import Isolation

_DEFAULT_PARTS = [
    "peer",
    "bare-job",
    "bare-processes",
    "bare-forks",
    "isolated-forks",
    "pod",
    "process",
    "preload",
    "preload-cpu",
    "openai",
    "session",
    "session-bound",
    "delay",
    "growth",
]
_PARTS = [*_DEFAULT_PARTS, "peer-local"]
_ROLLOUTS: dict[Isolation, int] = {"Pod": 96, "Process": 1000, "Session": 20_000}
_PARALLELISM: dict[Isolation, int] = {"Pod": 32, "Process": 8, "Session": 256}
# Each takes about half a minute, of which starting the pod is a small part.
_FORKED_ROLLOUTS = 8000
_OPENAI_ROLLOUTS = 48
_FORKED_OPENAI_ROLLOUTS = 1200
_DELAY_TASKS = 100
_GROWTH = 10

T = TypeVar("T")


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options = options
        self._stack = stack
        self._namespace = stack.enter_context(cluster.namespace())
        self._sizes = {isolation: self._scaled(count) for isolation, count in _ROLLOUTS.items()}
        self._at_once = {isolation: getattr(options, f"{isolation.lower()}_parallelism") for isolation in _ROLLOUTS}
        self.report = report.Report(options.scale)

    @cached_property
    def _release(self) -> release.Release:
        return self._stack.enter_context(release.installed(self._namespace, self._at_once, self._options.pool_pods))

    def measure(self, part: str) -> None:
        namespace = self._namespace
        pods = self._sizes["Pod"]
        match part:
            case "peer":
                seconds = self._run(report.PEER, lightning.on_kubernetes, namespace, pods)
                self.report.add_rate(report.PEER, pods, None, seconds)
            case "peer-local":
                self._rate(report.PEER_LOCAL, "Process", lightning.as_local_processes, count=pods)
            case "bare-job":
                self._rate(report.INDEXED_JOB, "Pod", lambda *size: bare.indexed_job(namespace, *size))
            case "bare-processes":
                self._rate(report.PROCESSES, "Process", lambda *size: bare.processes(namespace, *size))
            case "bare-forks":
                self._forked(report.FORKS, partial(bare.processes, namespace, forked=True))
            case "isolated-forks":
                self._forked(report.ISOLATED_FORKS, partial(bare.isolated_forks, namespace))
            case "preload":
                self._forked(report.PRELOAD, self._release.preloaded)
            case "preload-cpu":
                count, at_once = self._scaled(_FORKED_ROLLOUTS // 2), self._options.preload_parallelism
                self.report.add_cpu(count, self._run("CPU with preload", self._release.preloaded_cpu, count, at_once))
            case "openai":
                timed = self._release.with_openai
                self._rate(report.OPENAI, "Process", partial(timed, preload=False), self._scaled(_OPENAI_ROLLOUTS))
                count = self._scaled(_FORKED_OPENAI_ROLLOUTS)
                self._rate(report.OPENAI_PRELOAD, "Process", partial(timed, preload=True), count)
            case "pod":
                self._ours("Pod")
            case "process":
                self._ours("Process")
            case "session":
                self._ours("Session")
            case "session-bound":
                self._session_bound()
            case "delay":
                for isolation in ("Process", "Session"):
                    name = f"Start delay, {isolation}"
                    delay = self._run(name, self._release.start_delay, isolation, self._scaled(_DELAY_TASKS))
                    self.report.add_delay(isolation, delay)
            case "growth":
                for count in (self._sizes["Session"], self._sizes["Session"] * _GROWTH):
                    cost = self._run(f"Cost of {count:,} rollouts", self._release.from_warm, count)
                    self.report.add_cost("Time", count, cost.seconds)
                    self.report.add_cost("Server and Redis CPU", count, cost.cpu_seconds)

    def _ours(self, isolation: Isolation) -> None:
        ours = self._release
        self._rate(f"Rollyard {isolation}", isolation, lambda count, _: ours.from_cold(isolation, count))

    def _session_bound(self) -> None:
        count, at_once = self._sizes["Session"], self._at_once["Session"]
        start = self._run("A Session job of one rollout", self._release.from_cold, "Session", 1)
        warm = self._run("A warm Session job", self._release.from_warm, count)
        self.report.add_rate(report.SESSION_START, count, at_once, start)
        self.report.add_rate(report.SESSION_WARM, count, at_once, warm.seconds)
        # `busy_seconds` counts every core, whichever of them this process may use.
        self.report.add_rate(report.SESSION_BUSY, count, at_once, warm.machine_seconds / (os.cpu_count() or 1))

    def _forked(self, who: str, timed: Callable[[int, int], float]) -> None:
        size = self._scaled(_FORKED_ROLLOUTS), self._options.preload_parallelism
        self.report.add_rate(who, *size, self._run(who, timed, *size))

    def _rate(self, who: str, like: Isolation, timed: Callable[[int, int], float], count: int | None = None) -> None:
        size = count or self._sizes[like], self._at_once[like]
        self.report.add_rate(who, *size, self._run(who, timed, *size))

    def _run(self, name: str, timed: Callable[..., T], *arguments: object) -> T:
        self.report.busiest_start = max(self.report.busiest_start, settle(self._options.settle))
        say(f"{name} ...")
        return timed(*arguments)

    def _scaled(self, count: int) -> int:
        return max(1, round(count * float(self._options.scale)))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.rollouts", description=__doc__)
    add = parser.add_argument
    count = positive(int)
    number = positive(float)
    add("--parts", nargs="+", choices=_PARTS, default=_DEFAULT_PARTS, metavar="PART", help=", ".join(_PARTS))
    add("--scale", type=number, default=1, help="multiply every size by this")
    add("--repeats", type=count, default=1, help="run the parts this many times, in turn, and report medians")
    for isolation, default in _PARALLELISM.items():
        add(f"--{isolation.lower()}-parallelism", type=count, default=default, metavar="N", help=f"default {default}")
    add("--preload-parallelism", type=count, default=32, metavar="N", help="default 32")
    add("--pool-pods", type=count, default=1, metavar="N", help="warm pods that share the parallelism; default 1")
    add("--settle", type=number, default=10, metavar="SECONDS", help="longest wait for a quiet machine before a run")
    add("--no-build", action="store_true", help="use the images of the last run")
    add("--on-node", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = _options()
    if not options.on_node:
        # The node's network has no route out, so all that downloads comes first.
        cluster.require_running()
        if any(part.startswith("peer") for part in options.parts):
            peer.install()
        if not options.no_build:
            cluster.build_images()
        cluster.become_on_node("-m", "benchmarks.rollouts", *sys.argv[1:], "--on-node")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    commit = run("git", "describe", "--always", "--dirty").strip()
    with ExitStack() as stack:
        benchmark = Benchmark(options, stack)
        try:
            for part in options.parts * options.repeats:
                benchmark.measure(part)
        finally:
            print(f"{benchmark.report.markdown()}\n\nCommit {commit}, on {hardware()}.", flush=True)


if __name__ == "__main__":
    run_benchmark(main)
