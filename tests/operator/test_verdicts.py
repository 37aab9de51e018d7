import pytest

from rollyard_operator.manifests import COLLECTOR, SETUP_ANNOTATION
from rollyard_operator.problems import Problem
from rollyard_operator.verdicts import (
    ending_of,
    is_hopeless,
    is_running,
    obstacle,
    setup_seconds,
    timestamp,
    with_artifacts,
)

START = "2030-01-01T00:00:00Z"
RUNNING = {"running": {"startedAt": START}}
WAITING = {"waiting": {"reason": "PodInitializing"}}
EVICTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


def ended(code, second=5, **fields):
    return {
        "terminated": {"exitCode": code, "startedAt": START, "finishedAt": f"2030-01-01T00:00:{second:02}Z"} | fields
    }


def pod(agent=None, *, sidecar=None, init=None, deleted=False, **status):
    states = [{"name": name, "state": state} for name, state in {"agent": agent, "sidecar": sidecar}.items() if state]
    if states:
        status["containerStatuses"] = states
    if init:
        status["initContainerStatuses"] = [{"name": "init", "state": init}]
    metadata = {"name": "p"} | ({"deletionTimestamp": START} if deleted else {})
    return {"metadata": metadata, "spec": {"initContainers": [{"name": "init"}]}, "status": status}


def judged(pod, second=6):
    return ending_of(pod, allowed_seconds=10, now=timestamp(START) + second)


@pytest.mark.parametrize(
    ("seen", "ending", "cause"),
    [
        (pod(ended(0), sidecar=RUNNING), "exited", None),
        (pod(ended(3)), "exited", None),
        (pod(ended(0), phase="Failed", reason="DeadlineExceeded"), "exited", None),
        (pod(ended(0, second=30)), "timeout", None),
        (pod(ended(137, reason="OOMKilled")), "exited", "out of memory"),
        (
            pod(ended(128, reason="StartError", message="no such", startedAt="1970-01-01T00:00:00Z")),
            "exited",
            "no such",
        ),
        (pod(ended(0, message="x" * 4096)), "exited", "cut off at 4096"),
        (pod(ended(0, message='"' + "x" * 4094 + '"')), "exited", None),
        (pod(ended(0), deleted=True), "lost", "was deleted"),
        (pod(RUNNING, conditions=[EVICTED]), "lost", "PreemptionByScheduler"),
        (pod(ended(137), phase="Failed", reason="Evicted", message="low on disk"), "lost", "low on disk"),
        (pod(ended(137, reason="ContainerStatusUnknown")), "lost", "lost track"),
        (pod(ended(255, reason="Unknown")), "lost", "lost track"),
        (pod(phase="Failed", reason="OutOfcpu"), "lost", "OutOfcpu"),
        (pod(WAITING, init=ended(1), phase="Failed"), "lost", "init container init exited with code 1"),
    ],
)
def test_endings(seen, ending, cause):
    end = judged(seen)
    assert end.ending == ending
    assert cause in end.message if cause else end.message is None


def test_the_timeout_counts_from_the_containers_start():
    assert judged(pod(WAITING), second=999) is None
    assert judged(pod(RUNNING, sidecar=ended(0)), second=10.9) is None
    assert judged(pod(RUNNING), second=11.1).ending == "timeout"


def test_a_pod_counts_against_parallelism_until_all_of_it_has_stopped():
    assert all(map(is_running, [pod(), pod(RUNNING, deleted=True), pod(ended(0), sidecar=RUNNING)]))
    assert not any(map(is_running, [pod(ended(0), phase="Running"), pod(WAITING, phase="Failed")]))


def test_a_failed_pull_is_shown_at_once_and_given_up_on_later():
    assert obstacle(pod(WAITING)) is None
    problem = obstacle(pod({"waiting": {"reason": "ImagePullBackOff", "message": "manifest unknown"}}))
    assert problem == ("ImagePullBackOff", "container agent of pod p cannot start: manifest unknown")
    assert (is_hopeless(problem, 299), is_hopeless(problem, 301)) == (False, True)
    assert not is_hopeless(Problem("Unschedulable", ""), 86400)


def at(second):
    return f"2030-01-01T00:00:{second:02}Z"


