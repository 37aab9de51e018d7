"""Pure readings of a pod's status: is it over, how did it end, and what keeps it from starting."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard_operator.manifests import AGENT
from rollyard_operator.problems import Problem

START_PATIENCE_SECONDS = 300
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
# Kubernetes rounds a container's times down to the second.
_ROUNDING_SECONDS = 1
_MESSAGE_BYTES, _POD_MESSAGE_BYTES = 4 << 10, 12 << 10


@dataclass(frozen=True)
class Ending:
    """`container` is the one whose log tells the story."""

    ending: Literal["exited", "timeout", "lost", "released"]
    message: str | None = None
    exit_code: int | None = None
    result: str | None = None
    run_seconds: float | None = None
    container: str = AGENT


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def is_running(pod: JsonObject) -> bool:
    """Whether anything in the pod runs or may yet run. A terminating pod does, until its containers have stopped."""
    status = pod["status"]
    if status.get("phase") in ("Succeeded", "Failed"):
        return False
    return "containerStatuses" not in status or any("terminated" not in state for state in _states(pod).values())


def has_started(pod: JsonObject) -> bool:
    return not _states(pod).get(AGENT, {}).keys().isdisjoint(("running", "terminated"))


def ending_of(pod: JsonObject, *, allowed_seconds: float, now: float) -> Ending | None:
    """None while the `agent` container has yet to start or finish. Sidecars have no say."""
    states = _states(pod)
    agent = states.get(AGENT, {})
    # Even with exit code 0: a program that obeyed SIGTERM did not finish its work.
    if cause := _disruption(pod):
        return Ending("lost", cause)
    if running := agent.get("running"):
        ran = now - timestamp(running["startedAt"])
        return Ending("timeout", run_seconds=ran) if ran > allowed_seconds + _ROUNDING_SECONDS else None
    ended = agent.get("terminated")
    if ended and ended.get("reason") != "ContainerStatusUnknown":
        return _exit(pod, ended, allowed_seconds)
    if pod["status"].get("phase") != "Failed" and not ended:
        return None
    for name, state in states.items():
        if (code := state.get("terminated", {}).get("exitCode")) and name in _plain_init_containers(pod):
            cause = f"init container {name} exited with code {code}. {state['terminated'].get('message', '')}"
            return Ending("lost", cause.strip(), exit_code=code, container=name)
    return Ending("lost", _pod_failure(pod))


def _exit(pod: JsonObject, ended: JsonObject, allowed_seconds: float) -> Ending:
    code, text = ended["exitCode"], ended.get("message")
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return Ending("exited", f"the command could not start: {text}", code)
    times = [timestamp(ended[field]) for field in ("startedAt", "finishedAt") if ended.get(field)]
    ran = max(0, times[1] - times[0]) if len(times) == 2 and times[0] > 0 else None
    if ran and ran > allowed_seconds + _ROUNDING_SECONDS:
        return Ending("timeout", run_seconds=ran)
    if code and ended.get("reason") == "OOMKilled":
        return Ending("exited", "it ran out of memory (OOMKilled): raise its limit in podTemplate", code, None, ran)
    if code and (pod["status"].get("reason") or ended.get("reason") == "Unknown"):
        return Ending("lost", _pod_failure(pod))
    limit = min(_MESSAGE_BYTES, _POD_MESSAGE_BYTES // len(_states(pod)))
    if not code and text and len(text.encode()) >= limit and not _is_json(text):
        cause = f"its result was cut off at {limit} bytes: send a larger one to POST /v1/attempt/result"
        return Ending("exited", cause, code, None, ran)
    return Ending("exited", None, code, text, ran)


def obstacle(pod: JsonObject) -> Problem | None:
    """What the pod's own status says is keeping it from starting."""
    name = pod["metadata"]["name"]
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return Problem("Unschedulable", f"pod {name} cannot be scheduled: {unscheduled.get('message', '')}")
    for container, state in _states(pod).items():
        waiting = state.get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _ORDINARY_WAITS:
            return Problem(
                reason, f"container {container} of pod {name} cannot start: {waiting.get('message', reason)}"
            )
    return None


def is_hopeless(problem: Problem, waited_seconds: float) -> bool:
    """A pod waits for a node for as long as it takes, since a busy cluster frees up and an autoscaler adds nodes."""
    if problem.reason == "InvalidImageName":
        return True
    return problem.reason != "Unschedulable" and waited_seconds > START_PATIENCE_SECONDS


def _states(pod: JsonObject) -> dict[str, JsonObject]:
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    return {container["name"]: container.get("state", {}) for container in statuses}


def _plain_init_containers(pod: JsonObject) -> set[str]:
    return {init["name"] for init in pod["spec"].get("initContainers", []) if "restartPolicy" not in init}


def _condition(pod: JsonObject, kind: str, status: str) -> JsonObject | None:
    return next((c for c in pod["status"].get("conditions", []) if (c["type"], c["status"]) == (kind, status)), None)


def _disruption(pod: JsonObject) -> str | None:
    name = pod["metadata"]["name"]
    if target := _condition(pod, "DisruptionTarget", "True"):
        return f"pod {name} was disrupted ({target.get('reason')}): {target.get('message', '')}"
    return f"pod {name} was deleted" if "deletionTimestamp" in pod["metadata"] else None


def _pod_failure(pod: JsonObject) -> str:
    status = pod["status"]
    cause = f"({status.get('reason', 'Unknown')}): {status.get('message', 'its node lost track of it')}"
    return f"pod {pod['metadata']['name']} failed {cause}"


def _is_json(text: str) -> bool:
    try:
        jsontext.loads(text)
    except ValueError:
        return False
    return True
