import pytest

from rollyard import RollyardError
from rollyard.tasks.jobfile import job_tasks, read_job_file

JOB = """\
apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata: {name: j}
spec:
  config:
    timeoutSeconds: &seconds 60
    command: [true, 007, 1.10]
    env: {A: 3.10, B: no, C: 0x1F, D: *seconds, E: null, ON: }
  tasks: {configMap: {name: rows}}
  model: {name: policy, sampling: {top_p: 1e-1}}
  podTemplate: {spec: {volumes: [{secret: {defaultMode: 0400}}]}}
"""
CONFIG_MAP = """\
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rows}
data:
  rows.csv: |
    q,a
    x,1
---
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_keep_their_spelling_and_a_config_map_is_served_from_the_file(tmp_path, encoding):
    path = tmp_path / "job.yaml"
    path.write_text(CONFIG_MAP + JOB, encoding=encoding, newline="\r\n")
    spec = read_job_file(path).spec
    assert spec.config.command == ["true", "007", "1.10"]
    assert spec.config.env == {"A": "3.10", "B": "no", "C": "0x1F", "D": "60", "E": "null", "ON": ""}
    assert (spec.config.timeout_seconds, spec.model.sampling) == (60, {"top_p": 0.1})
    assert spec.pod_template["spec"]["volumes"][0]["secret"]["defaultMode"] == 256
    assert [task.input for task in job_tasks(path, spec)] == [{"q": "x", "a": "1"}]


def test_inline_rows_keep_what_was_written(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(JOB.replace("configMap: {name: rows}", "inline: [{id: 007, day: 2024-02-01, at: 12:30, n: 5}]"))
    with pytest.warns(UserWarning, match="line 9 .* quote 007"):
        assert read_job_file(path).spec.tasks.inline == [{"id": "007", "day": "2024-02-01", "at": "12:30", "n": 5}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "  model: {name: other}\n", "line 12: the key 'model' appears twice"),
        (JOB + "  samples: 2\n", "spec.samples: unknown field"),
        (JOB + "\tsuspend: true\n", "line 12: not valid YAML"),
        (JOB + "  image: !secret x\n", "line 12: not valid YAML"),
        (JOB + "---\n" + JOB, "has 2"),
        ("", "has 0"),
        (JOB.replace("RolloutJob", "Rolloutjob"), "the kinds in it are 'Rolloutjob'"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit of 1,000,000 keys and values",
            id="aliases",
        ),
        ("a: &a [*a]", "holds itself"),
        (JOB, "no ConfigMap named rows"),
        (
            JOB + CONFIG_MAP.replace("  rows.csv", "  other.csv: a\n  rows.csv"),
            r"one of its keys \(other.csv, rows.csv\)",
        ),
    ],
)
def test_a_bad_job_file_names_the_cause(tmp_path, text, message):
    path = tmp_path / "job.yaml"
    path.write_text(text)
    with pytest.raises(RollyardError, match=f"job.yaml.*{message}"):
        job_tasks(path, read_job_file(path).spec)
