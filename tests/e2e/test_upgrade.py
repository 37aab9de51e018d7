"""A release is upgraded to the working tree, as the manual says, in the middle of its jobs."""

import base64
import json
import uuid
from pathlib import Path

import httpx
import pytest
import yaml

from rollyard import RolloutStore
from rollyard.devmodel.stub import END_OF_TURN, ByteTokenizer
from rollyard.kube.discovery import cluster_server
from tests.compatibility.releases import RELEASES
from tests.compatibility.trees import unpack
from tests.formats.test_stored_data import as_far_as
from tests.support.cluster import CHART, Release, chosen_context, eventually, remove
from tests.support.cluster_node import build

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1200)]

JOBS = {"pod": "Pod", "process": "Process", "session": "Session"}


@pytest.fixture(scope="module", params=RELEASES)
def tree(request, tmp_path_factory):
    """A release's source, in a folder that is named as its images are tagged."""
    return unpack(request.param, tmp_path_factory.mktemp(request.param[:7], numbered=False))


@pytest.fixture
def release():
    """A namespace with nothing in it yet."""
    release = Release(chosen_context(), f"rollyard-e2e-{uuid.uuid4().hex[:6]}")
    release.kubectl("create", "namespace", release.namespace)
    yield release
    remove(release)


def build_images(tree):
    tag = tree.name
    build(f"rollyard/platform:{tag}", tree, "-f", tree / "images/platform/Dockerfile")
    build(f"rollyard/math:{tag}", tree / "examples", "-f", tree / "images/math/Dockerfile")
    programs = Path(__file__).with_name("upgrade")
    for target in ("trainer", "environment"):
        build(f"rollyard/upgrade-{target}:{tag}", programs, "--target", target, "--build-arg", f"RELEASE={tag}")


def reported(release, field, job=None):
    log = release.kubectl("logs", "trainer", check=False).stdout
    assert "Traceback" not in log, log
    lines = [json.loads(line) for line in log.splitlines(keepends=True) if line.startswith("{") and line.endswith("\n")]
    return [line[field] for line in lines if field in line and line.get("job") == job]


