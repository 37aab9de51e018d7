"""Pure readings of a pod's status: is it over, how did it end, and what keeps it from starting."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard_operator.local_images import with_advice
from rollyard_operator.manifests import COLLECTOR, SETUP_ANNOTATION, SETUP_STEPS_ANNOTATION
from rollyard_operator.pod_parts import AGENT, QUEUE_LABEL
from rollyard_operator.problems import Problem
from rollyard_operator.pull_errors import pull_error

START_PATIENCE_SECONDS = 300
# Long enough for the kubelet to have tried again.
_UNREACHABLE_PATIENCE_SECONDS = 30
NOT_STARTED = "the command could not start"
GATED = ("WaitingForKueue", "SchedulingGated")
UNSCHEDULED = ("Unschedulable", *GATED)
"""The reasons of a pod that has no node yet."""
_KUEUE_GATES = "kueue.x-k8s.io/"
_NEEDS_A_USER = "Build the image with a numeric USER other than root, or set securityContext.runAsUser in podTemplate"
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_AFTER_THE_PULL = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# Kubernetes rounds a container's times down to the second.
_ROUNDING_SECONDS = 1
# How a program ends that is asked to stop, and does, or is then killed.
_STOPPED_EXIT_CODES = (0, 137, 143)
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
    if is_over(pod):
        return False
    # Only a finalizer, such as Kueue's, keeps a deleted pod that has no node.
    if "deletionTimestamp" in pod["metadata"] and _condition(pod, "PodScheduled", "False"):
        return False
    return "containerStatuses" not in pod["status"] or any("terminated" not in state for state in _states(pod).values())


def has_started(pod: JsonObject) -> bool:
    return not _states(pod).get(AGENT, {}).keys().isdisjoint(("running", "terminated"))


def is_over(pod: JsonObject) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def ending_of(pod: JsonObject, *, allowed_seconds: float, now: float) -> Ending | None:
    """None while the `agent` container has yet to start or finish."""
    # Even with exit code 0: a program that obeyed SIGTERM did not finish its work.
    if cause := disruption(pod):
        return Ending("lost", cause)
    end = own_ending(pod, allowed_seconds, now)
    if end and end.ending == "lost":
        return end
    return sidecar_failure(pod) or (end and (_setup_failure(pod, end) or end))


def sidecar_failure(pod: JsonObject) -> Ending | None:
    """A sidecar that was not there for all of the `agent` container's run."""
    agent = _states(pod).get(AGENT, {})
    run = agent.get("running") or agent.get("terminated") or {}
    if not run.get("startedAt"):
        return None
    ordinary = _plain_init_containers(pod)
    native = [init for init in pod["status"].get("initContainerStatuses", []) if init["name"] not in ordinary]
    plain = [status for status in pod["status"]["containerStatuses"] if status["name"] not in (AGENT, COLLECTOR)]
    for sidecar in native + plain:
        name, state = sidecar["name"], sidecar.get("state", {})
        last_state = sidecar.get("lastState", {})
        lives = [each["terminated"] for each in (state, last_state) if "terminated" in each]
        for ended in lives:
            is_back = "waiting" not in state and ended is not state.get("terminated")
            if _died_during(run, ended, native=sidecar in native, is_back=is_back):
                code = ended["exitCode"]
                how = "ran out of memory" if ended.get("reason") == "OOMKilled" else f"exited with code {code}"
                return Ending("lost", f"sidecar {name} {how}", exit_code=code, container=name)
        waiting = state.get("waiting", {})
        if not lives and (reason := waiting.get("reason")) and reason not in _ORDINARY_WAITS:
            return Ending("lost", f"sidecar {name} could not start: {with_advice(waiting.get('message', reason))}")
    return None


