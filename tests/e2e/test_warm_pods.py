"""Process and Session isolation. The jobs that nobody changes are all applied at the start."""

import pytest

from tests.support.cluster import PLAIN_IMAGE, eventually, manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

PLATFORM_IMAGE = "rollyard/platform:dev"
HOST = 'echo "{\\"output\\": \\"$(cat /etc/hostname)\\"}" > "$ROLLYARD_RESULT_FILE"'
REWARD = """echo '{"reward": 1}' > "$ROLLYARD_RESULT_FILE\""""
SESSION = """
import os, rollyard
def agent(attempt):
    if attempt.input.get("poison"):
        os._exit(9)
    return float(os.environ["REWARD"])
rollyard.run_agent(agent)
"""
NO_PYTHON = {"spec": {"containers": [{"name": "agent", "env": [{"name": "PATH", "value": "/absent"}]}]}}
CRASH_LOOPS = {
    "no-python": ("needs python3", {"isolation": "Process", "podTemplate": NO_PYTHON}),
    "no-import": ("out of cheese", {"isolation": "Session", "script": "echo out of cheese; exit 3"}),
    "no-call": ("must call rollyard.run_agent", {"isolation": "Session", "pool": {"replaceAfterAttempts": 1}}),
}


def session(name, rows, config=None, **spec):
    config = {"command": ["python", "-c", SESSION], "env": {"REWARD": 0.5}} | (config or {})
    return manifest(name, image=PLATFORM_IMAGE, isolation="Session", config=config, tasks={"inline": rows}, **spec)


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


@pytest.fixture(scope="module", autouse=True)
def applied(release):
    verifier = {"command": ["sh", "-c", REWARD]}
    release.create(
        manifest("shared", HOST, isolation="Process", samplesPerTask=20, verifier=verifier),
        manifest(
            "single-use", HOST, isolation="Process", samplesPerTask=6, parallelism=2, pool={"replaceAfterAttempts": 1}
        ),
        session("sessions", [{}] * 50, parallelism=16),
        session("mixed", [{}] * 2, verifier=verifier | {"isolation": "Pod", "image": PLAIN_IMAGE}),
        session("poisoned", [{"poison": True}, {}], {"maxLostAttempts": 1}, pool={"attemptsPerPod": 1}, parallelism=1),
        *(manifest(name, **spec) for name, (_, spec) in CRASH_LOOPS.items()),
    )


def test_attempts_share_a_pod_of_an_image_without_rollyard(release):
    assert release.wait("shared", phase="Complete", progress="20/20")["meanReward"] == 1
    assert len({rollout.output for rollout in release.rollouts("shared")}) == 1
    release.no_pods("shared")


def test_a_single_use_pod_runs_one_attempt(release):
    release.wait("single-use", phase="Complete")
    assert len({rollout.output for rollout in release.rollouts("single-use")}) == 6


def test_sessions_get_the_jobs_env(release):
    status = release.wait("sessions", phase="Complete")
    assert (status["counts"]["succeeded"], status["meanReward"]) == (50, 0.5)


def test_each_stage_has_its_own_isolation(release):
    release.wait("mixed", phase="Complete")
    assert [rollout.reward for rollout in release.rollouts("mixed")] == [1, 1]


@pytest.mark.parametrize("name", CRASH_LOOPS)
def test_a_crash_loop_fails_the_job_with_its_cause(release, name):
    status = release.wait(name, phase="Failed")
    assert (status["reason"], CRASH_LOOPS[name][0] in status["message"]) == ("CrashLoop", True), status
    release.no_pods(name)


def test_a_task_that_kills_its_pod_fails_alone(release):
    release.wait("poisoned", phase="Complete")
    assert [rollout.state for rollout in release.rollouts("poisoned")] == ["failed", "succeeded"]


def test_an_open_job_stays_warm_and_its_pods_drain(release):
    script = "touch /tmp/began; until test -e /tmp/go; do sleep 0.2; done; " + HOST
    sidecar = {"spec": {"containers": [{"name": "sidecar", "image": PLAIN_IMAGE, "command": ["sleep", "900"]}]}}
    spec = {"isolation": "Process", "tasks": {"keepOpen": True}, "pool": {"attemptsPerPod": 1}, "podTemplate": sidecar}
    release.create(manifest("warm", script, parallelism=2, **spec))
    release.running_pods("warm", 2)
    release.patch("warm", parallelism=1)
    eventually(lambda: len(release.pods("warm")) == 1, "the pool to shrink")
    (deleted,) = names(release.pods("warm"))
    release.kubectl("delete", "pod", deleted)
    (pod,) = names(release.running_pods("warm", 1))

    release.store.add_tasks("warm", [{}, {}])
    eventually(lambda: not release.kubectl("exec", pod, "--", "ls", "/tmp/began", check=False).returncode, "an attempt")
    release.patch("warm", suspend=True)
    eventually(lambda: "deletionTimestamp" in release.get("pod", pod)["metadata"], "the pod to drain")
    release.kubectl("exec", pod, "--", "touch", "/tmp/go", check=False)
    release.no_pods("warm")
    first, second = release.rollouts("warm")
    assert (first.output, first.attempt, second.state) == (pod, 1, "queued")
    release.kubectl("delete", "rolloutjob", "warm")


def test_agents_make_way_for_verifiers_that_find_no_room(release):
    # The class keeps the quota from other jobs' pods. It is not namespaced, so it takes the namespace's name.
    name = release.namespace
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}
    quota = {"hard": {"pods": "2"}, "scopeSelector": scope}
    template = {"spec": {"priorityClassName": name}}
    release.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": 0},
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "two"}, "spec": quota},
    )
    try:
        release.kubectl("wait", "--for=jsonpath={.status.hard.pods}=2", "resourcequota/two")
        verifier = {"command": ["sh", "-c", REWARD], "isolation": "Pod", "podTemplate": template}
        spec = {"isolation": "Process", "tasks": {"keepOpen": True}, "pool": {"attemptsPerPod": 1}, "parallelism": 2}
        release.create(manifest("crowded", podTemplate=template, verifier=verifier, **spec))
        release.running_pods("crowded", 2)
        release.store.add_tasks("crowded", [{}] * 3)
        assert release.wait("crowded", progress="3/3")["meanReward"] == 1
    finally:
        release.kubectl("delete", "rolloutjob/crowded", "resourcequota/two", f"priorityclass/{name}", check=False)