@pytest.mark.parametrize(("second", "ending"), [(4, "lost"), (5, "lost"), (6, "exited")])
def test_an_exit_counts_if_it_came_before_the_disruption(second, ending):
    deleted = pod(ended(0, second=5))
    deleted["metadata"] |= {"deletionTimestamp": at(second + 30), "deletionGracePeriodSeconds": 30}
    drained = EVICTED | {"lastTransitionTime": at(second)}
    assert judged(deleted).ending == judged(pod(ended(0, second=5), conditions=[drained])).ending == ending
    assert judged(pod(ended(0, second=5), conditions=[drained | {"reason": "TerminationByKubelet"}])).ending == "lost"


@pytest.mark.parametrize(
    ("state", "started", "ending"),
    [
        (ended(3, message="mark"), False, "lost"),
        (ended(137, message="mark", reason="OOMKilled"), False, "lost"),
        (ended(128, message="no sh", reason="StartError"), False, "lost"),
        (RUNNING, False, "lost"),
        (RUNNING, True, "timeout"),
        (ended(3, message="guess"), False, "exited"),
    ],
)
def test_only_the_setups_failures_are_lost(state, started, ending):
    seen = pod(state)
    seen["metadata"]["annotations"] = {SETUP_ANNOTATION: "mark"}
    seen["status"]["containerStatuses"][0]["started"] = started
    assert judged(seen, second=20).ending == ending


def test_the_setups_time_is_known_once_the_agent_has_started():
    seen, now = pod(RUNNING), timestamp(START) + 4
    assert setup_seconds(pod(), limit=10, now=now) is setup_seconds(seen, limit=10, now=now) is None
    seen["status"]["containerStatuses"][0]["started"] = True
    assert [setup_seconds(seen, limit=10, now=now + later) for later in (0, 60)] == [4, 10]


def test_an_ending_waits_for_the_collector():
    def after(state):
        seen = pod(ended(0))
        seen["status"]["containerStatuses"].append({"name": COLLECTOR, "state": state})
        return with_artifacts(seen, judged(seen))

    assert after(RUNNING) is None
    assert after(ended(0)) == judged(pod(ended(0)))
    assert (after(ended(0, message="too big")).message, after(ended(1)).ending) == ("too big", "lost")


NO_IMAGE = {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}}
BEFORE = {"terminated": {"exitCode": 1, "finishedAt": "2029-12-31T23:59:59Z"}}


@pytest.mark.parametrize(
    ("native", "agent", "state", "last_state", "cause"),
    [
        (False, RUNNING, NO_IMAGE, {}, "sidecar side could not start: manifest unknown"),
        (False, ended(0), NO_IMAGE, {}, "sidecar side could not start: manifest unknown"),
        (False, RUNNING, BEFORE, {}, "sidecar side exited with code 1"),
        (False, ended(0), ended(2), {}, "sidecar side exited with code 2"),
        (False, ended(1), ended(137, 3, reason="OOMKilled"), {}, "sidecar side ran out of memory"),
        (False, ended(0), ended(0, 1), {}, None),
        (False, ended(0), ended(1, 6), {}, None),
        (True, ended(0), RUNNING, ended(0, 3), "sidecar side exited with code 0"),
        (True, RUNNING, {"waiting": {"reason": "CrashLoopBackOff"}}, BEFORE, "sidecar side exited with code 1"),
        (True, ended(0), ended(1), {}, "sidecar side exited with code 1"),
        (True, ended(0), ended(143, 8), ended(1, 2), "sidecar side exited with code 1"),
        (True, ended(0), ended(143, 8), BEFORE, None),
        (True, ended(0), RUNNING, BEFORE, None),
        (True, ended(0), ended(143), {}, None),
        (True, ended(0), ended(1, 6), {}, None),
    ],
)
def test_an_attempt_is_lost_if_a_sidecar_was_missing_for_any_of_its_run(native, agent, state, last_state, cause):
    seen = pod(agent)
    statuses = seen["status"].setdefault("initContainerStatuses" if native else "containerStatuses", [])
    statuses.append({"name": "side", "state": state, "lastState": last_state})
    assert (judged(seen).ending, judged(seen).message) == ("lost" if cause else "exited", cause)
