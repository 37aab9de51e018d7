"""Images that are built on a node are never pulled, and a missing one says how to build it."""

import pytest

from rollyard.schemas.spec import HARBOR_REPOSITORY
from rollyard_operator import verdicts
from rollyard_operator.local_images import forbid_pulls


@pytest.mark.parametrize(
    ("image", "argument"),
    [
        ("rollyard/platform:dev", "platform"),
        ("docker.io/rollyard/math", "math"),
        ("rollyard/coding-cache:dev", "coding"),
        (f"{HARBOR_REPOSITORY}:12ab", "./FOLDER_OF_TASKS"),
        ("my-env:dev", "./my-env"),
        ("python:3.12-slim", None),
        ("team/env:dev", None),
        ("docker.io/library/my-env:dev", None),
        ("registry.example.com/rollyard/platform:dev", None),
        ("localhost:5000/my-env:dev", None),
    ],
)
def test_only_a_local_name_is_kept_from_being_pulled(image, argument):
    helper, agent = {"image": image}, {"image": image, "imagePullPolicy": "Always"}
    forbid_pulls({"spec": {"initContainers": [helper], "containers": [agent]}})
    policies = helper.get("imagePullPolicy"), agent["imagePullPolicy"]
    assert policies == (("Never", "Never") if argument else (None, "Always"))

    said = f'Container image "{image}" is not present with pull policy of Never'
    status = {"name": "agent", "state": {"waiting": {"reason": "ErrImageNeverPull", "message": said}}}
    pod = {"metadata": {"name": "a"}, "spec": {}, "status": {"containerStatuses": [status]}}
    for problem in (verdicts.obstacle(pod), verdicts.failed_pull(pod)):
        assert f"build_images.sh {argument}`" in problem.message if argument else problem.message.endswith(said)
