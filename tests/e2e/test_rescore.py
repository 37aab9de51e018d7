"""`rollyard rescore`, with verifiers in pods of their own and in warm pods."""

import json

import pytest

from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(600)]

AGENT = """
echo "$ROLLYARD_SAMPLE" > "$ROLLYARD_ARTIFACTS/work"; echo '{"reward": 9}' > "$ROLLYARD_RESULT_FILE"
"""
VERIFIER = 'echo "{\\"reward\\": $(cat "$ROLLYARD_ARTIFACTS/work")}" > "$ROLLYARD_RESULT_FILE"'


@pytest.fixture(scope="module")
def old(release):
    config = {"artifacts": ["work"], "maxAttempts": 1}
    release.create(manifest("to-rescore", AGENT, config=config, samplesPerTask=2, tasks={"inline": [{}, {"n": 1}]}))
    release.wait("to-rescore", phase="Complete")
    return release.rollouts("to-rescore")


@pytest.mark.parametrize("isolation", ["Pod", "Process"])
def test_only_verifiers_run(release, old, isolation, tmp_path):
    name = f"rescored-{isolation.lower()}"
    spec = {"isolation": isolation, "verifier": {"command": ["sh", "-c", VERIFIER]}}
    (tmp_path / "new.yaml").write_text(json.dumps(manifest(name) | {"spec": spec}))
    release.rollyard("rescore", "to-rescore", "new.yaml", cwd=tmp_path)

    rollouts = release.rollouts(name)
    assert [rollout.reward for rollout in rollouts] == [0, 1, 0, 1]
    for was, now in zip(old, rollouts, strict=True):
        agent, verifier = release.store.list_attempts(now.id)
        assert ([agent], verifier.stage) == (release.store.list_attempts(was.id), "verifier")
    assert release.rollouts("to-rescore") == old
    release.wait(name, phase="Complete")
    release.no_pods(name)
