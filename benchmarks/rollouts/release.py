"""The trivial agent under Rollyard, installed from the chart."""

import base64
import json
import math
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import PATIENCE_SECONDS, ROOT, accepts, busy_seconds, run, say, settle, wait_until
from benchmarks.rollouts.cluster import AGENT, CONTEXT, IMAGE, Namespace
from benchmarks.rollouts.rewards import check_rewards
from rollyard import ErrorCode, RolloutStore, RollyardError
from rollyard.schemas.spec import Isolation

_CHART = ROOT / "charts/rollyard"
_SESSION_AGENT = ["python", "session_agent.py"]
_OPENAI_AGENT = ["python", "openai_agent.py"]
_AGENTS = {"Pod": AGENT, "Process": AGENT, "Session": _SESSION_AGENT}
# Their reward is the time at which they started. Under Process a shell does it: Python's own start is not ours to time.
_CLOCKS = {
    "Process": ["sh", "-c", 'date \'+{"reward": %s.%N}\' >"$ROLLYARD_RESULT_FILE"'],
    "Session": [*_SESSION_AGENT, "clock"],
}
_PRELOAD = ["json", "urllib.request"]
_WARM_UP = "warm-up"


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    """Of the server and Redis together."""
    machine_seconds: float
    """The CPU time of everything on the machine."""


