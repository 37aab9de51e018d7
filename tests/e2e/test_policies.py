"""Jobs in namespaces with Pod Security, LimitRanges and quotas, and with a stand-in for Kueue."""

import json
import time
import uuid
from datetime import UTC, datetime

import pytest

from tests.support.cluster import SH_IMAGE, Release, chosen_context, eventually, installed, manifest, remove

pytestmark = [pytest.mark.e2e, pytest.mark.long]

QUEUE = "kueue.x-k8s.io/queue-name"
SCORE = ["sh", "-c", r'echo {\"reward\":1} > "$ROLLYARD_RESULT_FILE"']
SHARED = {"command": SCORE, "sameContainer": True}
ONE_TRY = {"maxAttempts": 1, "maxLostAttempts": 1}
SIZED = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "200m", "memory": "256Mi"}}
RANGE = {
    "type": "Container",
    "min": {"cpu": "20m", "memory": "100Mi"},
    "max": {"cpu": "500m", "memory": "512Mi"},
    "maxLimitRequestRatio": {"cpu": "10", "memory": "3"},
    "default": SIZED["limits"],
    "defaultRequest": SIZED["requests"],
}


def resource(kind, **spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "policy"}, "spec": spec}


def template(**agent):
    return {"spec": {"containers": [{"name": "agent"} | agent]}}


@pytest.fixture(scope="module")
def teams():
    """A namespace for each policy, since the operator remembers one for a while."""
    names = ("strict", "undefaulted", "quota", "queued")
    teams = {name: Release(chosen_context(), f"rollyard-e2e-{uuid.uuid4().hex[:6]}") for name in names}
    try:
        for team in teams.values():
            team.kubectl("create", "namespace", team.namespace)
        namespaces = json.dumps([team.namespace for team in teams.values()])
        with installed("--set-json", f"operator.extraNamespaces={namespaces}") as release:
            for team in teams.values():
                team.store = release.store
            yield teams | {"plain": release}
    finally:
        for team in teams.values():
            remove(team)


def all_score(team, *jobs):
    team.create(*jobs)
    for job in jobs:
        status = team.wait(job["metadata"]["name"], phase="Complete")
        assert (status["meanReward"], status["counts"]["failed"], status.get("lastError")) == (1, 0, None)


def with_helpers(name, **spec):
    """Its pods have the containers that collect and fetch artifacts."""
    config = {"artifacts": ["a"]}
    return manifest(name, 'echo x > "$ROLLYARD_ARTIFACTS/a"', config=config, verifier={"command": SCORE}, **spec)


def test_every_kind_of_pod_passes_restricted_and_a_limit_range(teams):
    team = teams["strict"]
    team.kubectl("label", "namespace", team.namespace, "pod-security.kubernetes.io/enforce=restricted")
    team.create(resource("LimitRange", limits=[RANGE]))
    as_user = {"spec": {"securityContext": {"runAsUser": 1234}}}
    rows = {"inline": [{"image": SH_IMAGE}, {"image": "rollyard/math:dev"}], "imageField": "image"}
    all_score(
        team,
        with_helpers("from-file", image="rollyard/math:dev", tasks={"file": "data/tasks.jsonl", "limit": 1}),
        manifest("warm", isolation="Process", podTemplate=as_user, verifier={"command": SCORE}),
        manifest("shared", tasks=rows, parallelism=1, verifier=SHARED),
    )
    assert "pulling_ahead_paused" not in teams["plain"].kubectl("logs", "deployment/rollyard-operator").stdout

    team.create(manifest("root"))
    assert "set securityContext.runAsUser" in team.wait("root", reason="CreateContainerConfigError")["message"]
    team.kubectl("delete", "rolloutjob", "root", "--wait=false")


def test_an_image_is_still_root_where_that_is_allowed(teams):
    is_root = "touch /tmp/file && chown 5 /tmp/file"
    all_score(
        teams["plain"], manifest("as-root", is_root, verifier={"command": ["sh", "-c", f"{is_root} && {SCORE[2]}"]})
    )


def test_a_range_with_no_defaults_and_a_quota_that_demands_requests(teams):
    team = teams["undefaulted"]
    ratio = {"type": "Container", "maxLimitRequestRatio": {"cpu": "10", "memory": "2"}}
    whole = {"type": "Pod", "min": {"memory": "100Mi"}, "max": {"cpu": "800m", "memory": "600Mi"}}
    hard = {"requests.cpu": "9", "requests.memory": "9Gi", "limits.cpu": "9", "limits.memory": "9Gi"}
    team.create(resource("LimitRange", limits=[ratio, whole]), resource("ResourceQuota", hard=hard))
    team.kubectl("wait", "--for=jsonpath={.status.hard}", "resourcequota/policy")
    all_score(team, with_helpers("sized", podTemplate=template(resources=SIZED)))

    team.kubectl("delete", "limitrange", "policy")
    team.create(manifest("unsized"))
    assert "must specify limits.cpu for: agent" in team.wait("unsized", reason="FailedCreate")["message"]
    team.kubectl("delete", "rolloutjob", "unsized", "--wait=false")


