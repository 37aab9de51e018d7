"""A mistake in a pod template is refused by `kubectl apply`, or else before the job has any attempt."""

import json

import pytest
import yaml

from tests.support.cluster import CHART, manifest

pytestmark = pytest.mark.e2e


def agent(**fields):
    return {"spec": {"containers": [{"name": "agent"} | fields]}}


OWNERS = {
    "podTemplate": lambda template: {"podTemplate": template},
    "verifier.podTemplate": lambda template: {"verifier": {"command": ["true"], "podTemplate": template}},
    "sandboxes.podTemplate": lambda template: {"sandboxes": {"images": ["*"], "podTemplate": template}},
}
UNMOUNTED = agent(volumeMounts=[{"name": "absent", "mountPath": "/data"}])


@pytest.mark.parametrize(
    ("owner", "template", "complaint"),
    [
        ("podTemplate", {"spec": {"nodeSelectr": {}}}, 'spec.nodeSelectr"'),
        ("verifier.podTemplate", agent(resources={"limit": {}}), 'spec.containers[0].resources.limit"'),
        ("sandboxes.podTemplate", {"spec": {"tolerations": {}}}, "spec.tolerations in body must be of type array"),
        ("podTemplate", agent(resources={"limits": {"memory": "1GB"}}), "spec.containers[0].resources.limits.memory"),
    ],
)
def test_a_typo_is_refused_by_field(release, owner, template, complaint):
    job = manifest("typo", **OWNERS[owner](template))
    done = release.kubectl("apply", "--dry-run=server", "-f", "-", stdin=job, check=False)
    assert done.returncode == 1
    assert f"spec.{owner}.{complaint}" in done.stderr


def test_a_partial_template_is_kept_as_written_and_cannot_change(release):
    template = agent(resources={"requests": {"cpu": 0.5, "memory": "1Gi"}}, readinessProbe={"tcpSocket": {"port": 1}})
    template["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {"sizeLimit": 1000000}}]
    template["spec"]["ephemeralContainers"] = []
    release.create(manifest("partial", suspend=True, podTemplate=template))
    assert release.get("rolloutjob", "partial")["spec"]["podTemplate"] == template
    release.patch("partial", parallelism=2)
    template["spec"]["containers"][0]["resources"]["requests"]["cpu"] = 0.25
    assert "podTemplate cannot change" in release.patch("partial", podTemplate=template, check=False).stderr
    release.kubectl("delete", "rolloutjob", "partial", "--wait=false")


def test_the_schema_has_every_field_of_this_clusters_pods(release):
    known = json.loads(release.kubectl("get", "--raw", "/openapi/v3/api/v1").stdout)["components"]["schemas"]

    def missing(theirs, ours, where):
        if reference := theirs.get("allOf", [theirs])[0].get("$ref"):
            theirs = known[reference.rpartition("/")[2]]
        if "items" in theirs:
            yield from missing(theirs["items"], ours["items"], where)
        for name, field in theirs.get("properties", {}).items():
            if name == "ephemeralContainers":
                assert ours["properties"][name]["maxItems"] == 0
            elif name in ours["properties"]:
                yield from missing(field, ours["properties"][name], f"{where}.{name}")
            else:
                yield f"{where}.{name}"

    [version] = yaml.safe_load((CHART / "crds/rolloutjobs.yaml").read_text())["spec"]["versions"]
    template = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["podTemplate"]
    found = missing(known["io.k8s.api.core.v1.PodSpec"], template["properties"]["spec"], "spec")
    assert list(found) == []


def test_what_the_schema_cannot_see_fails_the_job_before_any_attempt(release):
    jobs = {
        "early-verifier": ("verifier.podTemplate", {}),
        "early-pool": ("verifier.podTemplate", {"isolation": "Process"}),
        "early-sandbox": ("sandboxes.podTemplate", {}),
        "early-shared": ("podTemplate", {"verifier": {"command": ["true"], "sameContainer": True}}),
    }
    release.create(*(manifest(name, **OWNERS[owner](UNMOUNTED), **more) for name, (owner, more) in jobs.items()))
    for name, (owner, _) in jobs.items():
        status = release.wait(name, phase="Failed", reason="InvalidPod")
        assert f"made from {owner}: " in status["message"]
        assert 'spec.containers[agent].volumeMounts[0].name: Not found: "absent"' in status["message"]
        assert "jobId" not in status


@pytest.mark.long
@pytest.mark.parametrize(("template", "field"), [(UNMOUNTED, "volumeMounts"), (agent(imag="x"), "imag")])
def test_submit_names_the_field(release, tmp_path, template, field):
    job = manifest(f"submitted-{field.lower()}", **OWNERS["verifier.podTemplate"](template))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    with pytest.raises(AssertionError, match=rf"(?s)verifier\.podTemplate.*containers\[\w+\]\.{field}"):
        release.rollyard("submit", "job.yaml", cwd=tmp_path)