@dataclass
class Release:
    namespace: Namespace
    store: RolloutStore
    parallelism: dict[Isolation, int]
    pool_pods: int

    def from_cold(self, isolation: Isolation, count: int) -> float:
        """Seconds from creating a RolloutJob to the last of `count` results."""
        return self._timed(self._job(isolation, _AGENTS[isolation]), count)

    def preloaded(self, count: int, at_once: int) -> float:
        """The same under Process, with the agent's imports preloaded."""
        return self._timed(self._job("Process", AGENT, at_once, _PRELOAD), count)

    def preloaded_cpu(self, count: int, at_once: int) -> dict[str, float]:
        """Where the machine's CPU seconds go during such a job, once its pool is warm."""
        with self._job("Process", AGENT, at_once, _PRELOAD) as job:
            self._warm_up(job, at_once)
            before = self._cpu_by_part()
            busy_before = busy_seconds()
            # The job stays open, since its pods' figures would go with them.
            self.store.add_tasks(job, ({"number": number} for number in range(count)))
            self._drain(job, every=0.25)
            busy = busy_seconds() - busy_before
            spent = {part: seconds - before[part] for part, seconds in self._cpu_by_part().items()}
            self._check(job, count)
        return spent | {"Kubernetes, the benchmark and the rest": busy - sum(spent.values()), "In all": busy}

    def with_openai(self, count: int, at_once: int, *, preload: bool) -> float:
        """The same for an agent that calls the stub model."""
        modules = ["openai"] if preload else None
        return self._timed(self._job("Process", _OPENAI_AGENT, at_once, modules, model="policy"), count)

    def _timed(self, new_job: AbstractContextManager[str], count: int) -> float:
        started = time.monotonic()
        with new_job as job:
            self._collect(job, count)
            seconds = time.monotonic() - started
            self._check(job, count)
        return seconds

    def from_warm(self, count: int) -> Cost:
        """The cost of `count` Session rollouts without the pool's start, which would flatter a larger run."""
        with self._job("Session", _SESSION_AGENT) as job:
            self._warm_up(job, self.parallelism["Session"])
            cpu_before = self._cpu_seconds()
            started, busy_before = time.monotonic(), busy_seconds()
            self._collect(job, count)
            seconds, busy = time.monotonic() - started, busy_seconds() - busy_before
            cost = Cost(seconds, self._cpu_seconds() - cpu_before, busy)
            self._check(job, count)
        return cost

    def start_delay(self, isolation: Isolation, count: int) -> float:
        """The median of seconds from calling `add_tasks` to the agent starting, on a warm and idle job."""
        with self._job(isolation, _CLOCKS[isolation]) as job:
            self._warm_up(job, 5)
            return statistics.median([self._one_delay(job) for _ in range(count)])

    def _one_delay(self, job: str) -> float:
        added = time.time()
        [group] = self.store.add_tasks(job, [{}])
        # Polling at once would compete with the start that is being timed.
        time.sleep(0.05)
        self._drain(job)
        started = self.store.get_rollout(group.rollout_ids[0]).reward
        if started is None or not added < started < time.time():
            raise RollyardError(f"a task added at {added} reported {started} as its start")
        return started - added

    @contextmanager
    def _job(
        self,
        isolation: Isolation,
        command: list[str],
        at_once: int | None = None,
        preload: list[str] | None = None,
        model: str | None = None,
    ) -> Iterator[str]:
        """The id of a new, open RolloutJob, once it takes tasks."""
        at_once = at_once or self.parallelism[isolation]
        spec: dict[str, Any] = {
            "image": IMAGE,
            "config": {"command": command, "preload": preload},
            "model": {"name": model} if model else None,
            "tasks": {"keepOpen": True},
            "isolation": isolation,
            "parallelism": at_once,
        }
        if isolation != "Pod":
            spec["pool"] = {"attemptsPerPod": math.ceil(at_once / self.pool_pods)}
        head = {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": "bench"}}
        job = self.namespace.create(head | {"spec": spec})
        wait_until(lambda: self._exists(job), "the operator to take up the RolloutJob", every=0.02)
        yield job
        self.namespace.kubectl("delete", "rolloutjob", "bench", f"--timeout={PATIENCE_SECONDS}s")
        self.namespace.wait_for_no_pods("rollyard.dev/job")
        self.store.delete_job(job)

    def _exists(self, job: str) -> bool:
        try:
            self.store.get_job(job)
        except RollyardError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            return False
        return True

    def _warm_up(self, job: str, count: int) -> None:
        self.store.add_tasks(job, [{"number": 0}] * count, split=_WARM_UP)
        self._drain(job)
        settle()

    def _drain(self, job: str, every: float = 0.05) -> None:
        def idle() -> bool:
            found = self.store.get_job(job)
            if found.finished or found.counts.failed:
                raise RollyardError(f"the warm job failed: {found.message or found.last_error}")
            return found.counts.succeeded == found.counts.total

        wait_until(idle, "the warm job's rollouts", every=every)

    def _collect(self, job: str, count: int) -> None:
        self.store.add_tasks(job, ({"number": number} for number in range(count)))
        self.store.close_job(job)
        found = self.store.wait_for_job(job, timeout=PATIENCE_SECONDS)
        if found.counts.succeeded != found.counts.total:
            raise RollyardError(f"the job ended with {found.counts}: {found.message or found.last_error}")

    def _check(self, job: str, count: int) -> None:
        rollouts = (rollout for rollout in self.store.iter_rollouts(job, steps=False) if rollout.split != _WARM_UP)
        check_rewards("Rollyard", [(rollout.input["number"], rollout.reward) for rollout in rollouts], count)

    def _cpu_seconds(self) -> float:
        """Of the server and Redis, with their ended children, such as a log rewrite."""
        return sum(self._cpu_of("app.kubernetes.io/component in (server, redis)"))

    def _cpu_by_part(self) -> dict[str, float]:
        pool, agents = self._cpu_of("rollyard.dev/job")
        return {
            "Agents, from fork to exit": agents,
            "Worker and fork server": pool,
            "Server": sum(self._cpu_of("app.kubernetes.io/component=server")),
            "Redis": sum(self._cpu_of("app.kubernetes.io/component=redis")),
        }

    def _cpu_of(self, selector: str) -> tuple[float, float]:
        """The CPU seconds of every process in these pods, and those of their ended children."""
        own = children = 0
        for pod in self.namespace.pods(selector):
            # A probe's process may end between the listing and the read.
            stats = self.namespace.kubectl("exec", pod, "--", "sh", "-c", "cat /proc/[0-9]*/stat || test -d /proc/1")
            for line in stats.splitlines():
                ticks = [int(field) for field in line.rpartition(")")[2].split()[11:15]]
                own += sum(ticks[:2])
                children += sum(ticks[2:])
        return own / os.sysconf("SC_CLK_TCK"), children / os.sysconf("SC_CLK_TCK")


def install_chart(namespace: Namespace, *options: str) -> tuple[str, str]:
    """With these options of Helm's. Returns the server's URL on the node's network, and its admin key."""
    say(f"Installing the chart in {namespace.name}")
    # Helm leaves alone a CRD that is already there.
    namespace.kubectl("apply", "--server-side", "--force-conflicts", "-f", str(_CHART / "crds"))
    run(
        *("helm", "install", "rollyard", _CHART, "--kube-context", CONTEXT, "--namespace", namespace.name, "--wait"),
        *("--values", _CHART / "ci/testcluster-values.yaml", "--set", "stubModel.enabled=false"),
        *options,
    )
    service = namespace.get("service", "rollyard-server")
    secret = namespace.get("secret", service["metadata"]["annotations"]["rollyard.dev/key-secret"])
    key = base64.b64decode(secret["data"]["admin-key"]).decode()
    host = service["spec"]["clusterIP"]
    port = service["spec"]["ports"][0]["port"]
    wait_until(lambda: accepts(host, port), "the server's Service to be routed")
    return f"http://{host}:{port}", key


@contextmanager
def installed(namespace: Namespace, parallelism: dict[Isolation, int], pool_pods: int) -> Iterator[Release]:
    url, key = install_chart(namespace, "--set", "stubModel.enabled=true")
    try:
        with RolloutStore.connect(url, key=key) as store:
            release = Release(namespace, store, parallelism, pool_pods)
            # Helm returns before the operator is watching. Like the peer's controller, it is not timed starting.
            release.from_cold("Pod", 1)
            yield release
    finally:
        # The operator goes with the namespace, and could not then take the finalizer off an interrupted run's job.
        for job in namespace.kubectl("get", "rolloutjobs", "--output=name").split():
            namespace.kubectl("delete", "deployment", "rollyard-operator", "--cascade=foreground")
            namespace.kubectl("patch", job, "--type=merge", "-p", json.dumps({"metadata": {"finalizers": None}}))
            # Left to drain, its warm pods would wait minutes for a server that is gone.
            namespace.kubectl("delete", "pods", "--selector=rollyard.dev/job", "--now", "--wait=false")
