"""The starter job, whose stages are forked in warm pods."""

import json
from importlib.resources import files

import pytest
import yaml

from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

TEMPLATE = files("rollyard.cli") / "template"


def test_the_starter_job_forks_its_attempts_and_scores_them(release):
    spec = yaml.safe_load((TEMPLATE / "job.yaml").read_text())["spec"]
    spec["image"] = release.platform_image()
    for stage, script in (("config", "agent.py"), ("verifier", "verifier.py")):
        check = f"import sys; assert sys.modules.keys() >= {set(spec[stage]['preload'])}\n"
        spec[stage]["command"] = ["python", "-c", check + (TEMPLATE / script).read_text()]
    rows = [json.loads(line) for line in (TEMPLATE / "tasks.jsonl").read_text().splitlines()]
    release.create(manifest("starter", **spec | {"tasks": {"inline": rows}}))
    release.wait("starter", phase="Complete")
    rollouts = release.rollouts("starter")
    assert [(rollout.state, len(rollout.steps)) for rollout in rollouts] == [("succeeded", 1)] * 8
    assert {rollout.reward for rollout in rollouts} == {0, 1}
