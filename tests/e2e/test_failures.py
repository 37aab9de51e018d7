"""Nothing hangs silently: a bad spec is refused, and any other trouble shows in `kubectl describe`."""

import pytest

from rollyard.schemas.registry import Model
from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

ONCE = {"maxAttempts": 1}


def agent(**fields):
    return {"spec": {"containers": [{"name": "agent"} | fields]}}


STALLED = {
    "no-image": (
        "ErrImageNeverPull",
        "scripts/build_images.sh absent",
        {"image": "rollyard/absent:0"},
    ),
    "no-node": (
        "Unschedulable",
        "node affinity/selector",
        {"podTemplate": {"spec": {"nodeSelector": {"rollyard.dev/absent": "yes"}}}},
    ),
    "warm-no-node": (
        "Unschedulable",
        "node affinity/selector",
        {"isolation": "Session", "podTemplate": {"spec": {"nodeSelector": {"rollyard.dev/absent": "yes"}}}},
    ),
    "no-secret": (
        "CreateContainerConfigError",
        '"absent" not found',
        {"podTemplate": agent(envFrom=[{"secretRef": {"name": "absent"}}])},
    ),
    "no-volume": (
        "FailedMount",
        '"absent" not found',
        {
            "podTemplate": {
                "spec": agent(volumeMounts=[{"name": "v", "mountPath": "/v"}])["spec"]
                | {"volumes": [{"name": "v", "secret": {"secretName": "absent"}}]}
            }
        },
    ),
}
FAILED = {
    "crash": ("AttemptFailed", "out of cheese", {"script": "echo out of cheese; exit 3", "config": {"maxAttempts": 2}}),
    "slow": ("AttemptFailed", "timeout of 1 s", {"script": "sleep 600", "config": ONCE | {"timeoutSeconds": 1}}),
    "no-command": ("AttemptFailed", "could not start", {"config": ONCE | {"command": ["absent"]}}),
    "big-result": (
        "AttemptFailed",
        "cut off at 4096",
        {"script": 'printf \'{"output": "%05000d"}\' 1 > $ROLLYARD_RESULT_FILE', "config": ONCE},
    ),
    "no-file": ("InvalidTasks", "absent.jsonl: No such file", {"tasks": {"file": "absent.jsonl"}}),
    "bad-file": (
        "InvalidTasks",
        "data/tasks.jsonl",
        {"image": "rollyard/math:dev", "tasks": {"file": "data/tasks.jsonl", "idField": "absent"}},
    ),
    "bad-row": ("InvalidTasks", "idField", {"tasks": {"inline": [{}], "idField": "absent"}}),
    "bad-image": ("InvalidImageName", "UPPER", {"image": "rollyard/UPPER"}),
    "bad-template": ("InvalidPod", "[agent].imagePullPolicy", {"podTemplate": agent(imagePullPolicy="Alwayz")}),
    "warm-bad-image": ("InvalidImageName", "UPPER", {"image": "rollyard/UPPER", "isolation": "Process"}),
}
REFUSED = [
    ({"paralelism": 2}, "unknown field"),
    ({"parallelism": 0}, "spec.parallelism"),
    ({"isolation": "Thread"}, "Unsupported value"),
    ({"image": None}, "image is required"),
    ({"config": {"command": None}}, "config.command is required"),
    ({"config": {"command": "python agent.py"}}, "must be of type array"),
    ({"config": {"env": {"ROLLYARD_TOKEN": "x"}}}, "reserved"),
    ({"verifier": {"command": ["true"], "env": {"ROLLYARD_URL": "x"}}}, "reserved"),
    ({"tasks": {}}, "set one of file"),
    ({"tasks": {"file": "a.jsonl", "inline": []}}, "at most one of"),
    ({"tasks": {"keepOpen": True, "imageField": "i"}, "isolation": "Process"}, "needs isolation: Pod"),
    ({"tasks": {"keepOpen": True, "commandField": "c"}, "isolation": "Session"}, "Pod or Process"),
    ({"config": {"workspace": "."}, "isolation": "Session"}, "workspace needs isolation"),
    ({"config": {"workspace": "."}, "verifier": {"command": ["v"], "isolation": "Session"}}, "for the verifier too"),
    ({"config": {"preload": ["json"]}}, "config.preload needs isolation: Process"),
    ({"verifier": {"command": ["python", "v.py"], "preload": ["json"]}}, "verifier.preload needs isolation: Process"),
    ({"config": {"onFailure": "Verify"}}, "needs a verifier"),
    ({"config": {"artifacts": ["../x"]}}, "spec.config.artifacts"),
    (
        {"tasks": {"keepOpen": True, "imageField": "i"}, "verifier": {"command": ["v"], "isolation": "Process"}},
        "an image of its own",
    ),
    ({"podTemplate": {"containers": []}}, "unknown field"),
    ({"name": "n" * 64}, "63"),
]


