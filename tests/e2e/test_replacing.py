"""A RolloutJob that stops at its failures, and those that replace it."""

import json

import pytest

from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(600)]

SPEC = {
    "tasks": {"inline": [{"word": "good"}, {"word": "bad"}, {"word": "later"}]},
    "config": {"maxAttempts": 1},
    "parallelism": 1,
    "maxFailedRollouts": 0,
}


def test_a_job_that_failed_is_replaced_and_keeps_its_success(release, tmp_path):
    release.create(manifest("mended", 'echo "$ROLLYARD_INPUT" | grep -qv bad', **SPEC))
    release.kubectl("wait", "rolloutjob/mended", "--for=condition=Failed", "--timeout=150s")
    [failed] = [each for each in release.status("mended")["conditions"] if each["type"] == "Failed"]
    assert failed["reason"] == "MaxFailedRolloutsExceeded"
    header, row = (line.split() for line in release.kubectl("get", "rolloutjob/mended").stdout.splitlines())
    assert row[header.index("FAILED")] == "2"
    release.no_pods("mended")
    first = release.rollouts("mended")

    mended = manifest("mended", **SPEC, keepSuccessesOf="mended")
    release.kubectl("replace", "--force", "-f", "-", stdin=mended)
    release.wait("mended", phase="Complete", kept=1)
    second = release.rollouts("mended")
    assert [each.kept_from for each in second] == [first[0].id, None, None]

    release.kubectl("delete", "rolloutjob/mended")
    (tmp_path / "job.yaml").write_text(json.dumps(mended))
    release.rollyard("submit", "job.yaml", cwd=tmp_path)
    release.wait("mended", phase="Complete", kept=3)
    assert [each.kept_from for each in release.rollouts("mended")] == [first[0].id, second[1].id, second[2].id]


def test_a_job_with_nothing_to_keep_from_says_so(release):
    release.create(manifest("first-of-its-name", keepSuccessesOf="first-of-its-name"))
    release.wait("first-of-its-name", phase="Failed", reason="InvalidSpec")
    assert "there is no earlier job" in release.status("first-of-its-name")["message"]
