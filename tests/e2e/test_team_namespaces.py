"""Whatever becomes of one team's namespace, it can be deleted, its jobs end, and the other team's go on."""

import json
import uuid

import pytest

from tests.support.cluster import CHART, PLAIN_IMAGE, Release, chosen_context, eventually, installed, manifest, remove

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture
def teams():
    teams = [Release(chosen_context(), f"rollyard-e2e-{uuid.uuid4().hex[:6]}") for _ in range(2)]
    for team in teams:
        team.kubectl("create", "namespace", team.namespace)
    yield teams
    for team in teams:
        team.kubectl("create", "namespace", team.namespace, check=False)
        remove(team)


def start(team, name):
    team.create(manifest(name, "trap exit TERM; sleep 900 & wait"))
    team.running_pods(name, 1)
    return team.status(name)["jobId"]


def scale_operator(release, replicas):
    release.kubectl("scale", "deployment/rollyard-operator", f"--replicas={replicas}")
    if not replicas:
        release.kubectl("wait", "--for=delete", "pod", "-l", "app.kubernetes.io/component=operator", "--timeout=90s")


def test_a_namespace_that_is_deleted_made_again_and_loses_its_role_stops_no_other(teams):
    leaving, staying = teams
    operator = {
        "extraNamespaces": [team.namespace for team in teams],
        "extraEnv": [{"name": "ROLLYARD_NO_ACCESS_SECONDS", "value": "1"}],
    }
    with installed("--set-json", f"operator={json.dumps(operator)}", "--set", "sandboxes.images[0]=*") as release:

        def ended(job_id):
            return eventually(lambda: (job := release.store.get_job(job_id)).finished and job, f"{job_id} to end")

        steady, deleted = start(staying, "steady"), start(leaving, "deleted")
        (steady_pod,) = staying.pods("steady")
        leaving.kubectl("delete", "namespace", leaving.namespace, "--timeout=120s")
        ended(deleted)

        def operator_has_not_crashed():
            (pod,) = release.get("pods", "-l", "app.kubernetes.io/component=operator")["items"]
            return pod["status"]["containerStatuses"][0]["restartCount"] == 0

        assert operator_has_not_crashed()
        scale_operator(release, 0)
        scale_operator(release, 1)
        unseen = start(staying, "unseen")

        leaving.kubectl("create", "namespace", leaving.namespace)
        release.helm("upgrade", "rollyard", CHART, "--reuse-values")
        cut_off = start(leaving, "cut-off")
        assert operator_has_not_crashed()

        scale_operator(release, 0)
        leaving.kubectl("delete", "roles", "--all")
        staying.kubectl("delete", "rolloutjob", "unseen", "--timeout=30s")
        scale_operator(release, 1)
        assert "the operator's Role" in ended(cut_off).message
        assert ended(unseen).counts.cancelled == 1
        with release.store.sandbox(PLAIN_IMAGE) as sandbox:
            assert sandbox.exec("echo up").stdout == "up\n"

        release.helm("upgrade", "rollyard", CHART, "--reuse-values")
        leaving.wait("cut-off", phase="Failed")
        leaving.no_pods("cut-off")
        assert [pod["metadata"]["uid"] for pod in staying.pods("steady")] == [steady_pod["metadata"]["uid"]]
        assert not release.store.get_job(steady).finished
        eventually(lambda: [*release.get("configmap", "rollyard-ledger")["data"]] == [steady], "one job in the ledger")
