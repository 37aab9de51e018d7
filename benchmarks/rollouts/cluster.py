"""The test cluster, the benchmark's image, and a namespace of its own."""

import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.harness import ROOT, run, say, wait_until

CONTEXT = "testcluster"
NODE_ADDRESS = "10.244.0.1"
IMAGE = "rollyard/bench:dev"
IMAGE_SOURCE = Path(__file__).parent / "image"
AGENT = ["python", "agent.py"]
_TESTCLUSTER = ROOT / "scripts/testcluster/testcluster"


def require_running() -> None:
    run(_TESTCLUSTER, "exec", "true")


def build_images() -> None:
    say("Building the images")
    run(ROOT / "scripts/build_images.sh", "--target", "testcluster")
    run(_TESTCLUSTER, "build", IMAGE, IMAGE_SOURCE)


def become_on_node(*arguments: str) -> NoReturn:
    """Replace this process with Python on the node's network, where no port-forward is in the way."""
    script = 'eval "$("$0" env)" && exec "$0" exec "$@"'
    os.execvp("bash", ["bash", "-c", script, str(_TESTCLUSTER), sys.executable, *arguments])


def job_manifest(name: str, command: list[str], env: dict[str, str], **spec: Any) -> dict[str, Any]:
    """A Job whose pods are as cheap to start as Rollyard's: no token to mount and no service variables."""
    variables = [{"name": key, "value": value} for key, value in env.items()]
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [
            {"name": "agent", "image": IMAGE, "imagePullPolicy": "Never", "command": command, "env": variables}
        ],
    }
    spec |= {"backoffLimit": 0, "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


@dataclass
class Namespace:
    name: str

    def command(self, *arguments: str) -> list[str]:
        return ["kubectl", "--context", CONTEXT, "--namespace", self.name, *arguments]

    def kubectl(self, *arguments: str) -> str:
        return run(*self.command(*arguments))

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def create(self, manifest: dict[str, Any]) -> str:
        """The new object's UID."""
        return run(*self.command("create", "-f-", "--output=jsonpath={.metadata.uid}"), stdin=json.dumps(manifest))

    def pods(self, selector: str) -> list[str]:
        return self.kubectl("get", "pods", "--selector", selector, "--output=name").split()

    def wait_for_no_pods(self, selector: str) -> None:
        wait_until(lambda: not self.pods(selector), f"the pods labelled {selector} to go", every=1)

    def clear_jobs(self) -> None:
        self.kubectl("delete", "jobs", "--all", "--wait=false")
        self.wait_for_no_pods("batch.kubernetes.io/job-name")


@contextmanager
def namespace() -> Iterator[Namespace]:
    own = Namespace(f"rollyard-bench-{uuid.uuid4().hex[:6]}")
    own.kubectl("create", "namespace", own.name)
    try:
        wait_until(lambda: own.get("serviceaccounts")["items"], "the namespace's service account")
        yield own
    finally:
        own.kubectl("delete", "namespace", own.name, "--wait=false")
