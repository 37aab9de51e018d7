"""Jobs that work. They are all applied at the start, and each test then looks at its own."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import PLAIN_IMAGE, manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(900)]

MATH = Path(__file__).parents[2] / "examples/math"
AWKWARD = "$(HOME) $$ $(ROLLYARD_TOKEN) $$$(X) 'single' \"double\" \\ \n\ttab 🎲 {{x}} \u2028"
ROWS = [{"text": AWKWARD, "none": None}, {"text": AWKWARD * 800}, {"text": AWKWARD + "x" * 1_000_000}]
ECHO = """
import hashlib, json, os, sys
def digest(text): return text and hashlib.sha256(json.dumps(json.loads(text), sort_keys=True).encode()).hexdigest()
output = {
    "file": digest(open(os.environ["ROLLYARD_INPUT_FILE"], encoding="utf-8").read()),
    "variable": digest(os.environ.get("ROLLYARD_INPUT")),
    "given": [sys.argv[1], os.environ["TEXT"], os.environ["RATE"], os.environ["FLAG"]],
}
json.dump({"output": output}, open(os.environ["ROLLYARD_RESULT_FILE"], "w"))
"""
REWARD = 'echo "{\\"reward\\": %s}" > "$ROLLYARD_RESULT_FILE"'
TEMPLATE = {
    "metadata": {"labels": {"team": "rl"}},
    "spec": {
        "volumes": [{"name": "notes", "configMap": {"name": "rows"}}],
        "containers": [
            {"name": "sidecar", "image": PLAIN_IMAGE, "command": ["sleep", "600"]},
            {
                "name": "agent",
                "env": [{"name": "TEAM", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['team']"}}}],
                "volumeMounts": [{"name": "notes", "mountPath": "/notes"}],
            },
        ],
    },
}


@pytest.fixture(scope="module", autouse=True)
def applied(release):
    rows = {"rows.jsonl": '{"id": "a", "secret": 7}\n{"id": "b", "secret": 7}\n{"id": "c"}\n'}
    own = [
        {"image": "rollyard/math:dev", "run": ["sh", "-c", "test -f grade.py && " + REWARD % 1]},
        {"run": ["sh", "-c", "test ! -f grade.py && " + REWARD % 2]},
    ]
    flaky = 'test "$ROLLYARD_ATTEMPT" = 2 && grep -q secret "$ROLLYARD_INPUT_FILE" && ' + REWARD % 0.5
    release.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rows"}, "data": rows},
        manifest("shell", "echo hello; " + REWARD % "$ROLLYARD_SAMPLE", samplesPerTask=3),
        manifest(
            "text",
            config={"command": ["python", "-c", ECHO, AWKWARD], "env": {"TEXT": AWKWARD, "RATE": 0.5, "FLAG": True}},
            tasks={"inline": ROWS},
        ),
        manifest(
            "verified",
            '! grep secret "$ROLLYARD_INPUT_FILE" && ' + REWARD % 9,
            tasks={"configMap": {"name": "rows"}, "idField": "id", "hiddenFields": ["secret"], "limit": 2},
            verifier={"command": ["sh", "-c", flaky]},
        ),
        manifest("own", tasks={"inline": own, "imageField": "image", "commandField": "run"}),
        manifest(
            "templated",
            'test "$TEAM" = rl && test ! -e /var/run/secrets/kubernetes.io && test -z "$ROLLYARD_SERVER_PORT"',
            tasks={"file": "/notes/rows.jsonl"},
            podTemplate=TEMPLATE,
        ),
    )


def test_an_image_without_rollyard_runs_a_shell_command(release):
    status = release.wait("shell", phase="Complete")
    assert (status["progress"], status["meanReward"]) == ("3/3", 1)
    rollouts = release.rollouts("shell")
    assert [rollout.reward for rollout in rollouts] == [0, 1, 2]
    assert release.store.list_attempts(rollouts[0].id)[0].log == "hello\n"
    header, row = release.kubectl("get", "rolloutjob", "shell").stdout.splitlines()
    assert header.split()[:5] == ["NAME", "PHASE", "PROGRESS", "FAILED", "REWARD"]
    assert row.split()[:5] == ["shell", "Complete", "3/3", "0", "1"]
    release.no_pods("shell")


def test_text_reaches_the_agent_unchanged(release):
    release.wait("text", phase="Complete")
    digests = [hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest() for row in ROWS]
    outputs = [rollout.output for rollout in release.rollouts("text")]
    assert [output["file"] for output in outputs] == digests
    assert [output["variable"] for output in outputs] == [digests[0], None, None]
    assert outputs[0]["given"] == [AWKWARD, AWKWARD, "0.5", "true"]


def test_a_verifier_sees_hidden_fields_and_is_retried_alone(release):
    release.wait("verified", phase="Complete")
    rollouts = release.rollouts("verified")
    assert [(rollout.task_id, rollout.reward) for rollout in rollouts] == [("a", 0.5), ("b", 0.5)]
    assert [each.stage for each in release.store.list_attempts(rollouts[0].id)] == ["agent", "verifier", "verifier"]


def test_a_row_brings_its_own_image_and_command(release):
    release.wait("own", phase="Complete")
    assert [rollout.reward for rollout in release.rollouts("own")] == [1, 2]


def test_a_pod_template_applies_and_its_sidecar_holds_nothing_up(release):
    assert release.wait("templated", phase="Complete")["counts"]["succeeded"] == 3
    release.no_pods("templated")


@pytest.mark.parametrize("tasks", [2, pytest.param(30, marks=pytest.mark.long)])
def test_the_math_example_completes_with_both_commands(release, tmp_path, tasks):
    release.kubectl("delete", "rolloutjob", "math", "math-calculator", "--ignore-not-found")
    job = yaml.safe_load((MATH / "job.yaml").read_text())
    job["spec"]["tasks"]["limit"] = tasks
    calculator = yaml.safe_load((MATH / "job-calculator.yaml").read_text())
    calculator["spec"]["tasks"]["limit"] = 2
    release.kubectl("apply", "-f", "-", stdin=calculator)
    release.kubectl("apply", "-f", "-", stdin=job)
    release.kubectl(
        "wait", "--for=condition=Complete", "--timeout=800s", "rolloutjob/math", "rolloutjob/math-calculator"
    )

    out = tmp_path / "math.jsonl"
    release.rollyard("export", "math", "--out", out, cwd=tmp_path)
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(each["task_id"], each["sample"]) for each in records] == [(str(n // 4), n % 4) for n in range(4 * tasks)]
    assert all(each["state"] == "succeeded" and each["reward"] in (0, 1) for each in records)
    assert all(each["steps"][0]["trainable"] and each["steps"][0]["completion_token_ids"] for each in records)
    mean = sum(each["reward"] for each in records) / len(records)
    assert release.status("math")["meanReward"] == pytest.approx(mean, abs=1e-4)
    assert [(each.state, bool(each.steps)) for each in release.rollouts("math-calculator")] == [("succeeded", True)] * 4
    release.no_pods("math")


def test_the_operator_has_the_metrics_in_the_manual_and_logs_each_failed_pod(release):
    release.wait("verified", phase="Complete")
    [pod] = release.get("pods", "-l", "app.kubernetes.io/component=operator")["items"]
    proxy = f"/api/v1/namespaces/{release.namespace}/pods/{pod['metadata']['name']}:8081/proxy/metrics"
    text = release.kubectl("get", "--raw", proxy).stdout
    documented = re.findall(r"^\| `(rollyard_operator\w+)", (MATH.parents[1] / "docs/operating.md").read_text(), re.M)
    assert sorted(documented) == sorted(re.findall(r"^# TYPE (rollyard_\w+)", text, re.M))
    values = dict(re.findall(r"^rollyard_operator_(\S+) (\S+)", text, re.M))
    phases = [job.get("status", {}).get("phase") for job in release.get("rolloutjobs")["items"]]
    assert float(values['jobs{phase="Complete"}']) == phases.count("Complete")
    assert float(values["pods_created_total"]) >= 6

    lines = map(json.loads, release.kubectl("logs", pod["metadata"]["name"]).stdout.splitlines())
    ended = [line for line in lines if line["event"] == "pod_ended" and line["job"] == "verified"]
    assert sorted((line["rollout"], line["stage"], line["attempt"], line["exit_code"]) for line in ended) == [
        (rollout.id, "verifier", 1, 1) for rollout in release.rollouts("verified")
    ]