def _died_during(run: JsonObject, ended: JsonObject, *, native: bool, is_back: bool) -> bool:
    """Whether a sidecar that has `ended` was missed by the agent's `run`."""
    finished = timestamp(run["finishedAt"]) if run.get("finishedAt") else math.inf
    if not ended.get("finishedAt") or (died := timestamp(ended["finishedAt"])) > finished:
        return False
    if not native:
        # It may have had one thing to do.
        return bool(ended["exitCode"])
    if is_back and died < timestamp(run["startedAt"]):
        return False
    # Kubernetes stops a native sidecar once the agent has ended, which may be in the same second.
    was_stopped = died == finished and ended["exitCode"] in _STOPPED_EXIT_CODES and ended.get("reason") != "OOMKilled"
    return not was_stopped


def has_collector(pod: JsonObject) -> bool:
    return any(container["name"] == COLLECTOR for container in pod["spec"].get("containers", []))


def with_artifacts(pod: JsonObject, end: Ending) -> Ending | None:
    """The agent's ending once its artifacts are stored, and None until then."""
    ended = _states(pod).get(COLLECTOR, {}).get("terminated")
    if ended is None and not is_over(pod):
        return None
    if ended is None or ended["exitCode"]:
        cause = disruption(pod, COLLECTOR) or f"container {COLLECTOR} failed"
        return Ending("lost", f"its artifacts could not be collected: {cause}", container=COLLECTOR)
    # A file that could not be kept fails the attempt, unless a crash says more.
    return end if end.exit_code or end.message else replace(end, message=ended.get("message"))


def setup_seconds(pod: JsonObject, *, limit: float, now: float) -> float | None:
    """At most how long the preparation took, judging by this sight of the pod. None until it is over."""
    agent = _agent_status(pod)
    if "terminated" in agent.get("state", {}):
        return limit
    running = agent.get("state", {}).get("running")
    return min(limit, now - timestamp(running["startedAt"])) if running and agent.get("started") else None


def _setup_failure(pod: JsonObject, end: Ending) -> Ending | None:
    annotations = pod["metadata"].get("annotations", {})
    mark, what = annotations.get(SETUP_ANNOTATION), annotations.get(SETUP_STEPS_ANNOTATION, "config.setup")
    if not mark or end.ending == "lost":
        return None
    agent = _agent_status(pod)
    ended = agent["state"].get("terminated")
    if (end.message or "").startswith(NOT_STARTED):
        return Ending("lost", f"{what} needs sh in the image, and {end.message}")
    was_set_up = ended.get("message") != mark if ended else agent.get("started")
    if was_set_up:
        return None
    how = "ran past the timeout" if end.ending == "timeout" else f"exited with code {end.exit_code}"
    return Ending("lost", f"{what} {how}", exit_code=end.exit_code)


def timeout_time(pod: JsonObject, allowed_seconds: float) -> float | None:
    """When the `agent` container will have run for too long, if it is running."""
    running = _states(pod).get(AGENT, {}).get("running")
    return timestamp(running["startedAt"]) + allowed_seconds + _ROUNDING_SECONDS if running else None


def own_ending(pod: JsonObject, allowed_seconds: float, now: float) -> Ending | None:
    """How the `agent` container ended, whoever made it."""
    states = _states(pod)
    agent = states.get(AGENT, {})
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
        return Ending("exited", f"{NOT_STARTED}: {text}", code)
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
    if gates := [gate["name"] for gate in pod["spec"].get("schedulingGates", [])]:
        return _gated(pod, gates)
    unscheduled = _condition(pod, "PodScheduled", "False")
    # The condition outlasts the gates, until the scheduler has looked at the pod.
    if unscheduled and unscheduled.get("reason") != "SchedulingGated":
        return Problem("Unschedulable", f"pod {name} cannot be scheduled: {unscheduled.get('message', '')}")
    for container, state in _states(pod).items():
        waiting = state.get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _ORDINARY_WAITS:
            cause = with_advice(waiting.get("message", reason))
            advice = f". {_NEEDS_A_USER}" if "has runAsNonRoot and image" in cause else ""
            return Problem(reason, f"container {container} of pod {name} cannot start: {cause}{advice}")
    return None