def job(name, tag):
    spec = {
        "image": f"rollyard/upgrade-environment:{tag}",
        "isolation": JOBS[name],
        "config": {"command": ["python", "agent.py"], "maxAttempts": 1},
        "verifier": {"command": ["python", "verifier.py"], "maxAttempts": 1},
        "model": {"name": "added"},
        "tasks": {"keepOpen": True, "hiddenFields": ["worth"]},
        "samplesPerTask": 2,
        "parallelism": 6,
    }
    return {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": name}, "spec": spec}


def held_rollouts(release, name):
    """The ids of those whose verifiers wait for the gate, then of those whose agents do."""
    return [rollout for group in reported(release, "added", name)[2:4] for rollout in group]


def are_held(release, http, name):
    """Whether each of those programs has started, and stored a step."""
    stages = []
    for rollout in held_rollouts(release, name):
        attempts = http.get(f"/v1/rollouts/{rollout}/attempts").raise_for_status().json()
        stages += [attempt["stage"] for attempt in attempts if attempt["steps"] and not attempt["ended_at"]]
    return stages == ["verifier", "verifier", "agent", "agent"]


def check_rollout(store, rollout):
    attempts = store.list_attempts(rollout.id)
    assert [(each.stage, each.error) for each in attempts] == [("agent", None), ("verifier", None)], rollout.id
    assert [step.name for step in attempts[1].steps] == ["scoring"]
    number, replies = rollout.input["number"], rollout.output
    assert (rollout.state, rollout.reward) == ("succeeded", 1000 * number + len(replies))
    assert [step.kind for step in rollout.steps] == ["model_call", "event"] * len(replies)
    assert [event.data for event in rollout.steps[1::2]] == list(range(len(replies)))
    for turn, (call, reply) in enumerate(zip(rollout.steps[::2], replies, strict=True)):
        prompt = ByteTokenizer().encode_chat([{"role": "user", "content": f"{number} + {turn}"}], [])
        assert call.prompt_token_ids == prompt
        assert call.completion_token_ids == [*reply.encode(), END_OF_TURN]
        assert call.logprobs == [-(1 + token % 16) / 16 for token in call.completion_token_ids]
        assert (call.trainable, call.policy_version) == (True, 7)


def check_job(release, store, name):
    release.wait(name, phase="Complete")
    rollouts = {rollout.id: rollout for rollout in store.iter_rollouts(name)}
    added, given = reported(release, "added", name), reported(release, "given", name)
    assert sorted(rollouts) == sorted(rollout for group in added for rollout in group)
    assert sorted([record["id"] for record in group] for group in given) == sorted(added)
    assert store.get_job(name).consumers["trainer"].acknowledged == len(added)
    for group in given:
        for record in group:
            assert as_far_as(rollouts[record["id"]].model_dump(mode="json"), record) == record
    for rollout in rollouts.values():
        check_rollout(store, rollout)
    release.no_pods(name)


def test_jobs_go_on_through_an_upgrade_with_nothing_lost(tree, release):
    tag, chart = tree.name, tree / "charts/rollyard"
    build_images(tree)
    values = ["--values", chart / "ci/testcluster-values.yaml", "--set", "archive.afterSeconds=1"]
    # Other tests share the CRD, so it is today's from the start.
    release.kubectl("apply", "--server-side", "--force-conflicts", "-f", CHART / "crds")
    release.helm("install", "rollyard", chart, "--skip-crds", *values, "--set", f"image.tag={tag}", "--wait")
    keys = release.get("secret", "rollyard-keys")["data"]
    admin_key = base64.b64decode(keys["admin-key"]).decode()

    release.kubectl("create", "service", "clusterip", "gate", "--tcp=8000")
    trainer = [f"--image=rollyard/upgrade-trainer:{tag}", "--restart=Never", f"--env=KEY={admin_key}"]
    release.kubectl("run", "trainer", *trainer, "--command", "--", "python", "trainer.py", *JOBS)
    eventually(lambda: reported(release, "registered"), "the trainer to register its model")
    release.create(*(job(name, tag) for name in JOBS))
    for name in JOBS:
        release.wait(name, phase="Running")

    with (
        cluster_server(release.context, release.namespace) as (url, _),
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {admin_key}"}, timeout=60) as http,
    ):
        eventually(lambda: all(are_held(release, http, name) for name in JOBS), "attempts to be held", seconds=400)
        models = http.get("/v1/registry").raise_for_status().json()

    new_image = ["--set", "image.tag=dev"]
    release.helm("upgrade", "rollyard", CHART, "--reuse-values", *new_image, "--dry-run=server")
    release.helm("upgrade", "rollyard", CHART, *values, *new_image, "--wait")
    eventually(lambda: platform_images(release) == {"rollyard/platform:dev"}, "the release's pods to go")
    release.kubectl("set", "selector", "service/gate", "app.kubernetes.io/component=stub-model")
    eventually(lambda: has_trained(release), "the trainer to end", seconds=400)

    assert release.get("secret", "rollyard-keys")["data"] == keys
    with (
        cluster_server(release.context, release.namespace) as (url, _),
        RolloutStore.connect(url, key=admin_key) as store,
    ):
        assert as_far_as([model.model_dump(mode="json") for model in store.list_models()], models) == models
        assert store.get_policy_version("added") == 7
        for name in JOBS:
            check_job(release, store, name)
    for component in ("server", "operator"):
        log = release.kubectl("logs", f"deployment/rollyard-{component}").stdout
        assert "Traceback" not in log, log


def platform_images(release):
    pods = release.get("pods", "-l", "app.kubernetes.io/component in (server, operator, stub-model)")["items"]
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


def has_trained(release):
    phase = release.get("pod", "trainer")["status"]["phase"]
    assert phase != "Failed", release.kubectl("logs", "trainer", "--tail=40").stdout
    return phase == "Succeeded"


def test_todays_crd_takes_over_a_releases_stored_jobs(tree, release):
    """On a copy of the CRD under another name, since other tests share the real one."""
    group, kind = f"{release.namespace}.rollyard.dev", "UpgradedJob"

    def copy_of(chart):
        crd = yaml.safe_load((chart / "crds/rolloutjobs.yaml").read_text())
        crd["metadata"] = {"name": f"upgradedjobs.{group}"}
        crd["spec"] |= {"group": group, "names": {"kind": kind, "plural": "upgradedjobs"}}
        return crd

    def stored():
        jobs = release.get(f"upgradedjobs.{group}")["items"]
        return {job["metadata"]["name"]: {"spec": job["spec"], "status": job["status"]} for job in jobs}

    def patch(name, change, *options):
        release.kubectl("patch", f"upgradedjobs.{group}", name, "--type=merge", "-p", json.dumps(change), *options)

    jobs = [yaml.safe_load(path.read_text()) for path in tree.glob("examples/*/job*.yaml")]
    jobs += [job(name, tree.name) for name in JOBS]
    release.kubectl("create", "-f", "-", stdin=copy_of(tree / "charts/rollyard"))
    try:
        release.kubectl("wait", "--for=condition=Established", f"crd/upgradedjobs.{group}")
        release.create(*(each | {"apiVersion": f"{group}/v1alpha1", "kind": kind} for each in jobs))
        for each in jobs:
            patch(each["metadata"]["name"], {"status": {"phase": "Running", "progress": "1/2"}}, "--subresource=status")
        before = stored()

        release.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=copy_of(CHART))
        new_field = ["patch", f"upgradedjobs.{group}", "pod", "--type=merge", "--dry-run=server", "-o", "json", "-p"]
        change = json.dumps({"spec": {"maxFailedRollouts": 1}})

        def knows_new_field():
            done = release.kubectl(*new_field, change, check=False)
            return "unknown field" not in done.stderr

        eventually(knows_new_field, "today's schema")
        assert stored() == before
        for name in before:
            patch(name, {"spec": {"suspend": True, "parallelism": 1}})
            patch(name, {"status": {"phase": "Suspended"}}, "--subresource=status")
    finally:
        release.kubectl("delete", "crd", f"upgradedjobs.{group}")
