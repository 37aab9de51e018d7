"""The judge's table under Pod isolation, and its row on sidecars and nodes under all three."""

from pathlib import Path

import pytest

from rollyard import Model
from tests.judge import model, table
from tests.support.cluster import PLAIN_IMAGE, eventually, manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

IMAGE = "rollyard/platform:dev"
ISOLATIONS = pytest.mark.parametrize("isolation", ["Pod", "Process", "Session"])
# It tells its sidecar to die, goes on regardless, and reports a reward.
UNAWARE = """
import pathlib, sys, time, rollyard

sys.tracebacklimit = 0

def agent(attempt):
    pathlib.Path("/shared/began").touch()
    time.sleep(attempt.input["seconds"])
    return 0.0

rollyard.run_agent(agent)
"""


def test_every_row_of_the_table_under_pod_isolation(release):
    container = {"name": "model", "image": PLAIN_IMAGE, "command": ["python", "-c", Path(model.__file__).read_text()]}
    container["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    release.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "obedient"}, "spec": spec})
    release.kubectl("wait", "--for=condition=Ready", "pod/obedient", "--timeout=120s")
    address = release.get("pod", "obedient")["status"]["podIP"]
    release.store.add_model(Model(name="obedient", endpoints=[f"http://{address}:8000"], engine="openai"))
    for number, (spec, rows) in enumerate(table.jobs("obedient", "Pod", timeout_seconds=12)):
        release.create(manifest(f"table-{number}", image=IMAGE, tasks={"inline": rows}, **spec))
    for number in range(2):
        release.wait(f"table-{number}", seconds=400, phase="Complete")
    table.check(release.rollouts("table-0") + release.rollouts("table-1"))
    release.kubectl("delete", "pod/obedient", "--wait=false")
    release.store.remove_model("obedient")


def with_sidecar(name, isolation, seconds, **sidecar):
    mounts = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
    containers = [{"name": "agent"} | mounts, {"name": "side", "image": PLAIN_IMAGE} | mounts | sidecar]
    return manifest(
        name,
        image=IMAGE,
        isolation=isolation,
        tasks={"inline": [{"seconds": seconds}]},
        config={"command": ["python", "-c", UNAWARE], "maxLostAttempts": 1},
        podTemplate={"spec": {"containers": containers, "volumes": [{"name": "shared", "emptyDir": {}}]}},
    )


def lost_because(release, name):
    release.wait(name, phase="Failed")
    (rollout,) = release.rollouts(name)
    assert (rollout.reward, rollout.error.kind) == (None, "infrastructure")
    return rollout.error.message


@ISOLATIONS
def test_an_attempt_whose_sidecar_dies_is_lost(release, isolation):
    name, dies = (
        f"dying-{isolation.lower()}",
        "until test -e /shared/began; do sleep 0.05; done; rm /shared/began; exit 3",
    )
    release.create(with_sidecar(name, isolation, 0.5, command=["sh", "-c", dies]))
    assert "sidecar" in lost_because(release, name)


def test_an_attempt_whose_sidecar_cannot_be_pulled_is_lost(release):
    release.create(with_sidecar("no-sidecar", "Pod", 0, image="rollyard/absent:0", imagePullPolicy="Never"))
    assert "sidecar side could not start" in lost_because(release, "no-sidecar")


@pytest.mark.long
@ISOLATIONS
def test_an_attempt_whose_pod_is_taken_away_is_lost(release, isolation):
    name = f"gone-{isolation.lower()}"
    release.create(with_sidecar(name, isolation, 600, command=["sleep", "600"]))
    (pod,) = (pod["metadata"]["name"] for pod in release.running_pods(name, 1))
    eventually(lambda: not release.kubectl("exec", pod, "--", "ls", "/shared/began", check=False).returncode, "a start")
    # A worker that is asked to stop gives its attempts back, which one on a node that has gone cannot.
    if isolation != "Pod":
        release.kubectl("exec", pod, "--", "sh", "-c", "kill -STOP -1", check=False)
    release.kubectl("delete", "pod", pod, "--grace-period=0", "--force")
    assert lost_because(release, name).startswith(("pod ", "its worker stopped"))