def _gated(pod: JsonObject, gates: list[str]) -> Problem:
    metadata = pod["metadata"]
    if not any(gate.startswith(_KUEUE_GATES) for gate in gates):
        return Problem("SchedulingGated", f"pod {metadata['name']} waits for its scheduling gates: {', '.join(gates)}")
    queue = metadata["labels"].get(QUEUE_LABEL)
    where = f" from queue {queue}" if queue else ""
    advice = f"see `kubectl get workloads -n {metadata['namespace']}`"
    return Problem("WaitingForKueue", f"pod {metadata['name']} waits for Kueue to admit it{where}; {advice}")


def is_hopeless(problem: Problem, waited_seconds: float) -> bool:
    """A pod waits for a node for as long as it takes, since a busy cluster frees up and an autoscaler adds nodes."""
    if problem.reason == "InvalidImageName":
        return True
    return problem.reason not in UNSCHEDULED and waited_seconds > START_PATIENCE_SECONDS


def cannot_be_pulled(problem: Problem, waited_seconds: float) -> bool:
    """A quicker rule than `is_hopeless`, for a pod that somebody is waiting for."""
    error = pull_error(problem)
    return error == "refused" or (error == "unreachable" and waited_seconds > _UNREACHABLE_PATIENCE_SECONDS)


def failed_pull(pod: JsonObject) -> Problem | None:
    """The kubelet's own words, if it could not pull the `agent` container's image."""
    waiting = _states(pod).get(AGENT, {}).get("waiting", {})
    problem = Problem(waiting.get("reason", ""), with_advice(waiting.get("message") or waiting.get("reason", "")))
    return problem if pull_error(problem) else None


def has_image(pod: JsonObject) -> bool:
    """Whether its node has got the `agent` container's image, even if the command then could not start."""
    state = _states(pod).get(AGENT, {})
    if "terminated" in state:
        # A pod that is deleted while it waits is shown as terminated too.
        return bool(state["terminated"].get("containerID"))
    return "running" in state or state.get("waiting", {}).get("reason") in _AFTER_THE_PULL


def _states(pod: JsonObject) -> dict[str, JsonObject]:
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    return {container["name"]: container.get("state", {}) for container in statuses}


def _agent_status(pod: JsonObject) -> JsonObject:
    return next((status for status in pod["status"].get("containerStatuses", []) if status["name"] == AGENT), {})


def _plain_init_containers(pod: JsonObject) -> set[str]:
    return {init["name"] for init in pod["spec"].get("initContainers", []) if "restartPolicy" not in init}


def _condition(pod: JsonObject, kind: str, status: str) -> JsonObject | None:
    return next((c for c in pod["status"].get("conditions", []) if (c["type"], c["status"]) == (kind, status)), None)


def disruption(pod: JsonObject, container: str = AGENT) -> str | None:
    """What stopped the pod from outside, unless the container had exited in an earlier second."""
    metadata = pod["metadata"]
    finished = _states(pod).get(container, {}).get("terminated", {}).get("finishedAt")

    def came_later(moment: str | None, less: float = 0) -> bool:
        return bool(finished and moment and 0 < timestamp(finished) < timestamp(moment) - less)

    # The second is Kueue's, for a pod that it preempts.
    target = _condition(pod, "DisruptionTarget", "True") or _condition(pod, "TerminationTarget", "True")
    # The kubelet dates its own evictions from when the containers have stopped.
    if target and (target.get("reason") == "TerminationByKubelet" or not came_later(target.get("lastTransitionTime"))):
        return f"pod {metadata['name']} was disrupted ({target.get('reason')}): {target.get('message', '')}"
    deadline = metadata.get("deletionTimestamp")
    if deadline and not came_later(deadline, less=metadata.get("deletionGracePeriodSeconds", 0)):
        return f"pod {metadata['name']} was deleted"
    return None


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
