"""Session isolation: many attempts at once in this process, fed by the worker's lease loop."""

import asyncio
import functools
import json
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from rollyard.agent.attempt import Attempt, Wiring, job_sandbox_owner
from rollyard.agent.printing import Log, keep_printing, session_log
from rollyard.agent.session import Agent, Ending, metrics_only, play
from rollyard.agent.single import CLOSING_SECONDS, post_result
from rollyard.agent.stalls import TICK_SECONDS, Stalls
from rollyard.agent.steps import StepBuffer
from rollyard.agent.threads import Lane, shared_loop, threads
from rollyard.worker.api import AttemptApi
from rollyard.worker.contract import MAKING_WAY_EXIT_CODE, gateway_of
from rollyard.worker.family import Groups
from rollyard.worker.loop import Lease, Report
from rollyard.worker.main import Worker
from rollyard.worker.processes import MAX_RESULT_BYTES
from rollyard.worker.scratch import Scratch, Site

_MOST_STUCK = 8
_UNOWNED_STALL_SECONDS = 60
_HARMFUL_STALL_SECONDS = 0.5


def run_pool(agent: Agent) -> None:
    keep_printing()
    worker = Worker()
    executor = SessionExecutor(agent, Site(worker.url, Groups(), worker.surroundings), worker.retire)
    worker.run(executor)
    if executor.retiring_because:
        # An orderly exit could wait for ever on what is stuck.
        sys.stdout.flush()
        print(f"{executor.retiring_because}, so this process makes way for a new one", file=sys.stderr, flush=True)
        os._exit(MAKING_WAY_EXIT_CODE)


class _Run:
    def __init__(self, lease: Lease, site: Site, done: Callable[[Report], None]) -> None:
        self.id: str = lease["id"]
        self.stage: str = lease["stage"]
        self.done = done
        self.scratch = Scratch(site, lease)
        self.lane = Lane(pooled=True)
        self.log = Log()
        self.api = AttemptApi(site.url, lease["token"])
        self.steps = StepBuffer(functools.partial(self.api.request, "POST", "/steps"))
        model = (lease["model"], f"{gateway_of(site.url)}/v1", lease["model_key"])
        self.attempt = Attempt(
            input=json.loads(lease["input"]),
            rollout_id=lease["rollout_id"],
            sample=lease["sample"],
            attempt=lease["attempt"],
            split=lease["split"],
            _wiring=Wiring(
                lambda: lease["task_id"],
                self.scratch.artifacts,
                self.steps,
                *model,
                self.scratch.transcript_file,
                functools.partial(job_sandbox_owner, site.url, lease["token"]),
            ),
        )
        self.task: asyncio.Task[None] | None = None
        self.started_at = time.monotonic()
        self.give_up_at = math.inf
        self.stalls_not_owed = 0.0  # those before its start, and its own
        self.longest_stall = 0.0

    @property
    def stuck(self) -> bool:
        return self.lane.busy or (self.task is not None and not self.task.done())


