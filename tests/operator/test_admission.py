"""Fitting pods to a namespace. tests/e2e/test_policies.py has the API server judge them."""

import copy

import pytest

from rollyard.kube.api import KubeError
from rollyard.schemas.errors import ErrorCode
from rollyard.schemas.sandboxes import Container, WantedSandbox
from rollyard_operator import verdicts
from rollyard_operator.admission import Admission
from rollyard_operator.limit_ranges import fit_resources
from rollyard_operator.manifests import attempt_pod, fallback_of
from rollyard_operator.pod_parts import HELPER_RESOURCES, QUEUE_LABEL, Owner
from rollyard_operator.preflight import check_templates
from rollyard_operator.problems import CannotRun
from rollyard_operator.pull_pod import pull_pod
from rollyard_operator.sandboxes.manifests import sandbox_pod
from rollyard_operator.trimmed import trimmed
from tests.operator.test_manifests import LEASE, OWNER, SETTINGS, pod, spec

MI = 1 << 20
NOT_RESTRICTED = 'violates PodSecurity "restricted:latest": runAsNonRoot != true'
AGENT = {
    "name": "agent",
    "securityContext": {"runAsUser": 7},
    "resources": {"limits": {"cpu": 0.5, "example.com/gpu": 1}},
}


class Cluster:
    """Gives each of the refusals in turn, and then takes the pod."""

    def __init__(self, *refusals, code=ErrorCode.FORBIDDEN):
        self.sent = []
        self._refusals = list(refusals)
        self._code = code

    async def create(self, path, body):
        self.sent.append(body)
        if self._refusals:
            raise KubeError(self._refusals.pop(0), self._code)
        return body

    async def request(self, method, path, body, query):
        await self.create(path, body)


@pytest.mark.parametrize(
    ("entry", "cpu", "memory"),
    [
        ({"type": "Container", "max": {"cpu": "5m", "memory": "512Mi"}}, ("5m", "5m"), (64, 512)),
        ({"type": "Container", "min": {"cpu": "2", "memory": "100Mi"}}, ("2000m", "2000m"), (100, 1024)),
        ({"type": "Container", "maxLimitRequestRatio": {"cpu": "3", "memory": "2"}}, ("334m", "1000m"), (512, 1024)),
        ({"type": "Pod", "max": {"cpu": "750m"}}, ("10m", "250m"), (64, 1024)),
        ({"type": "Pod", "max": {"cpu": "500m"}}, ("10m", "1000m"), (64, 1024)),
    ],
)
def test_only_our_own_resources_are_fitted_to_a_range(entry, cpu, memory):
    before = copy.deepcopy(HELPER_RESOURCES)
    pod_spec = pod(spec(podTemplate={"spec": {"containers": [AGENT]}}), artifacts=["a"])["spec"]
    fit_resources(pod_spec, [entry])
    agent, collector = (container["resources"] for container in pod_spec["containers"])
    assert (agent, before) == (AGENT["resources"], HELPER_RESOURCES)
    assert (collector["requests"]["cpu"], collector["limits"]["cpu"]) == cpu
    assert (int(collector["requests"]["memory"]) / MI, int(collector["limits"]["memory"]) / MI) == memory


def test_a_sandboxs_daemon_requests_the_minimum_and_keeps_its_limits():
    container = Container(image="image", entrypoint=True, memory_mb=400)
    sandbox = WantedSandbox(id="s", container=container, secret="s", namespace="rl", job_id=None, pod_template={})
    pod_spec = sandbox_pod(sandbox, OWNER, SETTINGS)["spec"]
    ranges = [{"type": "Container", "min": {"memory": "100Mi"}}, {"type": "Pod", "max": {"memory": "600Mi"}}]
    fit_resources(pod_spec, ranges)
    daemon = pod_spec["containers"][-1]["resources"]
    assert daemon == {"requests": {"memory": str(100 * MI)}, "limits": {"memory": str(400 * MI)}}


@pytest.mark.parametrize(("image", "user"), [(None, 7), ("another", None)])
async def test_a_verifier_takes_from_the_agent_only_what_its_namespace_demands(image, user):
    job = spec(podTemplate={"spec": {"containers": [AGENT]}}, verifier={"command": ["v"], "image": image})
    cluster = Cluster(NOT_RESTRICTED, "failed quota: q: must specify limits.cpu for: agent")
    await Admission(cluster).create(pod(job, stage="verifier"), fallback_of(job, "verifier"))
    first, _, last = (sent["spec"]["containers"][0] for sent in cluster.sent)
    assert not first.keys() & {"securityContext", "resources"}
    assert (last["securityContext"].get("runAsUser"), last["resources"]["limits"]) == (user, {"cpu": 0.5})


async def test_what_a_template_asks_for_is_never_taken_away():
    cluster = Cluster(*[NOT_RESTRICTED] * 9)
    admission = Admission(cluster)
    root = {"runAsUser": 0, "runAsNonRoot": False}
    with pytest.raises(KubeError):
        await admission.create(pod(spec(podTemplate={"spec": {"securityContext": root}})))
    _, second = cluster.sent
    assert root.items() <= second["spec"]["securityContext"].items()
    assert admission.last_refusal(OWNER.uid, "agent") == NOT_RESTRICTED


async def test_a_runtime_class_that_may_be_exempt_is_not_restricted_for_another_pods_refusal():
    cluster = Cluster(NOT_RESTRICTED)
    admission = Admission(cluster)
    for pod_spec in ({}, {}, {"runtimeClassName": "gvisor"}):
        await admission.create(pod(spec(podTemplate={"spec": pod_spec})))
    assert ["securityContext" in sent["spec"] for sent in cluster.sent] == [False, True, True, False]


async def test_only_kubernetes_own_check_of_a_sample_pod_fails_a_job():
    job = spec(podTemplate={"spec": {"containers": [AGENT, {"name": "browser"}]}})
    webhook = Cluster('admission webhook "images" denied the request', code=ErrorCode.INVALID)
    await check_templates(webhook, OWNER, job, SETTINGS)
    invalid = Cluster("spec.containers[0].image: Required value", code=ErrorCode.INVALID)
    with pytest.raises(CannotRun, match=r"made from podTemplate: spec.containers\[browser\].image"):
        await check_templates(invalid, OWNER, job, SETTINGS)


def test_the_queue_is_the_templates_or_else_the_jobs():
    owner = Owner.of({"name": "j", "uid": "u", "labels": {QUEUE_LABEL: "jobs", "other": "x"}}, "rl")
    own = attempt_pod(owner, spec(podTemplate={"metadata": {"labels": {QUEUE_LABEL: "own"}}}), LEASE, SETTINGS)
    pulling = pull_pod(owner, spec(), "image", "node")
    assert [made["metadata"]["labels"][QUEUE_LABEL] for made in (own, pulling)] == ["own", "jobs"]
    assert "other" not in own["metadata"]["labels"]
    assert "nodeName" not in pulling["spec"]


@pytest.mark.parametrize(
    ("gates", "reason"),
    [(["kueue.x-k8s.io/admission"], "WaitingForKueue"), (["example.com/hold"], "SchedulingGated"), ([], None)],
)
def test_a_gated_pod_waits_for_as_long_as_it_takes(gates, reason):
    gated = pod(spec(podTemplate={"spec": {"schedulingGates": [{"name": name} for name in gates]}}))
    gated["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]}
    problem = verdicts.obstacle(trimmed(gated))
    assert (problem and problem.reason) == reason
    assert not (problem and verdicts.is_hopeless(problem, 86400))
