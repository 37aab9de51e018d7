"""The table of verdicts in docs/concepts.md, as tasks for `agent.py`.

`test_table.py` runs it under Process and Session, and `tests/e2e/test_verdicts.py` under Pod. The row on sidecars,
disks and nodes needs more than a task: it is in the latter, and in `tests/worker/test_full_disk.py`.
"""

from pathlib import Path
from typing import NamedTuple

AGENT = Path(__file__).with_name("agent.py").read_text()


class Row(NamedTuple):
    does: list[str]
    verdict: str
    """lost, failed, or scored and its reward."""
    stop_reason: str | None = None
    says: str = ""
    times_out: bool = False


TABLE = {
    "gave up on a call": Row(["briefly hang"], "lost", says="gave up on a model call"),
    "gave up, and went on": Row(["briefly hang", "answer"], "lost", says="gave up on a model call"),
    "gave up, and then crashed": Row(["answer", "briefly hang", "crash"], "lost", says="gave up on a model call"),
    "ended with a call running": Row(["answer", "leave a call running"], "lost", says="model call"),
    "the model server failed a call": Row(["answer", "fail"], "lost", says="status 500: CUDA error"),
    "timed out waiting": Row(["hang"], "lost", says="timed out after waiting", times_out=True),
    "gave up, and its retry was answered": Row(["briefly hang-once", "hang-once"], "scored 1", "completed"),
    "the engine refused every call": Row(["refuse", "refuse"], "failed", says="maximum context length is 2048"),
    "the engine refused, and it crashed": Row(["refuse", "crash"], "failed", says="with a longer context"),
    "the gateway refused every call": Row(["send nonsense"], "failed", says="the gateway refused a call: the body"),
    "crashed before its first call": Row(["crash"], "failed", "crashed", "missing_module"),
    "timed out before its first call": Row(["sleep"], "failed", "timeout", "no model call", times_out=True),
    "answered": Row(["answer"], "scored 1", "completed"),
    "answered, then crashed": Row(["answer", "crash"], "scored 0", "crashed"),
    "answered, then timed out": Row(["answer", "sleep"], "scored 0", "timeout", times_out=True),
    "answered, then out of context": Row(["answer", "refuse"], "scored 0", "completed"),
    "answered, then out of budget": Row(["answer", "answer", "answer"], "scored 0", "limit"),
}


def jobs(model, isolation, timeout_seconds):
    """A spec and its tasks for the rows that time out, and another for those that must not."""
    for times_out in (True, False):
        config = {"command": ["python", "-c", AGENT], "onFailure": "Verify", "maxAttempts": 1, "maxLostAttempts": 2}
        spec = {
            "config": config | {"timeoutSeconds": timeout_seconds if times_out else 120},
            "verifier": {"command": ["python", "-c", AGENT, "verify"], "isolation": "Session"},
            "model": {"name": model, "maxCalls": 2},
            "isolation": isolation,
            "parallelism": 4,
        }
        yield spec, [{"row": name, "does": row.does} for name, row in TABLE.items() if row.times_out == times_out]


def check(rollouts):
    rollouts = {rollout.input["row"]: rollout for rollout in rollouts}
    found = {name: (_verdict(rollout), rollout.stop_reason) for name, rollout in rollouts.items()}
    assert found == {name: (row.verdict, row.stop_reason) for name, row in TABLE.items()}
    for name, row in TABLE.items():
        assert not row.says or row.says in rollouts[name].error.message, name


def _verdict(rollout):
    if rollout.state == "succeeded":
        return f"scored {rollout.reward:g}"
    assert rollout.reward is None
    # The budgets differ, which tells the two apart.
    return {1: "failed", 2: "lost"}[rollout.attempt]