def shows(team, name, *, running, queued, text):
    def seen():
        job, counts = team.store.get_job(name), team.status(name)["counts"]
        shown = {(counts["running"], counts["queued"]), (job.counts.running, job.counts.queued)}
        return shown == {(running, queued)} and text in (job.message or "")

    eventually(seen, lambda: f"{running} running and {queued} queued: {team.status(name)}", 60)


def test_attempts_that_wait_for_quota_are_queued_and_spend_nothing(teams):
    team = teams["quota"]
    # The runner's pod, and one other.
    team.create(resource("ResourceQuota", hard={"pods": "2"}))
    team.kubectl("wait", "--for=jsonpath={.status.hard}", "resourcequota/policy")
    team.create(manifest("crowded", "sleep 600", image=SH_IMAGE, samplesPerTask=3, verifier=SHARED))
    team.wait("crowded", reason="FailedCreate")
    shows(team, "crowded", running=1, queued=2, text="exceeded quota")

    config = ONE_TRY | {"timeoutSeconds": 4}
    team.create(manifest("held", image=SH_IMAGE, samplesPerTask=3, config=config))
    team.wait("held", reason="FailedCreate")
    shows(team, "held", running=0, queued=3, text="exceeded quota")
    time.sleep(6)
    team.kubectl("delete", "rolloutjob", "crowded")
    team.kubectl("delete", "resourcequota", "policy")
    assert team.wait("held", phase="Complete")["counts"]["succeeded"] == 3
    assert [rollout.attempt for rollout in team.rollouts("held")] == [1, 1, 1]
    assert team.store.get_job("held").message is None


def queued(name, script, **spec):
    """The template has the gate that Kueue's webhook would add."""
    gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    job = manifest(name, script, podTemplate=gated, **spec)
    job["metadata"]["labels"] = {QUEUE: "batch"}
    return job


def admit(team, name, finalizers=()):
    """Removes the gate of one pod, as Kueue does."""
    pod = eventually(lambda: next((pod for pod in team.pods(name) if "schedulingGates" in pod["spec"]), None), "a gate")
    assert pod["metadata"]["labels"][QUEUE] == "batch"
    change = {"metadata": {"finalizers": finalizers}, "spec": {"schedulingGates": None}}
    team.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", json.dumps(change))
    return pod["metadata"]["name"]


def test_a_wait_for_kueue_is_shown_and_is_no_timeout(teams):
    team = teams["queued"]
    kinds = {"in-pod": {}, "in-pool": {"isolation": "Process"}, "in-sandbox": {"verifier": SHARED}}
    config = ONE_TRY | {"timeoutSeconds": 4}
    team.create(*(queued(name, "true", config=config, **spec) for name, spec in kinds.items()))
    for name in kinds:
        team.wait(name, reason="WaitingForKueue")
        shows(team, name, running=0, queued=1, text="waits for Kueue to admit it from queue batch")
    time.sleep(6)
    for name in kinds:
        admit(team, name)
    for name in kinds:
        assert team.wait(name, phase="Complete")["counts"]["succeeded"] == 1


def test_a_preempted_attempt_is_lost_and_never_scored(teams):
    team = teams["queued"]
    obeys = f"trap '{SCORE[2]}; exit 0' TERM; [ $ROLLYARD_ATTEMPT = 2 ] || {{ sleep 600 & wait; }}"
    team.create(queued("preempted", obeys, parallelism=1, config={"maxAttempts": 1}))
    pod = admit(team, "preempted", ["kueue.x-k8s.io/managed"])
    try:
        team.running_pods("preempted", 1)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        target = {"type": "TerminationTarget", "status": "True", "reason": "Preempted", "lastTransitionTime": now}
        team.kubectl(
            "patch", "pod", pod, "--subresource=status", "-p", json.dumps({"status": {"conditions": [target]}})
        )
        team.kubectl("delete", "pod", pod, "--wait=false")
        # The finalizer keeps the pod, which must not keep its place.
        admit(team, "preempted")
        status = team.wait("preempted", phase="Complete")
    finally:
        team.kubectl("patch", "pod", pod, "--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    assert "was disrupted (Preempted)" in status["lastError"]
    assert [(each.state, each.attempt, each.reward) for each in team.rollouts("preempted")] == [("succeeded", 2, None)]
