"""One release that has the jobs of two namespaces."""

import json

import pytest

from rollyard import RollyardError
from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(300)]


def test_jobs_of_one_name_in_two_namespaces_are_kept_apart(release, neighbour, tmp_path):
    teams = [neighbour, release]
    for team in teams:
        # Suspended, so that no pod is waited for.
        team.create(manifest("eval", suspend=True, tasks={"inline": [{"team": team.namespace}]}))
        team.wait("eval", progress="0/1")
    for team in teams:
        team.rollyard("export", "eval", "--out", "eval.jsonl", cwd=tmp_path)
        record = json.loads((tmp_path / "eval.jsonl").read_text())
        assert (record["namespace"], record["input"]) == (team.namespace, {"team": team.namespace})
    with pytest.raises(RollyardError, match="several namespaces"):
        release.store.get_job("eval")

    neighbour.rollyard("delete", "eval", cwd=tmp_path)
    neighbour.kubectl("wait", "--for=delete", "rolloutjob/eval")
    assert release.store.get_job("eval").job_id == release.status("eval")["jobId"]
    release.rollyard("delete", "eval", cwd=tmp_path)