class SessionExecutor:
    """An `Executor`. A session cannot be killed: one that will not end is reported and left behind."""

    def __init__(self, agent: Agent, site: Site, retire: Callable[[], None]) -> None:
        self.retiring_because: str | None = None
        self._agent = agent
        self._site = site
        self._retire = retire
        self._loop = shared_loop()
        self._stalls = Stalls(self._loop)
        self._runs: dict[str, _Run] = {}  # whoever takes a run out of here reports it
        self._stuck: dict[str, _Run] = {}
        self._ready: deque[_Run] = deque()
        self._is_loop_woken = False
        threading.Thread(target=self._watch, name="rollyard-watchdog", daemon=True).start()

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        run = _Run(lease, self._site, done)
        run.stalls_not_owed = self._stalls.total_seconds
        self._runs[run.id] = run
        if run.scratch.needs_preparing:
            threads.submit(self._prepare, run)
        else:
            self._begin_soon(run)

    def stop(self, attempt_id: str) -> None:
        if run := self._runs.get(attempt_id):
            run.give_up_at = time.monotonic() + CLOSING_SECONDS
            run.scratch.switch.stop()
            self._loop.call_soon_threadsafe(lambda: run.task and run.task.cancel())

    def held_seconds(self, attempt_id: str) -> float:
        run = self._runs.get(attempt_id)
        return run.scratch.held_seconds + self._stalled(run) if run else math.inf

    def _stalled(self, run: _Run) -> float:
        return max(0, self._stalls.total_seconds - run.stalls_not_owed)

    def _prepare(self, run: _Run) -> None:
        try:
            report = run.scratch.prepare()
        except Exception as error:
            report = {"ending": "lost", "message": f"the worker could not prepare it: {error}"}
        if report:
            self._end(run, report)
        else:
            self._begin_soon(run)

    def _begin_soon(self, run: _Run) -> None:
        """Waking the loop takes a system call and a switch of threads, so one wake serves all that are ready."""
        self._ready.append(run)
        if not self._is_loop_woken:
            self._is_loop_woken = True
            self._loop.call_soon_threadsafe(self._begin_ready)

    def _begin_ready(self) -> None:
        self._is_loop_woken = False
        while self._ready:
            run = self._ready.popleft()
            self._stalls.owners[self._loop.create_task(self._conduct(run))] = run.id

    async def _conduct(self, run: _Run) -> None:
        if run.scratch.switch.stopped:
            self._end(run, {"ending": "released"})
            return
        run.task, run.started_at = asyncio.current_task(), time.monotonic()
        session_log.set(run.log)
        ending = await play(self._agent, run.attempt, run.lane)
        if run.lane.busy:
            self._stuck[run.id] = run
        self._end(run, self._describe(run, ending), ending.result)

    def _describe(self, run: _Run, ending: Ending) -> Report:
        if not ending.error:
            return {"exit_code": 0}
        run.log.add_on_new_line(ending.log)
        report: Report = {"exit_code": 1}
        if run.scratch.switch.stopped:
            return report
        return report | {"message": f"the {run.stage} raised {ending.cause}"}

    def _end(self, run: _Run, report: Report, result: bytes | None = None) -> None:
        if not self._runs.pop(run.id, None):
            return
        report = {"id": run.id, "run_seconds": time.monotonic() - run.started_at, **report}
        if log := run.log.text():
            report["log"] = log
        if (blocked := min(run.longest_stall, self._stalled(run))) >= _HARMFUL_STALL_SECONDS:
            report["blocked_seconds"] = blocked
        if run.steps.used or run.scratch.used or len(result or b"") > MAX_RESULT_BYTES:
            threads.submit(self._hand_over, run, report, result)
        else:
            run.done(report | {"result": result and result.decode()})

    def _hand_over(self, run: _Run, report: Report, result: bytes | None) -> None:
        try:
            run.steps.flush()
            problem = run.steps.problem
            if result and len(result) > MAX_RESULT_BYTES:
                problem = post_result(run.api, result) or problem
            elif result:
                report["result"] = result.decode()
            report = run.scratch.keep({"message": problem, **report} if problem else report)
        except Exception as error:
            report |= {"ending": "lost", "message": f"the worker could not hand over its records: {error}"}
        run.scratch.remove()
        run.done(report)

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            owner, seconds = self._stalls.tick()
            if culprit := self._runs.get(owner or ""):
                culprit.stalls_not_owed += seconds
            if (stall := self._stalls.recent_seconds) >= _HARMFUL_STALL_SECONDS:
                for run in self._runs.copy().values():
                    run.longest_stall = max(run.longest_stall, stall)
            self._give_up_on_overdue()
            for attempt_id, run in self._stuck.copy().items():
                if not run.stuck:
                    del self._stuck[attempt_id]
            # While the culprit has time left, the others wait with their clocks stopped.
            if not culprit and self._stalls.current_seconds >= (CLOSING_SECONDS if owner else _UNOWNED_STALL_SECONDS):
                self._retire_because("a session has blocked the event loop for good")
                # With no culprit to charge, a free retry for all would repeat for ever.
                report = {"ending": "released"} if owner else {"ending": "lost", "message": self.retiring_because}
                for run in self._runs.copy().values():
                    run.scratch.switch.stop()
                    self._end(run, report)
            elif len(self._stuck) >= _MOST_STUCK:
                self._retire_because(f"{len(self._stuck)} sessions that ran out of time are still running")

    def _give_up_on_overdue(self) -> None:
        now = time.monotonic()
        for run in self._runs.copy().values():
            if run.give_up_at <= now:
                self._stuck[run.id] = run
                if run.task:
                    run.log.add_on_new_line(f"The session had not ended {CLOSING_SECONDS} s after it was cancelled.")
                self._end(run, {} if run.task else {"ending": "released"}, metrics_only(run.attempt))

    def _retire_because(self, reason: str) -> None:
        self.retiring_because = reason
        self._retire()
