"""Changing, interrupting and deleting jobs, and restarting what runs them."""

import json

import pytest

from rollyard.kube.resources import create_rollout_job, delete_rollout_job
from rollyard.schemas.errors import RollyardError
from tests.support.cluster import eventually, manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

UNTIL_TOLD = "trap 'exit 0' TERM; until test -e /tmp/go; do sleep 0.2; done"


def name_of(pod):
    return pod["metadata"]["name"]


def finish(release, pod):
    release.kubectl("exec", name_of(pod), "--", "touch", "/tmp/go", check=False)


def test_suspend_parallelism_and_ttl(release):
    release.create(manifest("paced", UNTIL_TOLD, samplesPerTask=3, parallelism=1, suspend=True))
    release.wait("paced", phase="Suspended", progress="0/3")
    assert not release.pods("paced")
    release.patch("paced", suspend=False)
    release.running_pods("paced", 1)
    assert len(release.pods("paced")) == 1
    release.patch("paced", parallelism=2)
    running = release.running_pods("paced", 2)

    release.patch("paced", suspend=True)
    release.wait("paced", phase="Suspended")
    for pod in running:
        finish(release, pod)
    assert release.wait("paced", progress="2/3")["counts"]["queued"] == 1
    # Or one that has ended, and is not yet shown so, could be taken for the next.
    release.no_pods("paced")
    release.patch("paced", suspend=False)
    finish(release, *release.running_pods("paced", 1))
    release.wait("paced", phase="Complete")

    release.patch("paced", ttlSecondsAfterFinished=1)
    release.kubectl("wait", "--for=delete", "rolloutjob/paced")
    assert [rollout.state for rollout in release.rollouts("paced")] == ["succeeded"] * 3


def test_a_deleted_pod_is_lost_even_if_it_exits_cleanly(release):
    release.create(
        manifest("evicted", 'test "$ROLLYARD_ATTEMPT" = 2 && exit; ' + UNTIL_TOLD, config={"maxAttempts": 1})
    )
    release.kubectl("delete", "pod", name_of(*release.running_pods("evicted", 1)))
    release.wait("evicted", phase="Complete")
    first, second = release.store.list_attempts(release.rollouts("evicted")[0].id)
    assert (first.error.kind, second.error) == ("infrastructure", None)


def test_cancelling_or_deleting_on_the_server_ends_the_pods(release):
    release.create(manifest("cancelled", UNTIL_TOLD), manifest("erased", UNTIL_TOLD))
    release.running_pods("cancelled", 1)
    release.running_pods("erased", 1)
    release.store.cancel_job("cancelled")
    release.store.delete_job("erased")
    release.wait("cancelled", phase="Cancelled")
    eventually(lambda: "completionTime" in release.status("erased"), "the erased job to end")
    release.no_pods("cancelled")
    release.no_pods("erased")
    assert release.status("erased")["reason"] in ("JobDeleted", "Cancelled")
    assert "erased" not in [job.name for job in release.store.list_jobs()]


def test_an_open_job_takes_tasks_until_it_is_closed(release):
    where = release.context, release.namespace
    job_id = create_rollout_job(manifest("open", tasks={"keepOpen": True}), *where)
    with pytest.raises(RollyardError, match="choose another name"):
        create_rollout_job(manifest("open"), *where)
    release.wait("open", jobId=job_id)
    release.store.add_tasks(job_id, [{"n": 1}])
    release.wait("open", progress="1/1", phase="Running")
    release.store.close_job(job_id)
    delete_rollout_job("open", "another-id", *where)
    release.wait("open", phase="Complete")
    delete_rollout_job("open", job_id, *where)
    release.kubectl("wait", "--for=delete", "rolloutjob/open")


def test_the_operator_catches_up_after_it_and_the_server_were_away(release):
    release.create(manifest("adopted", UNTIL_TOLD, samplesPerTask=3), manifest("dropped", UNTIL_TOLD))
    ends, vanishes, goes_on = release.running_pods("adopted", 3)
    release.running_pods("dropped", 1)
    release.kubectl("scale", "deployment/rollyard-operator", "--replicas=0")
    try:
        eventually(
            lambda: not release.get("pods", "-l", "app.kubernetes.io/component=operator")["items"], "no operator"
        )
        finish(release, ends)
        release.kubectl("delete", "pod", name_of(vanishes))
        release.kubectl("delete", "rolloutjob", "dropped", "--wait=false")
        release.kubectl("delete", "pod", "-l", "app.kubernetes.io/component=server", "--wait=false")
    finally:
        release.kubectl("scale", "deployment/rollyard-operator", "--replicas=1")

    release.wait("adopted", progress="1/3")
    running = release.running_pods("adopted", 2)
    assert goes_on["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in running]
    for pod in running:
        finish(release, pod)
    release.wait("adopted", phase="Complete")
    assert sorted(rollout.attempt for rollout in release.rollouts("adopted")) == [1, 1, 2]
    release.kubectl("wait", "--for=delete", "rolloutjob/dropped")
    release.no_pods("dropped")
    assert [rollout.state for rollout in release.rollouts("dropped")] == ["cancelled"]


def test_submit_sends_a_local_file_and_delete_removes_the_job(release, tmp_path):
    script = '! grep secret "$ROLLYARD_INPUT_FILE"'
    job = manifest("sent", script, tasks={"file": "rows.csv", "idField": "id", "hiddenFields": ["secret"]})
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    (tmp_path / "rows.csv").write_text("id,secret\n007,a\n8,b\n")
    release.rollyard("submit", "job.yaml", cwd=tmp_path)
    release.wait("sent", phase="Complete")
    assert [(each.task_id, each.state) for each in release.rollouts("sent")] == [
        ("007", "succeeded"),
        ("8", "succeeded"),
    ]
    release.rollyard("delete", "sent", cwd=tmp_path)
    release.kubectl("wait", "--for=delete", "rolloutjob/sent")
    assert "sent" not in [job.name for job in release.store.list_jobs()]