@pytest.fixture(scope="module", autouse=True)
def applied(release):
    release.create(
        *(manifest(name, **spec) for name, (_, _, spec) in (STALLED | FAILED).items()),
        manifest("no-map", tasks={"configMap": {"name": "late"}}),
        manifest("no-model", model={"name": "late"}),
    )


@pytest.mark.parametrize(("spec", "complaint"), REFUSED)
def test_a_bad_spec_is_refused(release, spec, complaint):
    done = release.kubectl(
        "create", "--dry-run=server", "-f", "-", stdin=manifest(**{"name": "bad"} | spec), check=False
    )
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(
    "change",
    [
        {"image": "other"},
        {"config": {"env": {"A": 2}}},
        {"tasks": {"inline": [{"a": 2}]}},
        {"podTemplate": {"spec": {"nodeName": "other"}}},
        {"model": {"name": "policy"}},
    ],
)
def test_most_of_a_spec_cannot_change(release, change):
    spec = {"config": {"env": {"A": 1}}, "tasks": {"inline": [{"a": 1}]}, "podTemplate": {"spec": {"nodeName": "one"}}}
    release.kubectl("apply", "-f", "-", stdin=manifest("fixed", suspend=True, **spec))
    assert f"{next(iter(change))} cannot change" in release.patch("fixed", check=False, **change).stderr


@pytest.mark.parametrize("name", FAILED)
def test_a_job_that_cannot_work_fails_with_its_cause(release, name):
    reason, text, _ = FAILED[name]
    release.wait(name, phase="Failed")
    release.describes(name, reason=reason, text=text)
    release.no_pods(name)


@pytest.mark.parametrize("name", STALLED)
def test_a_stalled_job_shows_its_cause(release, name):
    reason, text, _ = STALLED[name]
    assert text in release.wait(name, reason=reason)["message"]
    release.describes(name, reason=reason, text=text)
    release.kubectl("delete", "rolloutjob", name)
    release.no_pods(name)


def test_a_job_waits_for_its_config_map(release):
    release.describes("no-map", reason="ConfigMapNotFound", text="late")
    release.kubectl("create", "configmap", "late", "--from-literal=rows.jsonl={}")
    assert "reason" not in release.wait("no-map", phase="Complete")


def test_a_job_waits_for_its_model(release):
    release.describes("no-model", reason="Waiting", text="'late' is not registered")
    assert not release.pods("no-model")
    release.store.add_model(Model(name="late", endpoints=release.store.list_models()[0].endpoints))
    release.wait("no-model", phase="Complete")


def test_a_job_waits_for_quota_and_spends_no_attempts(release):
    # Pods with a deadline are the job's and not the release's.
    quota = {"hard": {"pods": "0"}, "scopes": ["Terminating"]}
    release.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": quota})
    try:
        release.kubectl("wait", "--for=jsonpath={.status.hard.pods}=0", "resourcequota/none")
        release.create(manifest("no-quota", samplesPerTask=2))
        release.describes("no-quota", reason="FailedCreate", text="exceeded quota")
    finally:
        release.kubectl("delete", "resourcequota", "none")
    release.wait("no-quota", phase="Complete")
    assert [rollout.attempt for rollout in release.rollouts("no-quota")] == [1, 1]
